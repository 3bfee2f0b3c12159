"""Whole studies on a pretend device give the CPU's answers, and seldom make the host wait."""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

import layerprobe as lp
from layerprobe.edits import trials
from layerprobe.network.loading.text import load_model
from layerprobe.probes.design import ArrayFeatures, Design
from layerprobe.probes.linear import LinearProbe
from layerprobe.probes.probe import Training
from layerprobe.probes.products import has_tensor_cores
from layerprobe.questions.erase.erasers import EraserFitter
from layerprobe.settings.model import LoadSettings
from layerprobe.site import Site
from tests import tiny, wired
from tests.pretend_device import IS_POSSIBLE, NAME, pretend_device

pytestmark = pytest.mark.skipif(not IS_POSSIBLE, reason="this torch cannot define a device in Python")

QUICK = {"layers": "1,2", "controls": 1, "untrained": False}


@pytest.fixture(scope="module")
def apart():
    """Calls a function in the one process that knows the device."""
    with ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (1,)) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def on_both(study, *arguments):
    """What `study(device, ...)` finds on the CPU and on the device, and the operations that ran there."""
    with tempfile.TemporaryDirectory() as store:
        os.environ["LAYERPROBE_CACHE"] = f"{store}/cpu"
        expected = study("cpu", *arguments)
        os.environ["LAYERPROBE_CACHE"] = f"{store}/device"
        with pretend_device() as counts:
            return expected, study(NAME, *arguments), counts.operations


def scores(run):
    return [e.value for layer in run.result.layers for e in (layer.score, layer.control) if e is not None]


def break_the_rules():
    refusals = []
    with pretend_device() as counts:
        there = torch.ones(3, device=NAME)
        for mistake in (
            lambda: there + torch.ones(3),
            there.double,
            there.numpy,
            lambda: torch.ones(3)[there > 0],
        ):
            with pytest.raises((RuntimeError, TypeError)) as refusal:
                mistake()
            refusals.append(refusal.type)
        before = counts.host_reads
        values = [float(there.sum()), (2 * there).tolist(), len(there[there > 0])]
        return len(refusals), values, counts.host_reads - before


def test_the_device_is_strict_and_counts(apart):
    assert apart(break_the_rules) == (4, [3, [2, 2, 2], 3], 3)


def sweep_of_arrays(device, rows, width, options):
    """One array is too far from zero for float32, and the other too small to square in it."""
    source = np.random.default_rng(0)
    states = source.standard_normal((rows, width))
    signal = states[:, :3] + 0.3 * source.standard_normal((rows, 3))
    labels = 1e50 * (signal[:, 0] + 100) if options.get("regression") else signal.argmax(1)
    arrays = {0: states + 1e9, 1: (1e-25 * states).astype("f")}
    return scores(lp.sweep_arrays(arrays, labels, device=device, folds=1, **options))


@pytest.mark.parametrize(
    ("rows", "width", "options"),
    [
        (200, 8, {"l2": 0.1, "mdl": True, "sparse": "2"}),
        (200, 130, {"l2": 0.1, "balance": True, "memory": 1000}),
        (200, 8, {"l2": 0.1, "rank": 2}),
        (200, 8, {"probe": "mean", "covariance": True}),
        (200, 8, {"probe": "mlp", "hidden": "8", "max_steps": 1}),
        (200, 8, {"probe": KNeighborsClassifier()}),
        (200, 8, {"regression": True, "sparse": "2"}),
        (60, 70, {"regression": True, "l2": 0.1}),
        (60, 70, {"l2": 0.1}),
    ],
    ids=str,
)
def test_every_kind_of_probe(apart, rows, width, options):
    expected, found, operations = apart(on_both, sweep_of_arrays, rows, width, options)
    assert found == pytest.approx(expected, abs=1e-3) and operations["var_mean"]


def sweep_and_predict(device, unit, options):
    rows = wired.sentences(60)
    if unit == "sentence":
        rows = [{"text": " ".join(row["words"]), "read": row["read"][-1]} for row in rows]
    run = lp.sweep(wired.network(), rows, label="read", l2=0.1, device=device, folds=1, **QUICK | options)
    said = run.probe().predict(["w1 w2 w3"], device=device)
    return scores(run) + [chance for one in said for chance in one.probabilities.values()]


@pytest.mark.parametrize(
    ("unit", "options"),
    [
        ("word", {"site": "heads", "layers": 1}),
        ("sentence", {"pool": "max", "untrained": True, "twins": 1}),
        ("sentence", {"probe": "attention", "max_steps": 3, "balance": True}),
        ("sentence", {"probe": "rolling", "max_steps": 3}),
    ],
    ids=str,
)
def test_sweeps_and_predictions(apart, unit, options):
    expected, found, operations = apart(on_both, sweep_and_predict, unit, options)
    assert found == pytest.approx(expected, abs=2e-3)
    assert operations["embedding"] and operations["index_add_"] + operations["scatter_reduce_"]


