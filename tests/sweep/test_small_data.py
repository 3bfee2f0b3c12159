"""With no option, small data gets folds and a test that can succeed, or is told why none can."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.datasets import load_digits, load_wine

import layerprobe as lp
from tests import wired


def planted(groups, labels, distance=0.0, width=8, shared=0.0, seed=0):
    """A blank layer, and one whose first feature holds the label. `shared` of the noise is the group's."""
    source = np.random.default_rng(seed)
    own = source.standard_normal((2, len(groups), width))
    blank, states = (1 - shared) ** 0.5 * own + shared**0.5 * source.standard_normal(own.shape)[:, groups]
    states[:, 0] += distance * labels
    return {0: blank, 1: states}


def swept(count, size=1, distance=4.0, mixed=False, **options):
    groups = np.arange(count).repeat(size)
    labels = np.arange(len(groups)) % 2 if mixed else groups % 2
    states = planted(groups, labels, distance)
    return lp.sweep_arrays(states, labels, groups=groups if size > 1 else None, l2=0.1, **options).result


@pytest.mark.parametrize(
    ("count", "size", "folds", "is_permuted"),
    [
        (299, 1, 5, True),
        (300, 1, 5, False),
        (999, 1, 5, False),
        (1000, 1, None, False),
        (19, 20, 5, True),
        (99, 20, 5, False),
        (100, 10, None, False),
    ],
)
def test_the_numbers_of_rows_and_groups_choose_the_method(count, size, folds, is_permuted):
    result = swept(count, size)
    assert (result.method.folds, result.verdict.permutation is not None) == (folds, is_permuted)
    assert (result.verdict.level, result.verdict.layer) == ("decodable", 1)
    assert any("--folds 1" in note for note in result.notes) == bool(folds)
    assert ("permutation test" in result.verdict.text) == is_permuted


def test_one_fold_or_a_split_of_the_datas_own_is_one_split():
    split = np.repeat(["train", "dev", "test"], [40, 10, 10])
    for options in ({"folds": 1}, {"split": split}, {"split": split, "folds": 1}):
        result = swept(60, **options)
        assert result.method.folds is result.cross_validation is result.verdict.permutation is None
        assert result.data.counts.test <= 10


def test_a_blank_is_not_found_and_a_probe_that_is_not_linear_is_judged_by_its_own_scores():
    blank = swept(60, distance=0)
    assert blank.verdict.level == "none" and f"p = {blank.verdict.permutation.p:.3f}" in blank.verdict.text
    states = np.random.default_rng(0).standard_normal((200, 2))
    crossed = lp.sweep_arrays({0: states}, states.prod(1) > 0, probe="sklearn.svm.SVC").result
    assert (crossed.verdict.level, crossed.verdict.permutation) == ("decodable", None)


@pytest.mark.parametrize(("count", "mixed"), [(3, False), (8, False), (4, True)])
def test_where_no_test_could_pass_the_verdict_says_so_and_what_it_takes(count, mixed):
    verdict = swept(count, 20, mixed=mixed).verdict
    assert (verdict.level, verdict.too_few_groups) == ("inconclusive", True)
    assert "cannot tell" in verdict.text and "--group" in verdict.text


@pytest.mark.parametrize(("count", "mixed"), [(9, False), (5, True), (7, True)])
def test_the_fewest_groups_that_the_verdict_asks_for_are_enough(count, mixed):
    assert swept(count, 20, mixed=mixed).verdict.level == "decodable"


def test_ten_groups_that_are_all_right_are_ten_trials():
    score = swept(10, 20, distance=12).judged.score
    assert score.value == 1 and score.low <= binomtest(10, 10).proportion_ci(method="wilson").low + 1e-6
    assert swept(10, 20, distance=3).judged.score.low < score.low


def test_a_quantity_for_each_of_ten_groups_is_not_refused_for_a_split_that_is_not_used():
    groups = np.arange(10).repeat(10)
    result = lp.sweep_arrays(planted(groups, groups, 2), groups / 3, groups=groups).result
    assert (result.verdict.level, result.verdict.permutation.groups) == ("decodable", 10)


