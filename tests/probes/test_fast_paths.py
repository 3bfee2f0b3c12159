"""The solver's short cuts must reach the answer of the long way, and must really be shorter."""

import pickle
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import linear_model, preprocessing

import layerprobe as lp
from tests.internals import (
    ArrayFeatures,
    Design,
    Fitter,
    Fold,
    LinearProbe,
    LowRankProbe,
    MeanProbe,
    RidgeProbe,
    linear,
    products,
)
from tests.internals import design as designs
from tests.probes.test_solvers import design_of, objective, problem

# Without the processor's help oneDNN refuses bfloat16, so a plain product rounds in its place.
HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
ROUGH = (
    products.BFLOAT16 if HAS_BFLOAT16 else replace(products.BFLOAT16, product=lambda a, b: a.bfloat16() @ b)
)


def objectives(probes, features, labellings, l2, balance=False):
    return [
        objective(probe(torch.tensor(features)), probe.maps[0][0], labels, l2, balance)
        for probe, labels in zip(probes, labellings, strict=True)
    ]


def task_of(labellings, train_rows, balance=False):
    held_out = np.arange(train_rows, labellings.shape[1])
    return SimpleNamespace(
        is_regression=False,
        labellings=labellings,
        fold=Fold(np.arange(train_rows), held_out, held_out),
        trained_classes=5,
        balance=balance,
        ranked_classes=slice(2),
    )


def next_layer(features, width):
    """The same information in other coordinates, with a little noise."""
    source, scaled = np.random.default_rng(1), preprocessing.scale(features.astype(float))
    mixed = scaled @ source.standard_normal((features.shape[1], width))
    return (mixed + 0.05 * source.standard_normal(mixed.shape)).astype("f")


@pytest.mark.parametrize("balance", [False, True])
def test_a_start_from_the_layer_before_reaches_the_same_objective_sooner(balance):
    features, labellings = problem()
    before, after = next_layer(features, 70), next_layer(features, 90)
    task, fitter = task_of(labellings, 1400, balance), Fitter(LinearProbe(0.01), "cpu")
    (cold,) = fitter.fit([ArrayFeatures(after)], task)
    (warm,) = fitter.fit([ArrayFeatures(after)], task, fitter.fit([ArrayFeatures(before)], task))
    found = objectives([warm.probe, cold.probe], after[:1400], labellings[[0, 0], :1400], 0.01, balance)
    assert warm.converged and found[0] == pytest.approx(found[1], rel=3e-4)
    assert warm.steps < 0.8 * cold.steps


@pytest.mark.parametrize("rows", [30, 1500])
def test_misleading_logits_cost_only_time(rows):
    features, labellings = problem(rows=rows)
    training = lp.Training(design_of(features), torch.tensor(labellings), 5)
    wrong = 30 * torch.randn(5, 2, rows, generator=torch.Generator().manual_seed(0))
    misled = LinearProbe().fit(replace(training, earlier_logits=wrong))
    expected = objectives(LinearProbe().fit(training), features, labellings, 0.01)
    assert all(probe.converged for probe in misled)
    assert objectives(misled, features, labellings, 0.01) == pytest.approx(expected, rel=1e-3)


def test_logits_are_not_kept_with_the_fits_nor_used_for_another_fold():
    features, labellings = problem()
    sites, task, fitter = [ArrayFeatures(features)], task_of(labellings, 1400), Fitter(LinearProbe(), "cpu")
    first = fitter.fit(sites, task)
    logits = weakref.ref(first.logits)
    assert type(pickle.loads(pickle.dumps(first))) is list
    other = task_of(labellings[::-1].copy(), 1400)
    assert fitter.fit(sites, other, first)[0].steps == fitter.fit(sites, other)[0].steps
    second = fitter.fit(sites, task, first)
    assert logits() is None
    logits, kept = weakref.ref(second.logits), second[0]
    del second
    assert logits() is None and kept.converged


@pytest.mark.parametrize("exact", [products.PLAIN, products.ONEDNN])
@pytest.mark.parametrize("classes", [2, 5])
def test_bfloat16_takes_the_early_steps_and_float32_the_last(classes, exact, monkeypatch):
    if exact is products.ONEDNN and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    features, labellings = problem(classes)
    training = lp.Training(design_of(features), torch.tensor(labellings), classes)
    expected = objectives(LinearProbe(1e-3).fit(training), features, labellings, 1e-3)
    passes, one_pass = [], linear.mean_cross_entropy
    monkeypatch.setattr(linear, "choose_arithmetic", lambda *_: (exact, ROUGH))
    monkeypatch.setattr(
        linear, "mean_cross_entropy", lambda *given: passes.append(given[-1]) or one_pass(*given)
    )
    probes = LinearProbe(1e-3).fit(training)
    rough = passes.count(ROUGH)
    assert rough >= 5 and passes[rough:] == [exact] * (len(passes) - rough) and len(passes) > rough
    assert all(probe.converged for probe in probes)
    assert objectives(probes, features, labellings, 1e-3) == pytest.approx(expected, rel=3e-4)


def _hidden_by_a_shared_direction(rng, features, labels):
    """Every feature is mostly one shared value, so bfloat16 rounds much of the signal away."""
    return features + 300 * rng.normal(size=(len(features), 1))


def _separable(rng, features, labels):
    return features + 20 * np.eye(features.shape[1])[labels]


def _with_outliers(rng, features, labels):
    return features * np.where(rng.random((len(features), 1)) < 0.01, 100, 1)


