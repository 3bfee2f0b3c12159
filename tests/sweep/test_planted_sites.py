"""A head or a neuron that is wired to hold a property is the one that a sweep names."""

import pytest
import torch

import layerprobe as lp
from tests import wired


def test_a_planted_head_is_found(tmp_path, cli, quick_reports):
    network, tokenizer = wired.network()
    with torch.no_grad():
        for block in network.transformer.h:
            block.attn.c_attn.weight[:2] = 0  # no head sees either property
        values = network.transformer.h[1].attn.c_attn.weight[:, 2 * wired.WIDTH :]
        values[1, wired.WIDTH // 2] = 5  # but head 1 of the second block copies `idle`
    rows = [{"text": row["words"][0], "y": row["idle"][0]} for row in wired.sentences(500)]
    run = lp.sweep((network, tokenizer), rows, label="y", site="heads", untrained=False, folds=1)
    result = run.result
    assert (result.verdict.site, result.verdict.layer, result.verdict.index) == ("head", 2, 1)
    assert [entry.place.key for entry in result.layers if entry.score.value > 0.95] == ["layer_2.head_1"]
    reopened = lp.load(run.save(tmp_path / "run")).probe(2, head=1, model=(network, tokenizer))
    assert [prediction.label for prediction in reopened.predict(["w2", "w1"])] == ["hi", "lo"]
    scores = [entry.score.value for entry in lp.evaluate(run, rows[:100]).result.evaluations[0].layers]
    assert scores.index(max(scores)) == 3


def test_a_planted_neuron_is_found_with_its_strongest_words():
    network, tokenizer = wired.network()
    with torch.no_grad():
        for block in network.transformer.h:
            block.mlp.c_fc.weight[:2] = 0
        network.transformer.h[0].mlp.c_fc.weight[1, 77] = 3
    result = lp.sweep(
        (network, tokenizer), wired.sentences(150), label="idle", site="neurons", sparse=1, folds=1
    ).result
    entry = result.at("layer_1.neurons")
    assert entry.sparse[0].features == [77] and entry.sparse[0].score.value == pytest.approx(1, abs=0.01)
    words = [example.text[example.start : example.end] for example in entry.feature_examples[0].strongest]
    assert len(words) == 5 and all(int(word[1:]) // 2 % 2 for word in words)
    assert "the neurons of layer 1" in result.findings["sparse"]
