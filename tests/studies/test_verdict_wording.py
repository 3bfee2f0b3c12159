"""The verdict says what the numbers show, the awkward parts first."""

import numpy as np

import layerprobe as lp
from tests import planted, wired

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
    verdict = lp.sweep_arrays(states, labels).result.verdict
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
        lp.sweep_arrays({0: states}, tags[keys], keys=keys, l2=0.01).result.verdict
        for states in (identity + 2 * signal, identity)
    )
    assert (encoded.level, memorised.level) == ("selective", "decodable")
    assert all("selectivity cannot be tested" in verdict.text for verdict in (encoded, memorised))


def test_bits_beyond_layer_0_are_not_credited_to_context():
    meanings = np.random.default_rng(0).standard_normal((300, 4))
    embeddings = (meanings @ np.random.default_rng(1).standard_normal((4, 64)))[WORDS.keys]
    labels = (meanings[:, 0] * meanings[:, 1] > 0)[WORDS.keys] ^ (np.random.default_rng(2).random(3000) < 0.1)
    columns = WORDS.columns | {"labels": labels}
    result = lp.sweep_arrays({0: embeddings, 1: embeddings.clip(0)}, **columns, conditional=True).result
    assert result.judged.over_layer_0.above_zero and result.judged.conditional_bits.above_zero
    assert result.verdict.contextual is False and "about the word alone" in result.findings["conditional"]


def test_a_slice_below_chance_is_pointed_out():
    rows = wired.sentences(300)
    for number, row in enumerate(rows):
        row["kind"] = "negated" if number % 5 == 0 else "plain"
        if row["kind"] == "negated":
            row["read"] = [{"hi": "lo", "lo": "hi"}[label] for label in row["read"]]
    result = lp.sweep(wired.network(), rows, label="read", by="kind", layers=0).result
    assert {one.value: one.below_chance for one in result.judged.slices} == {"negated": True, "plain": False}
    assert "kind=negated" in result.findings["slices"]


def test_one_test_positive_cannot_be_judged():
    labels = np.r_[np.arange(200) % 2, np.arange(100) == 0]
    split = np.repeat(["train", "dev", "test"], [150, 50, 100])
    verdict = lp.sweep_arrays(
        {0: WORDS.noise[:300] + 9 * labels[:, None]}, labels, split=split
    ).result.verdict
    assert verdict.level == "inconclusive" and "not even a perfect probe" in verdict.text
