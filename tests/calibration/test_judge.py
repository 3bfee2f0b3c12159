"""The calibration suite's own arithmetic: its truths, its counts and its table."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtr
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import layerprobe as lp
from benchmarks.calibration import suite
from benchmarks.calibration.gaussians import Gaussians
from benchmarks.calibration.tally import Tally, table
from benchmarks.calibration.world import Study, World, read_study, whether

WORLD = World("toy", "Nothing", whether("used", lambda seed: True), false=("wrong",), clear=("right",))


def studies(wrong=0, missed=0, uncovered=0, without_interval=0):
    return [
        Study(
            frozenset(["wrong"] * (number < wrong) + ["right"] * (number >= missed)),
            {"score": None if number >= 200 - without_interval else number >= uncovered},
            inconclusive=number >= 200 - without_interval,
        )
        for number in range(200)
    ]


@pytest.fixture(scope="module")
def skewed():
    source, classes = np.random.default_rng(0), Gaussians(1.5)
    labels = source.binomial(1, 0.3, 400)
    return classes, lp.sweep_arrays({0: classes.states(source, labels)}, labels, folds=1)


def test_the_closed_form_equals_the_scores_on_a_large_fresh_sample(skewed):
    (classes, run), source = skewed, np.random.default_rng(1)
    labels = source.binomial(1, 0.1, 200_000)
    probabilities = run.probe()(classes.states(source, labels))
    measured = {
        "score": np.mean(probabilities.argmax(1) == labels),
        "balanced_accuracy": balanced_accuracy_score(labels, probabilities.argmax(1)),
        "auroc": roc_auc_score(labels, probabilities[:, 1]),
    }
    assert classes.truths(run, positives=0.1) == pytest.approx(measured, abs=0.005)


def test_the_reference_probe_nears_the_best_possible_accuracy_on_many_rows():
    _, accuracy = Gaussians(1.5).fitted_accuracy(np.random.default_rng(0), 5000, 500)
    assert ndtr(0.75) - 0.005 < accuracy <= ndtr(0.75)


def test_a_study_records_the_claims_made_and_the_truths_covered(skewed):
    _, run = skewed
    study = read_study(run, {"score": run.result.judged.score.value, "auroc": 0.1, "control": 0.5})
    assert study.covered == {"score": True, "auroc": False, "control": None}
    assert not study.claims & {"selective", "contextual", "inverted", "training adds"}


@pytest.mark.parametrize(("fault", "most"), [("wrong", 10), ("missed", 20), ("uncovered", 20)])
def test_a_world_fails_just_past_each_promise(fault, most):
    assert Tally(WORLD, studies(**{fault: most})).holds
    assert not Tally(WORLD, studies(**{fault: most + 1})).holds


def test_coverage_that_is_not_promised_is_shown_and_fails_nothing():
    tally = Tally(replace(WORLD, unpromised=("score",)), studies(uncovered=50))
    assert tally.holds
    assert "score 75% (not promised)" in table([tally])


def test_a_false_claim_with_no_promised_rate_is_shown_and_excuses_no_other():
    world = replace(WORLD, unpromised=("wrong",))
    tally = Tally(world, studies(wrong=150))
    assert tally.holds
    assert "| wrong 75% (not promised) |" in table([tally])
    assert not Tally(replace(world, false=("wrong", "right")), studies()).holds


def test_the_table_counts_coverage_among_the_studies_with_an_interval():
    row = table([Tally(WORLD, studies(wrong=3, uncovered=15, without_interval=100))]).splitlines()[-1]
    assert row == "| `toy` | Nothing | wrong 1.5% | right 0% | **score 85% of 100** | 50% |"


def test_each_study_of_each_world_has_its_own_seed():
    seeds = []
    for name in ("one", "another"):
        world = World(name, "", whether("used", seeds.append))
        assert [world.study(number).claims for number in range(100)] == [frozenset()] * 100
    assert len(set(seeds)) == 200
    assert WORLD.study(0).claims == {"used"}


def test_finished_studies_are_read_back_and_not_made_again(tmp_path, monkeypatch):
    study = Study(frozenset(["right"]), {"score": True, "auroc": None}, inconclusive=True)
    for simulate in (lambda seed: study, None):
        monkeypatch.setitem(suite.WORLDS, "toy", replace(WORLD, simulate=simulate))
        assert [found for _, found in suite.kept_batch("toy", range(3), tmp_path)] == [study] * 3
