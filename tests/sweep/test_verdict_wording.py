"""The verdict says what the numbers show, the awkward parts first."""

import numpy as np
import pytest

import layerprobe as lp
from tests import planted, tiny, wired

WORDS = planted.words()
SPLIT = np.repeat(["train", "dev", "test"], [1995, 495, 510])


def sweep(*layers, **options):
    return lp.sweep_arrays(dict(enumerate(layers)), **WORDS.columns, split=SPLIT, **options).result


def blurred(amount):
    return WORDS.context + amount * planted.words(seed=1).noise


def test_a_layer_that_is_reliably_higher_on_test_is_no_tie():
    is_dev = (SPLIT == "dev")[:, None]
    result = sweep(
        np.where(is_dev, WORDS.context, blurred(3)), np.where(is_dev, blurred(3), WORDS.context), l2=0.1
    )
    peak = result.peaks.score
    assert (peak.layer, peak.ties, peak.higher_sites) == (0, [], ["layer_1"])
    assert "reliably higher at layer 1" in result.verdict.text


def test_a_stronger_baseline_is_in_the_first_sentence():
    result = sweep(blurred(6), l2=0.1)
    assert result.judged.margin.below_zero and "but reliably worse than" in result.verdict.text.split(": ")[0]


def test_a_rare_class_is_decodable_although_it_is_never_predicted():
    labels = (np.random.default_rng(0).random(3000) < 0.04).astype(int)
    states = {0: WORDS.noise[:, :8], 1: WORDS.noise[:, 8:16] + 1.3 * labels[:, None] * np.eye(8)[0]}
    verdict = lp.sweep_arrays(states, labels, folds=1).result.verdict
    assert (verdict.level, verdict.layer, verdict.obstacle) == ("decodable", 1, "only_ranks")
    assert "--balance" in verdict.text


def test_the_penalty_is_chosen_where_the_signal_is():
    alone = sweep(WORDS.context)
    behind_blanks = sweep(WORDS.noise[::-1], planted.words(seed=1).noise, WORDS.context)
    assert (behind_blanks.method.l2, behind_blanks.method.l2_layer) == (alone.method.l2, 2)


def test_a_control_at_its_ceiling_is_no_failed_test():
    source = np.random.default_rng(0)
    keys, tags = source.integers(40, size=900), source.permutation(40) % 3
    identity, signal = source.standard_normal((40, 64))[keys], source.standard_normal((3, 64))[tags[keys]]
    encoded, memorised = (
        lp.sweep_arrays({0: states}, tags[keys], keys=keys, l2=0.01, folds=1).result.verdict
        for states in (identity + 2 * signal, identity)
    )
    assert (encoded.level, memorised.level) == ("selective", "decodable")
    assert all("selectivity cannot be tested" in verdict.text for verdict in (encoded, memorised))


def test_bits_beyond_layer_0_are_not_credited_to_context():
    meanings = np.random.default_rng(0).standard_normal((300, 4))
    embeddings = (meanings @ np.random.default_rng(1).standard_normal((4, 64)))[WORDS.keys]
    labels = (meanings[:, 0] * meanings[:, 1] > 0)[WORDS.keys] ^ (np.random.default_rng(2).random(3000) < 0.1)
    columns = WORDS.columns | {"labels": labels}
    result = lp.sweep_arrays(
        {0: embeddings, 1: embeddings.clip(0)}, folds=1, **columns, conditional=True
    ).result
    assert result.judged.over_layer_0.above_zero and result.judged.conditional_bits.above_zero
    assert result.verdict.contextual is False and "about the word alone" in result.findings["conditional"]


def test_a_slice_below_chance_is_pointed_out():
    rows = wired.sentences(300)
    for number, row in enumerate(rows):
        row["kind"] = "negated" if number % 5 == 0 else "plain"
        if row["kind"] == "negated":
            row["read"] = [{"hi": "lo", "lo": "hi"}[label] for label in row["read"]]
    result = lp.sweep(wired.network(), rows, label="read", by="kind", layers=0, folds=1).result
    assert {one.value: one.below_chance for one in result.judged.slices} == {"negated": True, "plain": False}
    assert "kind=negated" in result.findings["slices"]


def test_one_test_positive_cannot_be_judged():
    labels = np.r_[np.arange(200) % 2, np.arange(100) == 0]
    split = np.repeat(["train", "dev", "test"], [150, 50, 100])
    verdict = lp.sweep_arrays(
        {0: WORDS.noise[:300] + 9 * labels[:, None]}, labels, split=split
    ).result.verdict
    assert verdict.level == "inconclusive" and "not even a perfect probe" in verdict.text


def test_the_best_baseline_is_never_below_the_majority_class():
    """Each key gives its label away in train and dev, and says nothing in test."""
    keys = np.arange(600) % 10
    labels = np.where(np.arange(600) < 400, keys < 3, np.arange(600) % 7 == 0)
    split = np.repeat(["train", "dev", "test"], [300, 100, 200])
    result = lp.sweep_arrays({0: WORDS.noise[:600]}, labels, keys=keys, split=split, l2=0.1).result
    assert result.baselines["lookup"].dev_score == 1
    assert result.judged.margin.value <= result.judged.score.value - np.mean(~labels[400:]) + 1e-9


