"""States that hold a known answer get that answer."""

import numpy as np
import pytest
import torch

import layerprobe as lp
from tests import planted


@pytest.fixture(scope="module")
def words():
    return planted.words()


def sweep(words, *layers, **options):
    return lp.sweep_arrays(dict(enumerate(layers)), folds=1, **words.columns, **options).result


def test_word_identity_alone_is_decodable_but_not_selective(words):
    result = sweep(words, words.identity, words.identity)
    assert (result.verdict.level, result.verdict.contextual) == ("decodable", False)
    assert "encodes" not in result.verdict.text


def test_a_contextual_property_is_found_at_its_layer(words):
    result = sweep(
        words, words.identity, words.identity + words.noise, words.identity + words.context, words.noise
    )
    assert (result.verdict.level, result.verdict.layer, result.verdict.contextual) == ("selective", 2, True)
    assert result.peaks.score.ties == []
    assert result.at(2).selectivity.value == pytest.approx(
        result.at(2).score.value - result.at(2).control.value
    )


def test_noise_gives_none(words):
    assert sweep(words, words.noise).verdict.level == "none"


def test_a_tiny_test_set_is_inconclusive(words):
    split = np.array(["train"] * 2500 + ["dev"] * 485 + ["test"] * 15)
    result = sweep(words, words.context, split=split)
    assert result.verdict.level == "inconclusive" and result.layers[0].score.low is None


def test_a_selectivity_peak_from_fading_identity_is_called_that():
    words = planted.words(types=40, width=64)
    result = sweep(
        words, np.hstack([words.identity, words.context]), words.context + 2 * words.noise, l2=0.01
    )
    assert (result.peaks.score.layer, result.peaks.selectivity.layer) == (0, 1)
    assert "the control falls" in result.verdict.text


def test_the_test_set_chooses_nothing(words):
    split = np.array(["train"] * 2000 + ["dev"] * 500 + ["test"] * 500)
    good_on_dev = np.where((split == "test")[:, None], 100 * words.noise, words.context)
    good_on_test = np.where((split == "dev")[:, None], words.noise, words.context)
    spoilt, clean = (
        sweep(words, good_on_test, good_on_dev, split=split),
        sweep(words, words.noise, words.context, split=split),
    )
    assert spoilt.verdict.layer == 1 and not spoilt.judged.over_majority.above_zero
    assert spoilt.method.l2_search == clean.method.l2_search


def test_baselines_match_a_count_by_hand():
    keys = ["a"] * 10 + ["b"] * 5 + ["a", "b"] * 2 + ["a", "b", "b", "new"]
    labels = ["X"] * 10 + ["Y"] * 4 + ["X"] + ["X", "Y"] * 2 + ["X", "Y", "X", "Z"]
    split = ["train"] * 15 + ["dev"] * 4 + ["test"] * 4
    states = {0: np.array([[label == "Y", label == "Z"] for label in labels], dtype=float)}
    result = lp.sweep_arrays(states, labels, keys=keys, split=split).result
    assert (result.baselines["majority"].score.value, result.baselines["lookup"].score.value) == (0.5, 0.5)
    layer = result.layers[0]
    assert (layer.score.value, layer.seen.value, layer.unseen.value, result.data.seen_share) == (
        0.75,
        1,
        0,
        0.75,
    )
    assert result.data.unseen_classes == ["Z"] and any("count as wrong: Z" in w for w in result.warnings)


def test_keys_that_rarely_recur_give_no_selectivity(words):
    result = lp.sweep_arrays(
        {0: words.context}, words.labels, keys=np.arange(len(words.labels)), folds=1
    ).result
    assert result.layers[0].selectivity is None and "cannot be memorised" in result.no_selectivity_reason
    assert result.verdict.level == "decodable" and result.layers[0].margin.above_zero


def test_an_unconverged_fit_is_recorded_and_warned_of(words):
    result = sweep(words, words.context, max_steps=1, l2=1e-3)
    assert not result.layers[0].converged and any("did not converge" in w for w in result.warnings)


def test_a_reversed_test_set_is_called_inverted():
    words = planted.words(classes=2)
    split = np.array(["train"] * 2000 + ["dev"] * 500 + ["test"] * 500)
    result = lp.sweep_arrays(
        {0: words.context}, np.where(split == "test", 1 - words.labels, words.labels), split=split
    ).result
    assert "inverted" in result.verdict.text and result.layers[0].auroc.value < 0.05


def test_balancing_recovers_a_rare_class():
    source = np.random.default_rng(0)
    labels = source.random(6000) < 0.04
    states = {0: source.standard_normal((6000, 4)) + labels[:, None] * 0.6}
    plain, balanced = (
        lp.sweep_arrays(states, labels, balance=balance, folds=1).result for balance in (False, True)
    )
    assert balanced.metric == "balanced_accuracy" and balanced.baselines["majority"].score.value == 0.5
    assert balanced.layers[0].score.value > plain.layers[0].balanced_accuracy.value + 0.1


def test_regression_has_a_mean_baseline_and_a_random_value_control(words):
    values = words.noise[:, :2] * [1, 100] + 0.5
    result = lp.sweep_arrays({0: words.identity, 1: words.noise}, values, keys=words.keys, folds=1).result
    assert (result.metric, result.method.probe, result.verdict.level) == ("r2", "ridge", "selective")
    assert result.at(1).score.value > 0.99 and result.at(1).spearman.value > 0.99
    assert abs(result.baselines["mean"].score.value) < 0.02
    assert result.at(0).control.value > 0.1 > result.at(1).control.value


