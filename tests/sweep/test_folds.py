"""Cross-validation tests every row once, and nothing that a fold tests has a say in its probe."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import layerprobe as lp
from tests import wired
from tests.internals import ReopenSettings, array_targets_of, make_folds, reopen

SOURCE = np.random.default_rng(0)
GROUPS = np.repeat(np.arange(60), SOURCE.integers(1, 8, 60))
LABELS = (np.arange(60) % 4 == 0).astype(int)[GROUPS]
NOISE = SOURCE.standard_normal((len(LABELS), 6))
SIGNAL = NOISE + 1.5 * LABELS[:, None] * np.eye(6)[0]
FOLDS = make_folds(array_targets_of(LABELS, groups=GROUPS), 5, 0)


def sweep(*layers, labels=LABELS, **options):
    return lp.sweep_arrays(dict(enumerate(layers)), labels, groups=GROUPS, folds=5, **options)


def test_folds_keep_groups_whole_and_classes_even():
    assert sorted(np.concatenate([fold.test for fold in FOLDS])) == list(range(len(LABELS)))
    for fold in FOLDS:
        train, dev, test = (set(GROUPS[rows]) for rows in (fold.train, fold.dev, fold.test))
        assert len(train) + len(dev) + len(test) == len(train | dev | test) == 60
        assert LABELS[fold.test].mean() == pytest.approx(LABELS.mean(), abs=0.03)
        assert LABELS[fold.dev].any()


def test_the_folds_of_a_seed_never_change():
    """A saved run finds its fold again by dealing anew."""
    assert [int(fold.test.sum() + 7 * fold.dev.sum()) for fold in FOLDS] == [
        30258,
        36423,
        39802,
        43180,
        33261,
    ]


def test_the_score_is_that_of_scikit_learn_on_the_same_folds():
    right = []
    for fold in FOLDS:
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=2 / (0.1 * len(fold.train))))
        probe.fit(SIGNAL[fold.train], LABELS[fold.train])
        right += list(probe.predict(SIGNAL[fold.test]) == LABELS[fold.test])
    run = sweep(SIGNAL, l2=0.1)
    assert run.result.judged.score.value == pytest.approx(np.mean(right))
    header, rows = run.outcome.predictions
    assert [row[0] for row in rows] == list(map(str, range(len(LABELS)))) and header[-1] == "chosen"


def test_each_fold_chooses_its_site_without_its_test_rows():
    """Layer 0 gives the label away on the first fold's test rows, and is noise on all others."""
    tempting = NOISE.copy()
    tempting[FOLDS[0].test, 0] += 100 * LABELS[FOLDS[0].test]
    clean, tempted = (sweep(first, SIGNAL).result.cross_validation.folds[0] for first in (NOISE, tempting))
    assert (tempted.layer, tempted.l2, tempted.score) == (clean.layer, clean.l2, clean.score)


def test_the_verdict_rests_on_each_folds_own_site_and_not_on_the_best_in_hindsight():
    result = sweep(
        *np.random.default_rng(1).standard_normal((6, len(LABELS), 6)), l2=0.01, balance=False
    ).result
    folds = result.cross_validation.folds
    assert len({fold.layer for fold in folds}) > 1
    expected = np.average([fold.score for fold in folds], weights=[fold.test_rows for fold in folds])
    assert result.judged.score.value == pytest.approx(expected)
    assert folds[result.cross_validation.saved_fold].layer == result.verdict.layer


def test_the_saved_probe_is_the_named_folds():
    run = sweep(NOISE, SIGNAL)
    saved = run.result.cross_validation.saved_fold
    rows = FOLDS[saved].test
    score = np.mean(run.probe()(SIGNAL[rows]).argmax(1) == LABELS[rows])
    assert score == run.result.cross_validation.folds[saved].score
    assert f"those of fold {saved + 1}" in run.result.verdict.text


def test_everything_else_is_cross_validated_too():
    options = {"sparse": 1, "conditional": True, "mdl": True, "keys": np.arange(len(LABELS)) % 9}
    entry = sweep(NOISE, SIGNAL + 3 * LABELS[:, None], **options).result.judged
    assert entry.sparse[0].score.value > 0.9 and entry.conditional_bits.above_zero and entry.compression > 1
    assert sweep(NOISE, labels=NOISE[:, 0] + 0.1 * NOISE[::-1, 1]).result.judged.score.value > 0.95


