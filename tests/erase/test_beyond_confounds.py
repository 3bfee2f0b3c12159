"""Erasing beyond named columns, in a wired model that reads one of two properties that go together."""

from functools import cache

import numpy as np
import pytest
import torch

import layerprobe as lp
from benchmarks.calibration import causal
from benchmarks.calibration.suite import studies_in
from tests import wired
from tests.internals import Adjustment, Confound, Residual, answers, control_residuals

QUICK = {"layers": 1, "measure_tokens": 800, "fit_words": 2000, "draws": 5}
AGREEMENT = 0.85


def network():
    """Each state sums to zero. Otherwise layer norm subtracts a mean that holds `idle`, and so reads it a little."""
    model, tokenizer = wired.network()
    table = model.transformer.wte.weight.data
    table[:, 2:] -= table.sum(1, keepdim=True) / (wired.WIDTH - 2)
    return model, tokenizer


def sentences():
    """As `wired.sentences`, but most words have the same value of `idle` as of `read`."""
    source, rows = np.random.default_rng(0), []
    for _ in range(400):
        numbers = []
        for _ in range(10):
            read = int(source.integers(2))
            idle = read if source.random() < AGREEMENT else 1 - read
            half = numbers[-1] % 2 if numbers else int(source.integers(2))
            numbers.append(
                wired.WORDS // 2 * half + 4 * int(source.integers(wired.WORDS // 8)) + 2 * idle + read
            )
        read, idle = ([("lo", "hi")[n // step % 2] for n in numbers] for step in (1, 2))
        rows.append(
            {
                "words": [f"w{n}" for n in numbers],
                "read": read,
                "idle": idle,
                "copy": [value.upper() for value in read],
                "amount": [n % 2 + n / 1000 for n in numbers],
                "noise": source.choice(list("abc"), 10).tolist(),
            }
        )
    return rows


@cache
def _swept(label, **options):
    return lp.sweep(
        network(), sentences(), label=label, l2=0.01, layers=1, untrained=False, folds=1, **options
    )


def swept(label, **options):
    """A run of its own, since erasing adds to it."""
    run = _swept(label, **options)
    model, data = run.inputs()
    return lp.Run(run.outcome, model=model, data=data)


def used(run):
    answer = answers(run.result)[-1]
    return answer.answer, answer.scope


def test_an_unread_property_is_called_used_only_until_the_read_one_is_named(tmp_path):
    run = lp.erase(swept("idle"), **QUICK)
    (plain,) = run.result.erasure
    assert run.result.verdict.causal == "used" and not plain.confounds
    assert plain.goes_with["read"] == pytest.approx((2 * AGREEMENT - 1) ** 2, abs=0.05)
    assert "noise" not in plain.goes_with and "read (" in run.result.findings["erasure"]
    assert used(run)[1].startswith("idle, or something that goes with it, such as") and "read" in used(run)[1]

    lp.erase(run, confound="read", **QUICK)
    kept, beyond = run.result.erasure
    assert kept.beats_controls and not beyond.beats_controls
    assert run.result.verdict.causal == "no_effect_found" and used(run) == ("no effect found", "beyond read")
    assert beyond.share_left == pytest.approx(1 - (2 * AGREEMENT - 1) ** 2, abs=0.05)
    assert beyond.probe_before > 0.8 and beyond.surviving_share < 0.2
    (read,) = beyond.confound_probes
    assert (read.name, read.metric) == ("read", "accuracy") and min(read.before, read.after) > 0.99

    page = (run.save(tmp_path / "run") / "report.html").read_text(encoding="utf-8")
    assert "LEACE at layer 1 beyond read" in page and "What the removal does to the confounds" in page
    assert lp.load(tmp_path / "run").result.erasure == run.result.erasure
    along_read = [
        abs(float(run.eraser(id=e.id).write[0, 0] / run.eraser(id=e.id).write[1, 0])) for e in (kept, beyond)
    ]
    assert along_read == pytest.approx([2 * AGREEMENT - 1, 0], abs=0.06)


def wrong_half(model, tokenizer):
    words = torch.arange(wired.WORDS)
    ids = torch.stack([torch.full_like(words, wired.WORDS), words], dim=1)
    return -model(ids).logits[:, 1].log_softmax(1)[words, words % 2 * (wired.WORDS // 2)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "mean"},
        {"on": wired.pairs(200)},
        {"metric": wrong_half},
        {"scrub": True, "layers": "0,1"},
    ],
)
def test_only_the_read_property_is_relied_on_beyond_the_other(options):
    read = lp.erase(swept("read"), confound="idle,noise", **QUICK | options)
    assert "relies on read, beyond idle and noise" in read.result.findings["erasure"]
    assert used(read) == ("yes", "read, beyond idle and noise")
    assert (
        lp.erase(swept("idle"), confound="read", **QUICK | options).result.verdict.causal == "no_effect_found"
    )


def test_a_quantity_may_be_the_confound_or_the_label():
    (idle,) = lp.erase(swept("idle"), confound="amount", **QUICK).result.erasure
    assert idle.share_left > 0.3 and idle.p_value is not None and not idle.beats_controls
    assert idle.confound_probes[0].metric == "r2"
    (amount,) = lp.erase(swept("amount", regression=True), confound="idle", **QUICK).result.erasure
    assert amount.beats_controls


def test_a_label_that_its_confound_settles_cannot_be_told():
    run = lp.erase(swept("read"), confound="copy", **QUICK)
    (entry,) = run.result.erasure
    assert (entry.share_left, entry.rank, entry.p_value, run.result.verdict.causal) == (
        0,
        0,
        None,
        "untested",
    )
    assert used(run)[0] == "cannot tell" and "cannot tell" in run.result.findings["erasure"]


def test_the_sweeps_confounds_are_the_default():
    run = swept("idle", confound="read")
    with pytest.raises(lp.LayerprobeError, match=r"inlp.* cannot erase beyond read"):
        lp.erase(run, method="inlp", **QUICK)
    for name, cause in (("raed", "raed"), ("idle", "the label itself")):
        with pytest.raises(lp.LayerprobeError, match=cause):
            lp.erase(run, confound=name, **QUICK)
    lp.erase(lp.erase(run, **QUICK), confound="none", **QUICK)
    assert [entry.confounds for entry in run.result.erasure] == [["read"], []]
    assert run.result.verdict.causal == "no_effect_found"


def test_a_residual_spans_what_least_squares_leaves_and_no_control_is_left_empty():
    source = np.random.default_rng(0)
    word, labels = source.integers(30, size=600), source.integers(3, size=600)
    labels[word == 0] = 3  # this class is settled by the word
    adjustment = Adjustment([Confound("word", categories=(word,))], np.arange(600))
    residual = Residual.of(labels, adjustment)
    design, whole = np.eye(30)[word], np.eye(4)[labels]
    left = whole - design @ np.linalg.lstsq(design, whole)[0]
    assert residual.values.shape == (600, 2) and residual.share == pytest.approx(
        left.var(0).sum() / whole.var(0).sum()
    )
    np.testing.assert_allclose(residual.values @ (residual.values.T @ left) / 600, left, atol=1e-9)
    (control,) = control_residuals([word % 4], residual, adjustment, seed=0)
    assert control.shape == (600, 2)
    np.testing.assert_allclose(design.T @ control, 0, atol=1e-9)


@pytest.mark.parametrize("world", ["0.8", "classes", "number", "numbers", "two"])
def test_planted_worlds_tell_the_read_property_from_the_unread(world):
    (study,) = studies_in(f"beyond-{world}", [1000])
    assert study.claims == {causal.READ_USED}
