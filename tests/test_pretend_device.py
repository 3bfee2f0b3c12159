"""Whole studies on a pretend device give the CPU's answers, and seldom make the host wait."""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

import layerprobe as lp
from layerprobe import devices
from layerprobe.edits import trials
from layerprobe.network.loading.text import load_model
from layerprobe.network.pretrained import Pretrained
from layerprobe.probes.design import ArrayFeatures, Design
from layerprobe.probes.linear import LinearProbe
from layerprobe.probes.probe import Training
from layerprobe.probes.products import has_tensor_cores
from layerprobe.questions.erase.erasers import EraserFitter
from layerprobe.questions.sweep.fitting import Fitter
from layerprobe.settings.model import LoadSettings
from layerprobe.site import Site
from layerprobe.states.stored import Shards
from layerprobe.states.streaming import Stream
from tests import tiny, wired, wired_patching
from tests.media import files, networks
from tests.pretend_device import IS_POSSIBLE, NAME, pretend_device
from tests.probes.test_solvers import objective, problem

pytestmark = pytest.mark.skipif(not IS_POSSIBLE, reason="this torch cannot define a device in Python")

QUICK = {"layers": "1,2", "controls": 1, "untrained": False}


@pytest.fixture(scope="module")
def apart():
    """Calls a function in the one process that knows the device."""
    with ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (1,)) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def on_both(study, *arguments):
    """What `study(device, ...)` finds on the CPU and on the device, and the operations that ran there."""
    with own_cache():
        expected = study("cpu", *arguments)
    with own_cache(), pretend_device() as counts:
        return expected, study(NAME, *arguments), counts.operations


@contextmanager
def own_cache():
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, LAYERPROBE_CACHE=folder):
        yield Path(folder)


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


@contextmanager
def watching_files():
    """Yields a list that gains an entry for each file of states that is written."""
    written, write = [], Shards.write
    with patch.object(Shards, "write", lambda *given: (written.append(given[2]), write(*given))):
        yield written


def traffic_of_a_sweep(options):
    """What reaches the host, as a share of the states; the waits for each layer; and the files written."""
    width, rows = 384, wired.sentences(400)
    network, tokenizer = wired.network()
    config = network.config.to_dict() | {"n_embd": width, "n_layer": 3, "n_inner": 8}
    pair = type(network)(type(network.config)(**config)).eval(), tokenizer
    with own_cache(), watching_files() as written, pretend_device() as counts:
        model = load_model(pair, LoadSettings(device=NAME))
        assert model.record() and model.computation  # loading, which reads every weight once
        loading = np.array([counts.bytes_to_host, counts.waits])
        run = lp.sweep(model, rows, label="read", l2=1.0, folds=1, **options)
        moved, waits = np.array([counts.bytes_to_host, counts.waits]) - loading
    layers = len(run.result.layers) * (1 + options.get("twins", 0))
    return moved / (layers * 4000 * width * 4), waits / layers, len(written), counts.operations


def test_only_answers_reach_the_host(apart):
    share, waits, written, operations = apart(traffic_of_a_sweep, {"twins": 1})
    assert share < 0.02 and waits < 100 and not written and operations["linalg_cholesky_ex"]


def traffic_of_arrays(width, rows):
    source = torch.Generator().manual_seed(0)
    states = torch.randn(2, rows, width, generator=source)
    states[1, :, 0] += 1e5  # too far from zero for a float32 mean
    with own_cache(), pretend_device() as counts:
        there = dict(enumerate(states.to(NAME)))
        labels = (states[0, :, 1] > 0).numpy()
        run = lp.sweep_arrays(there, labels, l2=1.0, folds=1)
        share = counts.bytes_to_host / states.nbytes
        again = lp.evaluate(run, there, labels=labels).result.evaluations[0]
    on_host = lp.evaluate(run, dict(enumerate(states.double().numpy())), labels=labels).result.evaluations[0]
    return share, [again.shared_texts, on_host.shared_texts, run.result.data.counts.train]