def test_code_length_separates_signal_from_random_labels(words):
    result = sweep(words, words.noise, words.context, mdl=True, l2=0.01)
    noise, signal = (layer.code_length for layer in result.layers)
    assert noise.uniform_bits == pytest.approx(2 * result.data.counts.train)
    assert noise.compression.value <= noise.prior_compression and not noise.saving_over_prior.above_zero
    assert signal.compression.low > 5 and signal.control_compression.value < 1.1
    assert signal.learning_curve[-1].rows == result.data.counts.train


def test_the_prior_code_is_the_label_entropy_in_bits():
    labels = np.arange(4000) % 10 == 0
    result = lp.sweep_arrays(
        {0: np.ones((4000, 2))}, labels, groups=np.arange(4000) // 10, mdl=True, l2=1, folds=1
    ).result
    code = result.layers[0].code_length
    assert code.prior_bits / result.data.counts.train == pytest.approx(0.469, abs=0.005)
    assert code.bits == pytest.approx(code.prior_bits, rel=0.01)


@pytest.mark.parametrize("l2", [0.01, 1.0])
def test_a_copy_of_layer_0_adds_no_bits(words, l2):
    base = words.identity + 0.3 * words.context
    result = sweep(words, base, base.copy(), words.context, conditional=True, l2=l2)
    assert abs(result.at(1).conditional_bits.value) < 0.01
    assert result.at(2).conditional_bits.low > 0.3


def test_an_mlp_finds_what_a_linear_probe_cannot(words):
    states, labels = {0: words.noise[:, :4]}, words.noise[:, 0] * words.noise[:, 1] > 0
    assert lp.sweep_arrays(states, labels, folds=1).result.verdict.level == "none"
    runs = [
        lp.sweep_arrays(states, labels, probe="mlp", hidden="64,64", dropout=0.1, folds=1) for _ in range(2)
    ]
    assert runs[0].result.layers[0].score.value > 0.9 and runs[0].result.layers[0].converged
    assert runs[0].result.layers == runs[1].result.layers


def test_capacity_buys_memorisation(words):
    result = sweep(
        words, words.identity + 0.5 * words.context, capacity=True, hidden=256, l2=0.01, controls=2
    )
    points = {point.name: point for point in result.capacity.points}
    assert list(points) == ["rank 1", "rank 2", "linear", "MLP 32", "MLP 256"]
    assert points["MLP 256"].control.value > points["linear"].control.value + 0.15
    assert points["linear"].score == result.layers[0].score


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": {0: np.zeros((5, 3))}}, "5 rows, and there are 3,000 labels"),
        ({"states": {0: np.zeros((3000, 2, 2))}}, "rows x width"),
        ({"states": {4: torch.zeros(3000, 2).index_fill(0, torch.tensor(7), torch.nan)}}, "Layer 4 .* row 7"),
        ({"states": np.zeros((3000, 2))}, "mapping"),
        ({"layers": 3}, "no layer 3"),
        ({"probe": "mlp", "mdl": True}, "plain linear probe"),
        ({"dropout": 0.2}, 'probe="mlp"'),
        ({"untrained": True}, "needs the model"),
        ({"regression": True, "conditional": True}, "Drop `conditional=True`"),
        ({"contorls": 2}, "Did you mean 'controls'"),
    ],
)
def test_bad_input_is_named(words, change, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.sweep_arrays(**{"states": {0: words.noise}, "labels": words.labels} | change)


@pytest.mark.parametrize("regression", [False, True])
def test_noise_is_not_decodable_when_the_test_labels_shift(words, regression):
    split = np.array(["train"] * 2000 + ["dev"] * 500 + ["test"] * 500)
    labels = np.where(split == "test", np.arange(3000) % 5 > 0, np.arange(3000) % 2)
    states = words.noise
    if regression:  # the probe follows the shift between the sets, and nothing within them
        labels = np.where(split == "test", 10 + labels, labels) + 0.5
        states = np.where(split == "test", 5.0, labels)[:, None]
    result = lp.sweep_arrays({0: states}, labels, split=split).result
    assert result.layers[0].over_majority.above_zero and result.verdict.level == "none"


def test_a_code_with_few_groups_is_cut_by_rows_and_keys_without_groups_are_warned_of(words):
    split = np.array(["train"] * 2000 + ["dev"] * 500 + ["test"] * 500)
    result = lp.sweep_arrays({0: words.context}, words.labels, groups=split, split=split, mdl=True).result
    assert result.layers[0].compression > 5 and any("blocks are cut" in w for w in result.warnings)
    result = lp.sweep_arrays({0: words.context}, words.labels, keys=words.keys, folds=1).result
    assert any("No groups were given" in warning for warning in result.warnings)


def test_a_class_that_only_dev_has_is_warned_of(words):
    split = np.array(["train"] * 2000 + ["dev"] * 500 + ["test"] * 500)
    labels = np.where(np.arange(3000) == 2000, 9, words.labels)
    result = lp.sweep_arrays({0: words.context}, labels, split=split, l2=0.1).result
    assert result.warnings == ["These classes occur in dev but not in train, and count as wrong: 9."]


def test_a_layer_that_was_not_probed_is_a_clear_error(words):
    with pytest.raises(lp.LayerprobeError, match=r"no layer 99\. It probed 0\."):
        sweep(words, words.context, l2=0.1).at(99)
