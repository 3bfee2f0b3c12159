"""A scikit-learn estimator, or a kind of probe from outside the package, gets everything that ours do."""

import json

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

import layerprobe as lp
from tests import planted, tiny
from tests.internals import FURTHER_MEASURES

WORDS = planted.words(rows=900, types=60, width=8)
SPLIT = np.repeat(["train", "dev", "test"], [600, 150, 150])
TRAIN, TEST = SPLIT == "train", SPLIT == "test"
STATES = WORDS.identity + 0.3 * WORDS.context


def sweep(probe, labels=WORDS.labels, **options):
    return lp.sweep_arrays(
        {0: STATES}, **WORDS.columns | {"labels": labels}, split=SPLIT, probe=probe, **options
    )


def by_hand(estimator, labels):
    model = make_pipeline(StandardScaler(), clone(estimator))
    return model.fit(STATES[TRAIN].astype(float), labels[TRAIN]).predict(STATES[TEST].astype(float))


@pytest.mark.parametrize(
    ("estimator", "is_linear"),
    [
        (LinearSVC(C=0.1), True),
        (make_pipeline(StandardScaler(), LogisticRegression()), True),
        (KNeighborsClassifier(3), False),
        (SVC(kernel="linear", decision_function_shape="ovo"), False),
    ],
)
def test_an_estimator_scores_as_it_does_by_hand_on_the_task_and_each_control(estimator, is_linear):
    result = sweep(estimator).result
    controls = [lp.control_labels(WORDS.keys, WORDS.labels[TRAIN], seed=seed) for seed in range(3)]
    real, *others = [
        np.mean(by_hand(estimator, labels) == labels[TEST]) for labels in [WORDS.labels, *controls]
    ]
    assert (result.judged.score.value, result.judged.control.value) == pytest.approx((real, np.mean(others)))
    assert result.method.probe_saved == is_linear
    assert not hasattr(estimator, "classes_")


@pytest.mark.parametrize("classes", [2, 4])
def test_a_linear_estimator_is_saved_as_weights(classes, tmp_path, quick_reports):
    labels = WORDS.labels % classes
    sweep(LinearSVC(), labels).save(tmp_path / "run")
    assert (
        lp.load(tmp_path / "run").probe()(STATES[TEST]).argmax(1).tolist()
        == by_hand(LinearSVC(), labels).tolist()
    )


def test_a_regressor_is_a_probe_for_numbers():
    values = STATES[:, 0] * 3.0 + WORDS.noise[:, 1]
    np.testing.assert_allclose(
        sweep(Ridge(50), values).probe()(STATES[TEST])[:, 0], by_hand(Ridge(50), values), atol=1e-4
    )


def test_any_other_estimator_leaves_its_scores_but_no_probe(tmp_path):
    folder = sweep(DecisionTreeClassifier(), sparse=2).save(tmp_path / "run")
    assert not (folder / "probes").exists() and "but not the probe" in (folder / "report.html").read_text()
    with pytest.raises(
        lp.LayerprobeError, match=r"scores of its probe \(DecisionTreeClassifier\) but not the probe"
    ):
        lp.load(folder).probe()


def test_an_estimator_with_randomness_gives_the_same_result_twice():
    first, second = (sweep(DecisionTreeClassifier(max_features=1)).result for _ in range(2))
    assert first.layers == second.layers


def test_an_estimator_that_does_not_converge_is_reported():
    assert any(
        "did not converge" in warning for warning in sweep(LogisticRegression(max_iter=1)).result.warnings
    )


def test_the_recorded_command_names_the_same_estimator():
    result = sweep(LinearSVC(C=0.1)).result
    assert result.method.settings["probe"] == "sklearn.svm.LinearSVC(C=0.1)"
    assert sweep(result.method.settings["probe"]).result.layers == result.layers


@pytest.mark.parametrize(
    ("probe", "options", "message"),
    [
        ("lineer", {}, "Did you mean 'linear'"),
        ("sklearn.utils.shuffle", {}, "not an estimator"),
        ("sklearn.svm.LinearSVC(C=len('a'))", {}, "plain values"),
        (LinearSVC, {}, "none of them"),
        (Ridge(), {}, "Choose a classifier"),
        (LinearSVC(), {"l2": 0.1}, "on the probe itself"),
        (KNeighborsClassifier(), {"balance": True}, "takes no weights"),
        (LinearSVC(C=-1), {}, "cannot be fitted"),
    ],
)
def test_a_probe_that_cannot_work_is_refused(probe, options, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        sweep(probe, **options)


def recipe():
    """The class that docs/own-probe.md tells a reader to write."""
    from tests.test_manual import blocks, run_all

    return run_all(source for source in blocks("docs/own-probe.md", "python") if "ProbeKind" in source)


@pytest.mark.figures
def test_a_probe_from_outside_the_package_gets_a_full_report(tmp_path):
    assert issubclass(recipe()["LeastSquares"], lp.ProbeKind)
    model, data = tiny.model(), lp.read("sample:", limit=160)
    run = lp.sweep(
        model,
        data,
        label="upos",
        layers=[0, 1],
        probe="least_squares",
        sparse=4,
        untrained=True,
        twins=1,
        folds=1,
    )
    lp.evaluate(run, lp.read("sample:", limit=40))
    folder = run.save(tmp_path / "run")
    entry = json.loads((folder / "results.json").read_text())["layers"][1]
    assert all(
        entry[name]["low"] < entry[name]["high"] for name in ("score", "control", "over_floor", "untrained")
    )
    assert "we fitted a least-squares classifier" in (folder / "report.html").read_text()
    assert lp.load(folder).probe(0, model=model).predict("The dog")[0].label == "DET"


def test_that_probe_is_what_it_says_it_is():
    rows = np.column_stack([StandardScaler().fit(STATES[TRAIN]).transform(STATES), np.ones(len(STATES))])
    expected = rows[TEST] @ np.linalg.lstsq(rows[TRAIN], np.eye(4)[WORDS.labels[TRAIN]])[0]
    found = sweep(recipe()["LeastSquares"]()).probe()(STATES[TEST])
    np.testing.assert_allclose(found, torch.tensor(expected).softmax(1), atol=1e-3)


def test_a_new_measure_reaches_the_results_and_the_report_through_one_line(tmp_path, monkeypatch):
    def error_rate(resampler, gold, predicted):
        return resampler.mean(gold != predicted)

    monkeypatch.setitem(FURTHER_MEASURES, "error_rate", error_rate)
    folder = sweep("linear").save(tmp_path / "run")
    entry = lp.load(folder).result.judged
    assert entry.measures["error_rate"].value == pytest.approx(1 - entry.score.value)
    assert (
        "error_rate" in (folder / "layers.csv").read_text()
        and "Error rate" in (folder / "report.html").read_text()
    )