@pytest.mark.parametrize(("width", "rows", "most"), [(768, 2000, 0.02), (2048, 400, 0.04)])
def test_given_tensors_stay_on_their_device(apart, width, rows, most):
    """Beside a few hundred rows, the probes' own weights and scalings count for more."""
    share, training_rows = apart(traffic_of_arrays, width, rows)
    assert share < most and len(set(training_rows)) == 1


def sweep_with_room(device, on_device, on_host):
    """`on_device` and `on_host` are the bytes that seem free there."""
    room = {"cpu": on_host if device == NAME else 1e9, NAME: on_device}
    options = QUICK | {"label": "read", "l2": 10, "conditional": True, "folds": 1, "device": device}
    options |= {"offsets": -1, "layers": 2, "folds": 2} if on_device else {}
    with patch.object(devices, "free_memory", lambda place: room[place.type]), watching_files() as written:
        run = lp.sweep(wired.network(), wired.sentences(30), **options)
    return scores(run), len(written), list(Path(os.environ["LAYERPROBE_CACHE"]).rglob("*.bin"))


@pytest.mark.parametrize(("on_device", "on_host"), [(1e9, 1e9), (0, 1e9), (0, 0)])
def test_what_does_not_fit_spills_to_pinned_memory_and_then_to_disk(apart, on_device, on_host):
    (expected, *_), (found, written, left), operations = apart(on_both, sweep_with_room, on_device, on_host)
    assert found == pytest.approx(expected, abs=2e-3) and not left
    assert (bool(operations["copy to pinned memory"]), bool(written)) == (on_host > on_device, not on_host)


def blocks_streamed_by(*runs):
    """For each sweep on one cache: its scores, the layers that were streamed, and how many sites it fitted."""
    found, pair, rows = [], wired.network(), wired.sentences(30)
    run_layer, fit = Stream._run, Fitter.fit

    def fit_or_stop(*given):
        if len(fits) == stop_at:
            raise KeyboardInterrupt
        fits.append(1)
        return fit(*given)

    with (
        own_cache(),
        pretend_device(),
        patch.object(Stream, "_run", lambda *given: (layers.append(given[1]), run_layer(*given))),
        patch.object(Fitter, "fit", fit_or_stop),
    ):
        for options in runs:
            layers, fits, stop_at, said = [], [], options.pop("stop_at", None), None
            with suppress(KeyboardInterrupt):
                said = scores(
                    lp.sweep(pair, rows, label="read", l2=10, device=NAME, folds=1, **QUICK | options)
                )
            found.append((said, layers, len(fits)))
    return found


def test_a_stream_resumes_and_uses_the_store_only_if_asked_or_if_it_has_the_states(apart):
    runs = apart(blocks_streamed_by, {"stop_at": 1}, {}, {"stream": False}, {})
    (_, resumed, asked, later), layers, fits = zip(*runs, strict=True)
    assert layers == ([1, 2], [1, 2], [], []) and resumed == pytest.approx(asked) and later == asked
    assert fits[1] == 2  # layer 2 and the floor


def sweep_in_one_pass(device, kind, folder):
    """Of a model that does not go block by block."""
    options = {"layers": 2, "l2": 10, "twins": 1, "folds": 1, "device": device}
    with (
        watching_files() as written,
        patch.object(Pretrained, "resuming_fault", lambda *_: "it cannot"),
    ):
        if kind == "text":
            run = lp.sweep(wired.network(), wired.sentences(30), label="read", controls=1, **options)
        else:
            run = lp.sweep(networks.network("vit"), folder, **options)
    return scores(run), len(written)


@pytest.mark.parametrize("kind", ["text", "images"])
def test_what_cannot_stream_is_held_on_the_device(apart, kind, tmp_path):
    folder = files.coloured(tmp_path, 30)
    (expected, stored), (found, written), _ = apart(on_both, sweep_in_one_pass, kind, folder)
    assert found == pytest.approx(expected, abs=0.01) and stored and not written