@pytest.mark.parametrize("l2", [1e-4, 0.01, 10])
@pytest.mark.parametrize("spoil", [_hidden_by_a_shared_direction, _separable, _with_outliers])
def test_rounding_to_bfloat16_neither_stops_the_search_early_nor_stalls_it(spoil, l2, monkeypatch):
    features, labellings = problem(5)
    features = spoil(np.random.default_rng(0), features, labellings[0]).astype(np.float32)
    training = lp.Training(design_of(features), torch.tensor(labellings), 5)
    plain = LinearProbe(l2).fit(training)
    monkeypatch.setattr(linear, "choose_arithmetic", lambda *_: (products.PLAIN, ROUGH))
    probes = LinearProbe(l2).fit(training)
    assert all(probe.converged for probe in probes)
    assert max(probe.steps for probe in probes) <= 10 + 2 * max(probe.steps for probe in plain)
    expected = objectives(plain, features, labellings, l2)
    assert objectives(probes, features, labellings, l2) == pytest.approx(expected, rel=5e-4)


def test_the_memory_budget_does_not_change_what_bfloat16_finds(monkeypatch):
    features, labellings = problem(5)
    monkeypatch.setattr(linear, "choose_arithmetic", lambda *_: (products.PLAIN, ROUGH))
    both = [Design(ArrayFeatures(features), np.arange(len(features)), memory=size) for size in (None, 1)]
    held, streamed = (LinearProbe().fit(lp.Training(one, torch.tensor(labellings), 5))[0] for one in both)
    assert torch.equal(held.maps[0][0], streamed.maps[0][0])


@pytest.mark.parametrize(
    ("shares", "expected"),
    [((0.7, 0.4), (products.ONEDNN, products.BFLOAT16)), ((0.95, 3.0), (products.PLAIN, None))],
)
def test_only_a_clear_winner_of_the_race_is_taken(shares, expected, monkeypatch):
    times = dict(zip((products.ONEDNN, products.BFLOAT16), shares, strict=True))
    monkeypatch.setattr(products, "_share_of_time", lambda rival, _: times[rival])
    assert products.race.__wrapped__() == expected


def test_a_labelling_with_one_class_is_solved_at_once():
    features, _ = problem(rows=60)
    for classes in (1, 3):
        (probe,) = LinearProbe().fit(lp.Training(design_of(features), torch.zeros(1, 60, dtype=int), classes))
        assert probe.converged and probe.steps < 3 and not probe(torch.tensor(features)).argmax(1).any()


def test_large_designs_go_through_one_by_one_to_the_same_probes(monkeypatch):
    problems = [problem(width=8, seed=seed) for seed in range(3)]
    trainings = [lp.Training(design_of(x), torch.tensor(labellings), 5) for x, labellings in problems]
    side_by_side = LinearProbe().fit_together(trainings)
    monkeypatch.setattr(designs, "_OUTPUT_VALUES", 1)
    for ours, theirs, data in zip(LinearProbe().fit_together(trainings), side_by_side, problems, strict=True):
        assert objectives(ours, *data, 0.01) == pytest.approx(objectives(theirs, *data, 0.01), rel=1e-4)


def test_a_feature_that_the_spectrums_sample_misses_is_still_fitted():
    features, labellings = problem(rows=9000, width=8)
    features[:, 7] = (np.arange(9000) % 2 == 1) & (labellings[0] == 4)
    (probe,) = LinearProbe(1e-4).fit(lp.Training(design_of(features), torch.tensor(labellings[:1]), 5))
    scaled = preprocessing.scale(features.astype(float))
    oracle = linear_model.LogisticRegression(C=1 / 0.9, tol=1e-8, max_iter=5000).fit(scaled, labellings[0])
    expected = objective(oracle.predict_log_proba(scaled), oracle.coef_, labellings[0], 1e-4)
    assert objectives([probe], features, labellings[:1], 1e-4) == pytest.approx([expected], rel=1e-3)


WIDE_KINDS = [LinearProbe(0.01), LowRankProbe(2, 0.1), RidgeProbe(1e-3), MeanProbe(True), MeanProbe()]


def wide_training(kind, width):
    """Fifty rows, two of them repeated, and ten more to test on."""
    features, labellings = problem(rows=60, width=120)
    features = np.tile(features, width // 120)
    features[:2] = features[2:4]
    design, labels = Design(ArrayFeatures(features), np.arange(50)), torch.tensor(labellings[:, :50])
    if kind.predicts_classes:
        return lp.Training(design, labels, 5), features
    return lp.Training(design, 1e60 * labels[..., None].double()), features


@pytest.mark.parametrize("kind", WIDE_KINDS, ids=repr)
def test_the_span_of_a_few_rows_gives_the_probe_of_the_whole_width(kind, monkeypatch):
    training, features = wide_training(kind, 120)
    in_span = kind.fit(training)
    monkeypatch.setattr(Design, "is_wide", False)
    for ours, theirs in zip(in_span, kind.fit(training), strict=True):
        found, expected = (probe(torch.tensor(features)) for probe in (ours, theirs))
        if kind.predicts_classes:
            torch.testing.assert_close(found.softmax(1), expected.softmax(1), atol=0.03, rtol=0)
        else:
            torch.testing.assert_close(found / 1e60, expected / 1e60, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", WIDE_KINDS, ids=repr)
def test_nothing_is_square_in_the_width_when_rows_are_few(kind):
    """A covariance of these features would take 58 GB."""
    training, _ = wide_training(kind, 120_000)
    assert kind.fit(training)[0].width == 120_000
    assert kind.memory(120_000, 5, 2, 50) < 100e6


def test_a_start_is_carried_into_the_span():
    training, _ = wide_training(LinearProbe(), 120)
    solved = LinearProbe().fit(training)
    again = LinearProbe().fit(replace(training, starts=solved))
    assert max(probe.steps for probe in again) <= 3 < min(probe.steps for probe in solved)
