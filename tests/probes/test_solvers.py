"""Each probe against scikit-learn, or against the definition."""

import numpy as np
import pytest
import torch
from sklearn import discriminant_analysis, linear_model, neighbors, preprocessing

import layerprobe as lp
from tests.internals import ArrayFeatures, Design, LinearProbe, LowRankProbe, MeanProbe, RidgeProbe
from tests.internals import design as designs


def problem(classes=5, rows=1500, width=40, seed=0):
    """Correlated features of very unequal scale, one of them constant; skewed classes; a random labelling."""
    source = np.random.default_rng(seed)
    hidden = source.standard_normal((rows, width))
    features = hidden @ (source.standard_normal((width, width)) * np.geomspace(1, 0.01, width)[:, None])
    features = (features * np.geomspace(0.01, 100, width) + 7).astype(np.float32)
    features[:, 3] = 2.5
    logits = hidden[:, :classes] * 3 + source.gumbel(size=(rows, classes)) + np.linspace(2, -2, classes)
    return features, np.stack([logits.argmax(1), source.integers(classes, size=rows)])


def design_of(features, **options):
    return Design(ArrayFeatures(features), np.arange(len(features)), **options)


def fit_linear(design, labels, classes, l2, balance=False, max_steps=1000):
    return LinearProbe(l2, max_steps).fit(lp.Training(design, labels, classes, balance))


def objective(logits, weights, labels, l2, balance=False):
    losses = torch.nn.functional.cross_entropy(
        torch.as_tensor(logits).double(), torch.tensor(labels), reduction="none"
    )
    row_weights = 1 / np.bincount(labels)[labels] if balance else None
    return np.average(losses, weights=row_weights) + l2 / 2 * float((weights**2).sum())


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize(
    ("classes", "rows", "l2"),
    [(5, 1500, 0.01), (5, 1500, 1e-4), (12, 1500, 1.0), (2, 1500, 0.01), (3, 30, 1e-3)],
)
def test_the_objective_matches_scikit_learns(classes, rows, l2, balance):
    features, labellings = problem(classes, rows)
    scaled = preprocessing.scale(features.astype(float))
    probes = fit_linear(design_of(features), torch.tensor(labellings), classes, l2, balance=balance)
    for probe, labels in zip(probes, labellings, strict=True):
        # With two classes scikit-learn fits one vector, which is the difference of our two.
        strength = (2 if classes == 2 else 1) / (l2 * rows)
        oracle = linear_model.LogisticRegression(
            C=strength, tol=1e-9, max_iter=5000, class_weight="balanced" if balance else None
        ).fit(scaled, labels)
        weights = np.vstack([-oracle.coef_, oracle.coef_]) / 2 if classes == 2 else oracle.coef_
        expected = objective(oracle.predict_log_proba(scaled), weights, labels, l2, balance)
        assert probe.converged
        found = objective(probe(torch.tensor(features)), probe.maps[0][0], labels, l2, balance)
        assert found == pytest.approx(expected, rel=1e-3)


def test_a_fit_that_is_cut_short_says_so():
    features, labellings = problem()
    assert not fit_linear(design_of(features), torch.tensor(labellings), 5, 1e-4, max_steps=2)[0].converged


def test_a_class_without_rows_is_never_predicted():
    features, labellings = problem(classes=3)
    (probe, _) = fit_linear(design_of(features), torch.tensor(labellings), 4, 0.01)
    assert probe.converged and probe(torch.tensor(features)).argmax(1).max() == 2


@pytest.mark.parametrize("memory", [1, 100_000])
def test_streaming_from_disk_gives_exactly_the_same_probe(memory, monkeypatch):
    monkeypatch.setattr(designs, "_READ_VALUES", 8000)
    features, labellings = problem()
    streamed, resident = design_of(features, memory=memory), design_of(features)
    assert streamed._copy(torch.float32).nbytes <= memory < resident._copy(torch.float32).nbytes
    for ours, theirs in zip(
        *(fit_linear(d, torch.tensor(labellings), 5, 0.01) for d in (streamed, resident)), strict=True
    ):
        torch.testing.assert_close(ours.tensors(), theirs.tensors(), atol=0, rtol=0)


def test_scaling_comes_from_the_training_rows_alone():
    features, _ = problem()
    features[1000:] += 1000
    design = Design(ArrayFeatures(features), np.arange(1000))
    np.testing.assert_allclose(design.scaling.mean, features[:1000].astype(float).mean(0), rtol=1e-5)
    assert design.scaling.inverse_scale[3] == 0


def test_rank_is_limited_and_a_full_rank_is_the_linear_probe():
    features, labellings = problem()
    design, labels = design_of(features), torch.tensor(labellings[:1])
    probes = [LowRankProbe(rank, 0.01).fit(lp.Training(design, labels, 5))[0] for rank in (1, 2, 4)]
    probes += fit_linear(design, labels, 5, 0.01)
    values = [
        objective(probe(torch.tensor(features)), probe.maps[0][0], labellings[0], 0.01) for probe in probes
    ]
    assert [int(torch.linalg.matrix_rank(probe.maps[0][0], rtol=1e-4)) for probe in probes[:3]] == [1, 2, 4]
    assert values[0] > values[1] > values[2] == pytest.approx(values[3], rel=2e-3)


def test_ridge_matches_scikit_learn():
    features, _ = problem()
    values = features[:, 20:22] + np.random.default_rng(1).standard_normal((len(features), 2))
    (probe,) = RidgeProbe(0.1).fit(lp.Training(design_of(features), torch.tensor(values)[None]))
    scaled = preprocessing.scale(features.astype(float))
    expected = linear_model.Ridge(alpha=0.1 * len(features)).fit(scaled, values).predict(scaled)
    np.testing.assert_allclose(probe(torch.tensor(features)), expected, atol=1e-3)


def test_the_mean_probe_is_the_nearest_centroid_or_lda():
    source = np.random.default_rng(0)
    labels = np.arange(900) % 3
    features = (
        (source.standard_normal((900, 6)) + np.eye(6)[labels]) @ (np.eye(6) + source.random((6, 6)))
    ).astype("f")
    oracles = {False: neighbors.NearestCentroid(), True: discriminant_analysis.LinearDiscriminantAnalysis()}
    for covariance, oracle in oracles.items():
        (probe,) = MeanProbe(covariance).fit(lp.Training(design_of(features), torch.tensor(labels)[None], 3))
        assert (
            probe(torch.tensor(features)).argmax(1).tolist()
            == oracle.fit(features, labels).predict(features).tolist()
        )


@pytest.mark.parametrize("balance", [False, True])
def test_designs_solved_together_get_the_probes_that_each_gets_alone(balance):
    """They differ in their labels and in how many steps they need, so they finish at different times."""
    problems = [problem(width=8, seed=seed) for seed in range(5)]
    trainings = [
        lp.Training(design_of(x), torch.tensor(labellings), 5, balance) for x, labellings in problems
    ]
    together = LinearProbe(1e-3).fit_together(trainings)
    assert len({probe.steps for probes in together for probe in probes}) > 2
    for probes, training in zip(together, trainings, strict=True):
        for probe, alone in zip(probes, LinearProbe(1e-3).fit(training), strict=True):
            torch.testing.assert_close(probe.maps, alone.maps, atol=5e-3, rtol=0)
