"""Sparse probes find a planted neuron, and choose on train alone."""

import numpy as np
import pytest
from sklearn.feature_selection import f_classif, f_regression

import layerprobe as lp
from tests import planted

WORDS = planted.words(rows=1500, types=100, classes=2, width=40)
SPLIT = np.repeat(["train", "dev", "test"], [900, 300, 300])
TRAIN = SPLIT == "train"


def sweep(states, labels=WORDS.labels, **options):
    return lp.sweep_arrays({0: states}, **WORDS.columns | {"labels": labels}, split=SPLIT, **options)


def with_neuron(number, rows=slice(None)):
    states = WORDS.noise.copy()
    states[rows, number] += 5 * WORDS.labels[rows]
    return states


def test_a_planted_neuron_is_found_and_random_ones_do_not_serve():
    result = sweep(with_neuron(17), sparse="4,1").result
    one, four = result.judged.sparse
    assert (one.k, one.features, four.features[0]) == (1, [17], 17)
    assert one.score.value > 0.97 and one.control.value < 0.65 and one.random.value < 0.7
    strongest = result.judged.feature_examples[0]
    assert strongest.feature == 17 and [example.label for example in strongest.strongest] == ["1"] * 5
    assert strongest.strongest[0].value == pytest.approx(with_neuron(17)[SPLIT == "test", 17].max())
    assert "1 feature (17)" in result.findings["sparse"]


def test_features_are_in_the_order_of_scikit_learns_f_statistic():
    values = WORDS.context[:, :5].sum(1) + 0.5
    for labels, statistic in ((WORDS.labels, f_classif), (values, f_regression)):
        expected = np.argsort(-statistic(WORDS.context[TRAIN], labels[TRAIN])[0])[:6]
        assert sweep(WORDS.context, labels, sparse=6).result.judged.sparse[0].features == expected.tolist()


def test_a_neuron_that_tells_only_in_dev_and_test_is_not_chosen():
    assert sweep(with_neuron(17, ~TRAIN), sparse=1).result.judged.sparse[0].features != [17]


def test_each_control_chooses_its_own_features():
    states = with_neuron(17)
    for seed in range(3):
        states[:, seed] += 5 * lp.control_labels(WORDS.keys, WORDS.labels[TRAIN], seed=seed)
    assert sweep(states, sparse=1).result.judged.sparse[0].control.value > 0.97


def test_saved_sparse_probes_are_evaluated_too(tmp_path, quick_reports):
    states, test = with_neuron(17), SPLIT == "test"
    folder = sweep(states, sparse=[1, 3]).save(tmp_path / "run")
    result = lp.evaluate(folder, {0: states[test]}, labels=WORDS.labels[test]).result
    scores = {k: score.value for k, score in result.evaluations[0].layers[0].sparse.items()}
    assert scores == {sparse.k: sparse.score.value for sparse in result.judged.sparse}


def test_more_features_than_there_are_is_refused():
    with pytest.raises(lp.LayerprobeError, match="has only 40"):
        sweep(WORDS.noise, sparse=41)


def test_a_neuron_that_speaks_by_falling_shows_its_lowest_rows():
    states = WORDS.noise.copy()
    states[:, 17] = -np.exp(states[:, 17]) * WORDS.labels
    strongest = sweep(states, sparse=1).result.judged.feature_examples[0].strongest
    assert all(example.label == "1" and example.value < -2 for example in strongest)