def patch_and_evaluate(device):
    patched = lp.patch(
        wired_patching.network(),
        wired_patching.pairs(8),
        method="mean,probe,das",
        das_steps=2,
        layers=2,
        draws=2,
        device=device,
    )
    run = lp.sweep(wired.network(), wired.sentences(60), label="read", l2=0.1, device="cpu", folds=1, **QUICK)
    with watching_files() as written:
        lp.evaluate(run, wired.sentences(90)[60:], device=device)
    evaluated = [layer.score.value for layer in run.result.evaluations[0].layers]
    return [*estimates(patched.result.model_dump()), *evaluated], len(written)


def estimates(tree):
    if isinstance(tree, dict) and "low" in tree:
        return [tree["value"]]
    parts = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    return [value for part in parts for value in estimates(part)]


def test_patching_and_evaluation(apart):
    (expected, _), (found, written), _ = apart(on_both, patch_and_evaluate)
    assert len(found) > 10 and found == pytest.approx(expected, abs=0.01) and not written


def awkward(kind, features):
    """Ways to break float16."""
    source = np.random.default_rng(1)
    if kind == "offset":
        return features + 1e5 * features.std(0).astype("f")
    if kind == "beyond float16":
        return features * np.geomspace(1e-12, 1e12, features.shape[1], dtype="f")
    if kind == "outlying rows":
        return features * np.where(source.random((len(features), 1)) < 0.005, 300, 1).astype("f")
    if kind == "copied features":
        return np.tile(features[:, :20], 7) + 1e-4 * source.standard_normal(features.shape, dtype="f")
    return features


def objectives_reached(device, kind, l2):
    features, labellings = problem(rows=600, width=140)
    features, balance = awkward(kind, features), kind == "rare class"
    labellings[:, 0] = 5 if balance else labellings[:, 0]
    design = Design(ArrayFeatures(features), np.arange(len(features)), torch.device(device))
    training = Training(design, torch.tensor(labellings), 5 + balance, balance)
    start = LinearProbe(10 * l2).fit(training)
    probes = LinearProbe(l2).fit(replace(training, starts=start))
    found = [
        objective(probe(torch.tensor(features)), probe.maps[0][0], labels, l2, balance)
        for probe, labels in zip(probes, labellings, strict=True)
    ]
    return found, all(probe.converged for probe in probes), list(design._copies)


@pytest.mark.parametrize(
    ("kind", "l2"),
    [
        ("plain", 1e-4),
        ("offset", 0.01),
        ("beyond float16", 0.01),
        ("outlying rows", 1e-3),
        ("copied features", 1e-4),
        ("rare class", 0.01),
    ],
)
def test_tensor_cores_reach_the_same_objective(apart, kind, l2):
    (expected, *_), (found, converged, precisions), _ = apart(on_both, objectives_reached, kind, l2)
    assert converged and precisions == [torch.float16]
    assert found == pytest.approx(expected, rel=5e-4)


def test_tensor_cores_reach_scikit_learns_objective(apart):
    features, (labels, _) = problem(rows=600, width=140)
    scaled = scale(features.astype(float))
    oracle = LogisticRegression(C=1 / (0.01 * 600), tol=1e-9, max_iter=5000).fit(scaled, labels)
    _, (found, *_), _ = apart(on_both, objectives_reached, "plain", 0.01)
    assert found[0] == pytest.approx(
        objective(oracle.predict_log_proba(scaled), oracle.coef_, labels, 0.01), rel=5e-4
    )


def test_a_penalty_too_weak_to_hide_rounding_keeps_float32(apart):
    (expected, *_), (found, _, precisions), _ = apart(on_both, objectives_reached, "copied features", 1e-6)
    assert torch.float32 in precisions and found == pytest.approx(expected, rel=5e-4)