def test_few_documents_are_kept_whole_and_not_split_by_sentence(tiny_gpt2, tmp_path):
    opening, word = "# newdoc id = d{}\n", "1\tw{}\t_\t{}\t_\t_\t0\troot\t_\t_\n\n"
    path = tmp_path / "nine.conllu"
    path.write_text(
        "".join(opening.format(n) * (n % 6 == 0) + word.format(n, "XY"[n // 6 % 2]) for n in range(54))
    )
    result = lp.sweep(tiny_gpt2, path, label="upos", layers=[1], l2=0.1).result
    assert (result.method.folds, result.data.split_unit) == (5, "document")
    assert not any("by sentence" in warning for warning in result.warnings)


def test_what_follows_a_sweep_works_on_folds_that_nobody_asked_for(tmp_path, quick_reports):
    model, data = wired.network(), wired.sentences(90)
    lp.sweep(model, data, label="read", layers=1, l2=0.1).save(tmp_path / "run")
    run = lp.load(tmp_path / "run")
    assert run.result.method.folds == 5 and run.result.verdict.level in ("decodable", "selective")
    assert (
        lp.evaluate(run, data, model=model).result.evaluations[0].shared_texts
        == run.result.data.counts.train // 10
    )
    assert lp.erase(run, model=model, data=data).result.verdict.causal == "used"
    source, target = run.result.data.classes
    assert lp.steer(run, source=source, target=target, model=model, data=data).result.steering
    run.probe().save(tmp_path / "probe.safetensors")
    assert lp.Probe.load(tmp_path / "probe.safetensors").result.verdict.level == run.result.verdict.level


GROUPS = np.arange(30).repeat(20)
OF_GROUPS = np.random.default_rng(0).integers(2, size=30)[GROUPS]
SHUFFLED = np.random.default_rng(0).permutation(600)


@pytest.mark.parametrize(
    ("rows", "shared", "sign"),
    [(slice(None), 0.1, "runs"), (SHUFFLED, 0.5, "clusters")],
    ids=["runs", "clusters"],
)
def test_rows_that_are_plainly_related_get_no_verdict_until_their_groups_are_named(rows, shared, sign):
    states, labels = {0: planted(GROUPS, OF_GROUPS, width=64, shared=shared)[0][rows]}, OF_GROUPS[rows]
    bare, named, vouched_for = (
        lp.sweep_arrays(states, labels, groups=groups, l2=0.1).result.verdict
        for groups in (None, GROUPS[rows], np.arange(600))
    )
    assert (bare.level, bare.related_rows) == ("inconclusive", sign) and "--group" in bare.text
    assert (named.level, vouched_for.level) == ("none", "decodable")
    adjusted = lp.sweep_arrays(states, labels, l2=0.1, confound={"parity": np.arange(600) % 2}).result.verdict
    assert (adjusted.level, adjusted.beyond_confounds) == ("inconclusive", "cannot_tell")


@pytest.mark.parametrize("shape", ["sorted", "wider class", "crossed"])
def test_independent_rows_are_said_to_be_taken_so_and_keep_their_verdict(shape):
    labels = np.arange(600) // 300
    states = planted(np.arange(600), labels, 2)[1]
    if shape == "wider class":
        states[:300, 1] += 9 * (SHUFFLED[:300] % 2 - 0.5)
    if shape == "crossed":
        states[:, 1:3] += 9 * np.stack([SHUFFLED % 2, (SHUFFLED + labels) % 2], axis=1)
    result = lp.sweep_arrays({0: states}, labels, l2=0.1).result
    assert (result.verdict.level, result.warnings) == ("decodable", [])
    assert any("taken as independent" in note for note in result.notes)


@pytest.mark.parametrize("load", [load_wine, load_digits])
def test_an_effect_far_beyond_what_related_rows_could_give_keeps_its_verdict(load):
    states, labels = load(return_X_y=True)
    assert lp.sweep_arrays({0: states}, labels, l2=0.1, folds=1).result.verdict.level == "decodable"


def test_a_words_frequency_is_counted_in_the_fold_that_tests_it(tiny_gpt2):
    """Each first word occurs once, so no fold that tests it has trained on it."""
    rows = [{"words": [f"w{n}", "the"], "tag": ["ab"[n % 2], "c"]} for n in range(60)]
    result = lp.sweep(tiny_gpt2, rows, label="tag", layers=[1], by="frequency", l2=0.1).result
    assert result.method.folds == 5
    assert {one.value: one.rows for one in result.judged.slices}["0"] == 60