def test_each_slice_has_a_baseline_of_its_own(tmp_path):
    rows = wired.sentences(150)
    for number, row in enumerate(rows):
        row["kind"] = "skewed" if number % 3 == 0 else "plain"
        if row["kind"] == "skewed":
            row["read"] = ["hi"] * 9 + ["lo"]
    run = lp.sweep(wired.network(), rows, label="read", by="kind", layers=0, l2=0.1, folds=1)
    plain, skewed = run.result.judged.slices
    assert (skewed.baseline, skewed.majority) == (pytest.approx(0.9), "hi")
    assert skewed.margin.value == pytest.approx(skewed.score.value - 0.9) and plain.margin.above_zero
    assert "own commonest class on kind=skewed" in run.result.findings["slices"]


@pytest.mark.parametrize("is_number", [False, True])
def test_a_shifted_test_set_is_held_to_its_own_best_guess(is_number):
    source, split = np.random.default_rng(0), np.repeat(["train", "dev", "test"], [1000, 500, 1500])
    labels = source.random(3000) < np.where(split == "test", 0.85, 0.15)
    states = WORDS.noise[:, :4] + labels[:, None] * np.eye(4)[0]
    result = lp.sweep_arrays({0: states}, labels * 1.0, split=split, regression=is_number).result
    guess = 0 if is_number else labels[1500:].mean()
    assert result.judged.over_majority.above_zero and result.verdict.obstacle == "only_ranks"
    assert result.judged.margin.value == pytest.approx(result.judged.score.value - guess)
    assert "otherwise in test" in result.verdict.text and "probe read" not in result.verdict.text


def test_balanced_classes_are_not_called_rare():
    labels, split = np.arange(900) % 2, np.repeat(["train", "dev", "test"], 300)
    states = WORDS.noise[:900, :1] + 2 * labels[:, None] + 20 * (split == "test")[:, None]
    verdict = lp.sweep_arrays({0: states}, labels, split=split, l2=0.1).result.verdict
    assert verdict.obstacle == "only_ranks" and "rare" not in verdict.text


def test_a_single_array_says_nothing_of_context():
    verdict = sweep(WORDS.context, l2=0.1).verdict
    assert verdict.contextual is None and "context" not in verdict.text


def test_context_is_not_denied_where_another_layer_shows_it():
    later = np.where((SPLIT == "dev")[:, None], WORDS.noise, WORDS.context)
    verdict = sweep(WORDS.identity, later, l2=0.1).verdict
    assert (verdict.layer, verdict.contextual) == (0, None)
    assert "no sign" not in verdict.text and "above layer 0's at layer 1" in verdict.text


def test_beating_the_embedding_of_a_full_stop_is_not_contextual():
    rows = [
        {"text": f"{('The dog', 'A house')[n % 2]} and {n // 2:03}.", "label": "ab"[n % 2]}
        for n in range(200)
    ]
    result = lp.sweep(tiny.model(), rows, pool="last", untrained=False, l2=0.01, folds=1).result
    assert result.judged.over_layer_0.above_zero and result.verdict.contextual is None
    assert "last position alone" in result.verdict.text


def test_a_score_well_below_the_controls_is_not_selective():
    source = np.random.default_rng(0)
    keys, tags = source.integers(60, size=1500), source.permutation(60) % 3
    states = source.standard_normal((60, 80))[keys] + 2 * source.standard_normal((3, 80))[tags[keys]]
    labels = np.where(source.random(1500) < 0.3, source.integers(3, size=1500), tags[keys])
    result = lp.sweep_arrays({0: states}, labels, keys=keys, l2=0.01, folds=1).result
    assert result.judged.selectivity.value < -0.15 and result.verdict.control_at_ceiling
    assert (result.verdict.level, result.verdict.obstacle) == ("decodable", "memorising")


def test_a_control_that_was_cut_short_proves_no_selectivity():
    finished, cut_short = (sweep(WORDS.context, l2=0.001, max_steps=steps).verdict for steps in (1000, 2))
    assert (finished.level, cut_short.level, cut_short.obstacle) == ("selective", "decodable", "unconverged")


def test_minimal_pairs_without_groups_are_not_called_inverted():
    source, pairs, labels = np.random.default_rng(0), np.arange(400) // 2, np.arange(400) % 2
    states = source.standard_normal((200, 120))[pairs] + 0.3 * source.standard_normal((400, 120))
    verdict = lp.sweep_arrays({0: states}, labels, l2=0.1, folds=1).result.verdict
    assert (verdict.level, verdict.inverted) == ("inconclusive", False)
    assert "--group" in verdict.text and "inverted" not in verdict.text