def streamed_sweep(device, folder):
    options = QUICK | {"stream": True, "untrained": True, "twins": 1}
    return scores(
        lp.sweep(folder, lp.read("sample:", limit=24), label="upos", l2=1, device=device, folds=1, **options)
    )


def test_a_streamed_sweep(apart, tiny_gpt2):
    expected, found, operations = apart(on_both, streamed_sweep, tiny_gpt2)
    assert found == pytest.approx(expected, abs=0.01) and operations["native_layer_norm"]


def structure(device, path):
    return scores(lp.structure(tiny.model(), path, epochs=1, rank=2, device=device, **QUICK | {"layers": 1}))


def test_structure(apart, tmp_path):
    line = "{0}\tw{1}\t_\tX\t_\t_\t{2}\tdep\t_\t_\n"
    sentences = ["".join(line.format(k + 1, (n + k) % 45, k) for k in range(5)) for n in range(40)]
    (tmp_path / "trees.conllu").write_text("\n".join(sentences) + "\n")
    expected, found, operations = apart(on_both, structure, tmp_path / "trees.conllu")
    assert found == pytest.approx(expected, abs=1e-3) and operations["_fused_adam_"]


def erase_and_steer(device):
    run = lp.sweep(
        wired.network(),
        wired.sentences(60),
        label="read",
        l2=0.1,
        device="cpu",
        folds=1,
        **QUICK | {"layers": 1},
    )
    few = {"device": device, "fit_words": 300}
    for method in ("leace", "inlp"):
        lp.erase(run, method=method, measure_tokens=100, draws=3, **few)
    lp.steer(run, source="lo", target="hi", doses=1, generations=1, new_tokens=2, **few)
    erased = [value for entry in run.result.erasure for value in (entry.increase.value, entry.probe_after)]
    return [*erased, run.result.steering[-1].doses[-1].effect.value]


def test_erasure_and_steering(apart):
    expected, found, operations = apart(on_both, erase_and_steer)
    assert found == pytest.approx(expected, abs=0.01) and operations["addmm_"] and operations["exp2_"]


def tokens_in_a_trial_batch(device):
    return trials._batch_tokens(
        load_model(tiny.model(head="CausalLM"), LoadSettings(device=device), with_head=True)
    )


def batches_under_a_large_vocabulary():
    with patch.object(trials, "_MOST_LOGITS", 261 * tiny.VOCABULARY), pretend_device():
        return tokens_in_a_trial_batch("cpu"), tokens_in_a_trial_batch(NAME)


def test_the_cpus_limit_on_logits_does_not_bind_a_device(apart):
    assert apart(batches_under_a_large_vocabulary) == (261, 8192)


def leace_of_faint_directions(device):
    """The variances span nine orders of magnitude, in directions that mix the features, and four are zero."""
    source = torch.Generator().manual_seed(0)
    hidden = torch.randn(2000, 20, generator=source)
    turn = torch.linalg.qr(torch.randn(24, 24, generator=source)).Q[:20]
    states = hidden * torch.logspace(0, -4.5, 20) @ turn
    fitter = EraserFitter(states, Site(0), torch.inf, device=torch.device(device))
    eraser = fitter.leace(hidden[:, [0, 10, 19]].argmax(1))
    is_filled = [fitter.is_filled_by(replace(eraser, read=torch.zeros(rank, 24))) for rank in (19, 20)]
    return eraser.shift(states).numpy(), is_filled


def test_float32_on_the_device_loses_no_faint_direction(apart):
    (expected, _), (found, is_filled), _ = apart(on_both, leace_of_faint_directions)
    assert np.abs(found - expected).max() < 0.01 * np.abs(expected).max() and is_filled == [False, True]


def reads_of_a_fit(designs, labellings, steps):
    source = torch.Generator().manual_seed(0)
    states, labels = (
        torch.randn(3000, 400, generator=source),
        torch.randint(4, (labellings, 3000), generator=source),
    )
    with pretend_device() as counts:
        assert has_tensor_cores(torch.device(NAME))  # asked once in a process, which is a read too
        before = counts.host_reads
        design = Design(ArrayFeatures(states), np.arange(3000), torch.device(NAME))
        LinearProbe(1e-4, steps).fit_together([Training(design, labels, 4)] * designs)
    return counts.host_reads - before, counts.operations["exp2_"]


@pytest.mark.parametrize(("designs", "labellings"), [(1, 1), (3, 4)])
def test_a_step_is_one_block_and_three_reads_however_many_probes_share_it(apart, designs, labellings):
    (reads, blocks), (more_reads, more_blocks) = (
        apart(reads_of_a_fit, designs, labellings, n) for n in (1, 2)
    )
    assert (more_reads - reads, more_blocks - blocks) == (3, 1)