def test_erase_steer_and_evaluate_work_on_rows_that_the_saved_probe_never_saw(empty_cache):
    model, data = wired.network(), wired.sentences(100)
    run = lp.sweep(model, data, label="read", folds=4, layers=1)
    targets = reopen(run.result, model, data, ReopenSettings(), with_head=False).targets
    train = targets.rows_of("train")
    states = lp.extract(model, data, layers=1)[1]
    np.testing.assert_allclose(run.probe()._reader.fitted.scaling.mean, states[train].mean(0), atol=1e-5)
    assert lp.evaluate(run, data).result.evaluations[0].shared_texts == len(train) // 10
    assert lp.erase(run).result.verdict.causal == "used"


def test_a_small_test_set_is_told_of_folds_and_a_cross_validation_is_not():
    assert any(
        "--folds" in warning for warning in lp.sweep_arrays({0: SIGNAL}, LABELS, folds=1).result.warnings
    )
    assert not any("--folds" in warning for warning in sweep(SIGNAL).result.warnings)


def test_too_few_groups_are_inconclusive_until_every_one_is_tested():
    groups, labels = np.arange(600) // 100, np.arange(600) % 2
    states = {0: np.random.default_rng(0).standard_normal((600, 4)) + labels[:, None]}
    once = lp.sweep_arrays(states, labels, groups=groups, folds=1).result
    assert (
        once.verdict.level == "inconclusive"
        and "--folds" in once.verdict.text
        and once.judged.score.low is None
    )
    assert lp.sweep_arrays(states, labels, groups=groups, folds=6).result.verdict.level == "decodable"
    with pytest.raises(lp.LayerprobeError, match="needs at least 7 groups"):
        lp.sweep_arrays(states, labels, groups=groups, folds=7)


def groups_of_one_label(count, seed=0):
    groups = np.arange(count).repeat(10)
    blank, states = np.random.default_rng(seed).standard_normal((2, len(groups), 8))
    states[:, 0] += 9 * (groups % 2)
    return blank, states, groups


@pytest.mark.parametrize("count", [8, 10])
def test_with_few_groups_dev_has_both_classes_and_the_blank_layer_loses(count):
    blank, states, groups = groups_of_one_label(count)
    for fold in make_folds(array_targets_of(groups % 2, groups=groups), 5, 0):
        assert set(groups[fold.dev] % 2) == set(groups[fold.train] % 2) == {0, 1}
        assert not set(groups[fold.dev]) & set(groups[fold.train])
    result = lp.sweep_arrays({0: blank, 1: states}, groups % 2, groups=groups, folds=5, l2=0.1).result
    assert {fold.layer for fold in result.cross_validation.folds} == {1} and result.judged.score.value == 1


def test_a_nearly_perfect_ranking_of_few_groups_is_not_called_no_evidence():
    for seed in range(4):
        _, states, groups = groups_of_one_label(10, seed)
        states[:, 0] -= 6 * (groups % 2)
        result = lp.sweep_arrays({0: states}, groups % 2, groups=groups, folds=5, l2=0.1).result
        assert result.judged.auroc.value > 0.9 and result.verdict.level != "none"


def test_a_given_dev_set_of_one_class_does_not_choose_the_blank_layer():
    blank, states, groups = groups_of_one_label(12)
    split = np.where(groups == 1, "dev", np.where(groups < 9, "train", "test"))
    result = lp.sweep_arrays({0: 0 * blank, 1: states}, groups % 2, split=split, l2=0.1).result
    assert (result.verdict.layer, result.method.chosen_by) == (1, "loss")


def test_one_group_in_each_fold_can_be_judged():
    blank, states, groups = groups_of_one_label(20)
    planted, empty = (
        lp.sweep_arrays({0: layer}, groups % 2, groups=groups, folds=20, l2=0.1).result
        for layer in (states, blank)
    )
    assert (planted.verdict.level, planted.judged.auroc.value) == ("decodable", 1)
    assert planted.baselines[planted.best_baseline].score.value >= 0.5
    assert (empty.verdict.level, empty.verdict.inverted) == ("none", False)
