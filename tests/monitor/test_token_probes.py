"""The attention and rolling probes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import layerprobe as lp
from benchmarks.planted_word import planted_texts
from tests import tiny
from tests.internals import (
    ArrayFeatures,
    Attention,
    AttentionProbe,
    Design,
    Rolling,
    RollingProbe,
    Scaling,
    SequenceProbe,
    TokenFeatures,
    methods_paragraph,
    render_report,
)
from tests.internals import probe as token_features
from tests.monitor.texts import QUICK, marked_texts, pair, question_run, questions

WIDTH, CLASSES = 6, 3


def ragged(count=40, tokens=ArrayFeatures):
    source = np.random.default_rng(0)
    lengths = source.integers(1, 12, count)
    states = source.normal(size=(lengths.sum(), WIDTH)).astype("f")
    return TokenFeatures(tokens(states), np.cumsum(lengths) - lengths, lengths), np.split(
        states, np.cumsum(lengths)[:-1]
    )


def random_probe(pooling):
    torch.manual_seed(0)
    scaling = Scaling(torch.randn(WIDTH), torch.rand(WIDTH) + 0.5)
    weights = torch.randn(CLASSES + pooling.further_projections, WIDTH)
    return SequenceProbe(scaling, weights, torch.randn(CLASSES), pooling)


def logits(probe, features):
    return torch.cat(list(probe.outputs_of([probe], features, np.arange(features.shape[0]), None)), 1)[0]


def test_attention_with_a_zero_query_is_the_mean_probe():
    (features, texts), probe = ragged(), random_probe(Attention())
    mean = lp.AffineProbe(probe.scaling, ((probe.weights[:-1].clone(), probe.bias),))
    expected = mean(torch.tensor(np.array([text.mean(0) for text in texts])))
    assert not torch.allclose(logits(probe, features), expected, atol=0.1)
    probe.weights[-1] = 0
    assert torch.allclose(logits(probe, features), expected, atol=1e-5)
    assert torch.allclose(logits(mean, features), expected, atol=1e-5)


@pytest.mark.parametrize("pooling", [Attention(), Rolling(1), Rolling(4), Rolling(50)], ids=repr)
def test_each_pooling_follows_its_formula(pooling):
    (features, texts), probe = ragged(), random_probe(pooling)
    shares = probe.shares(*features.padded(np.arange(len(texts))))
    for found, own_shares, text in zip(logits(probe, features), shares, texts, strict=True):
        projected = probe.scaling(torch.tensor(text)) @ probe.weights.T
        if isinstance(pooling, Attention):
            expected = projected[:, -1].softmax(0) @ projected[:, :-1]
        else:
            starts = range(max(1, len(text) - pooling.window + 1))
            expected = torch.stack([projected[s : s + pooling.window].mean(0) for s in starts]).amax(0)
        assert torch.allclose(found, expected + probe.bias, atol=1e-5)
        assert torch.allclose(
            (own_shares[:, : len(text)] * projected[:, :CLASSES].T).sum(1), expected, atol=1e-5
        )


@pytest.mark.parametrize(
    "kind", [AttentionProbe(0.1), RollingProbe(0.1, window=3)], ids=["attention", "rolling"]
)
def test_memory_changes_the_reading_and_not_the_answer(kind, monkeypatch):
    monkeypatch.setattr(token_features, "_BATCH_VALUES", 600)
    reads = []

    class Counted(ArrayFeatures):
        def __getitem__(self, rows):
            reads.append(len(rows))
            return super().__getitem__(rows)

    features, texts = ragged(tokens=Counted)
    labels = torch.tensor([[int(text[:, 0].max() > 1) for text in texts]])

    def fitted(memory):
        design = Design(features, np.arange(len(texts)), memory=memory)
        reads.clear()
        (probe,) = kind.fit(lp.Training(design, labels, 2))
        return probe, len(reads)

    (held, once), (streamed, often) = fitted(None), fitted(2500)
    assert torch.equal(held.weights, streamed.weights)
    assert often > 10 * once and max(reads) * WIDTH <= 600
    assert (logits(held, features).argmax(1) == labels[0]).float().mean() > 0.85


def test_the_fit_is_a_minimum_of_the_stated_objective_for_each_labelling():
    features, texts = ragged()
    labels = torch.tensor([[int(text[:, column].max() > 1.2) for text in texts] for column in (0, 1)])
    training = lp.Training(Design(features, np.arange(len(texts))), labels, 2, balance=True)
    with torch.inference_mode():  # a user's may be open
        probes = AttentionProbe(0.1).fit(training)
    for probe, gold in zip(probes, labels, strict=True):
        weights = probe.weights.clone().requires_grad_()
        plain = Scaling(probe.scaling.mean.clone(), probe.scaling.inverse_scale.clone())
        said = replace(probe, scaling=plain, weights=weights).on_tokens(
            *features.padded(np.arange(len(texts)))
        )
        loss = (
            torch.nn.functional.cross_entropy(said, gold, 1 / gold.bincount()) + 0.05 * weights.square().sum()
        )
        assert torch.autograd.grad(loss, weights)[0].norm() < 0.01 < 0.1 * weights.norm()


@pytest.mark.parametrize("options", [{"probe": "attention"}, {"probe": "rolling", "window": 2}], ids=str)
def test_a_sweep_finds_the_word_and_its_probe_gives_the_same_answers_again(options, tmp_path, quick_reports):
    rows = marked_texts(200)
    run = lp.sweep(pair(), rows, layers=0, twins=1, l2=0.03, **{"folds": 1} | options)
    result = lp.load(run.save(tmp_path / "run")).result
    assert result.judged.score.value > 0.95 and {"bag_of_words", "length", "untrained"} <= set(
        result.baselines
    )
    for name, word in (("fine", "you"), ("wrong", "not")):
        assert word in result.tokens.heaviest[name][0][0]
    assert sum(one.rows for one in result.tokens.by_length) == result.data.counts.test
    assert "Where the probe looks" in render_report(result) and "at most" in methods_paragraph(result)
    others = marked_texts(60, seed=1)
    said = [prediction.label for prediction in run.probe().predict(others)]
    evaluated = lp.evaluate(run, others).result.evaluations[0].layers[0]
    assert evaluated.score.value == np.mean(
        [row["label"] == label for row, label in zip(others, said, strict=True)]
    )


def test_a_streamed_sweep_reads_tokens_too(empty_cache):
    options = {"probe": "attention", "layers": "0,1", **QUICK}
    streamed, stored = (
        lp.sweep(pair(), marked_texts(120), stream=on, **{"folds": 1} | options).result
        for on in (True, False)
    )
    assert streamed.at(0).score == stored.at(0).score and streamed.at(0).score.value > 0.9
    assert streamed.tokens.heaviest == stored.tokens.heaviest


def test_errors_are_counted_by_length_and_class():
    run = lp.sweep(pair(), marked_texts(200), probe="attention", layers=0, **{"folds": 1} | QUICK)
    rows = marked_texts(200, seed=1)
    lengths = np.array([len(pair()[1](row["text"]).input_ids) for row in rows])
    for row, length in zip(rows, lengths, strict=True):
        if length > 30:
            row["label"] = "fine"
    shortest, *_, longest = lp.evaluate(run, rows).result.evaluations[0].layers[0].by_length
    assert (shortest.shortest, longest.longest) == (lengths.min(), lengths.max())
    assert shortest.errors.value < 0.1 and set(longest.by_class) == {"fine"}
    alarms = ["not" in row["text"] for row, n in zip(rows, lengths, strict=True) if n >= longest.shortest]
    assert longest.by_class["fine"].value == pytest.approx(np.mean(alarms), abs=0.06)


def test_folds_heads_controls_and_conversations_work_too():
    rows = [
        {"q": "Say it.", "a": row["text"], "label": row["label"], "topic": f"t{number % 7}"}
        for number, row in enumerate(marked_texts(80))
    ]
    options = {"probe": "attention", "folds": 2, "control_key": "topic", "controls": 1, "max_steps": 5}
    result = lp.sweep(
        pair(chat=True),
        rows,
        user="q",
        assistant="a",
        site="heads",
        layers=1,
        **{"folds": 1} | options,
        **QUICK,
    ).result
    assert len(result.layers) == 4 and result.judged.control and "random_vectors" in result.baselines
    assert sum(one.rows for one in result.tokens.by_length) == 80 and not result.judged.converged
    errors = sum(one.rows * one.errors.value for one in result.tokens.by_length) / 80
    assert errors == pytest.approx(1 - result.judged.score.value)
    for text in result.tokens.texts:
        assert "".join(piece for piece, share in text.pieces if share is not None) in {
            row["a"] for row in rows
        }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": "last"}, "learns how to pool"),
        ({"sparse": 4}, "reads tokens"),
        ({"window": 3}, "shapes the rolling probe"),
        ({"mdl": True}, "plain linear probe"),
        ({"label": "size", "regression": True}, "is a number"),
        ({"text": "text,other"}, "each row here is a text pair"),
    ],
)
def test_options_that_cannot_go_with_them_are_refused(options, message):
    rows = [row | {"size": len(row["text"]), "other": row["text"][::-1]} for row in questions()]
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.sweep(
            pair(), rows, **{"folds": 1} | {"probe": "attention", "text": "text", "label": "label"} | options
        )


def test_words_arrays_and_edits_are_refused(few_sentences):
    run, states = question_run(probe="attention"), {2: np.ones((40, tiny.WIDTH))}
    attempts = {
        "each row here is a word": lambda: lp.sweep(
            pair(), few_sentences, label="upos", probe="rolling", folds=1
        ),
        "Use sweep with the model": lambda: lp.sweep_arrays(
            states, ["ask", "tell"] * 20, probe="attention", folds=1
        ),
        "Give texts": lambda: lp.evaluate(run, states, labels=["ask", "tell"] * 20),
        "sweep again with the linear": lambda: lp.erase(run),
        "To erase or steer": lambda: lp.steer(run, source="ask", target="tell"),
    }
    for message, attempt in attempts.items():
        with pytest.raises(lp.LayerprobeError, match=message):
            attempt()


@pytest.mark.checkpoint
@pytest.mark.slow
def test_attention_finds_one_word_in_long_real_texts_and_nothing_in_random_labels():
    rows = planted_texts(400)
    options = {"text": "text", "label": "label", "layers": 2, **QUICK}
    attention = lp.sweep("distilgpt2", rows, probe="attention", **{"folds": 1} | options).result
    mean = lp.sweep("distilgpt2", rows, **{"folds": 1} | options).result
    assert (
        attention.judged.score.value > 0.95 and mean.judged.score.value < attention.judged.score.value - 0.15
    )
    counts = [(token, count) for found in attention.tokens.heaviest.values() for token, count in found]
    planted = {row["word"] for row in rows}
    assert sum(count for token, count in counts if token in planted) > 0.9 * attention.data.counts.test
    labels = np.random.default_rng(0).permutation([row["label"] for row in rows])
    shuffled = [row | {"label": str(label)} for row, label in zip(rows, labels, strict=True)]
    assert (
        lp.sweep("distilgpt2", shuffled, probe="attention", **{"folds": 1} | options).result.verdict.level
        == "none"
    )
