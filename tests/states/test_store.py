"""The store never serves a wrong state, and survives real processes dying around it."""

import gc
import json
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch

import layerprobe as lp
from tests import tiny
from tests.internals import Runner, extraction, fitting, store

SHARD_TOKENS = 1500

# The real command, with small shards. It pauses before its third shard until a line arrives on stdin.
COMMAND = f"""
import resource, signal, sys
from layerprobe.states import extraction
from layerprobe.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job is born ignoring it
extraction._SHARD_TOKENS = {SHARD_TOKENS}
pooled_states, calls = extraction.pooled_states, []

def paused(*arguments):
    calls.append(1)
    print("shard", flush=True)
    if len(calls) == 3 and sys.stdin.readline().strip() == "fill the disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return pooled_states(*arguments)

extraction.pooled_states = paused
main(sys.argv[1:])
"""


@pytest.fixture
def passes(monkeypatch, empty_cache):
    """The layers asked of each forward pass in this process."""
    monkeypatch.setattr(extraction, "_SHARD_TOKENS", SHARD_TOKENS)
    asked, run = [], Runner.run
    monkeypatch.setattr(
        Runner,
        "run",
        lambda self, batch, sites: asked.append([site.layer for site in sites]) or run(self, batch, sites),
    )
    return asked


def start(model, out):
    arguments = [sys.executable, "-c", COMMAND, "extract", model, "sample:", "--out", str(out)]
    return subprocess.Popen(
        arguments, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def fresh_states(model, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYERPROBE_CACHE", str(folder / "elsewhere"))
        return dict(lp.extract(model, lp.sample()))


def files_of(cache):
    return {path: path.stat().st_mtime_ns for path in sorted(cache.rglob("*.bin"))}


def test_a_second_label_or_filter_needs_no_forward_pass(tiny_gpt2, passes):
    lp.sweep(tiny_gpt2, lp.sample(), label="upos", layers="1,2", l2=0.1, folds=1)
    assert passes
    passes.clear()
    lp.sweep(tiny_gpt2, lp.sample(), label="Number", where="upos=NOUN", layers=2, l2=0.1, seed=5, folds=1)
    assert not passes
    lp.extract(tiny_gpt2, lp.sample(), layers="0-2")
    assert {tuple(layers) for layers in passes} == {(0,)}


def test_overwriting_a_checkpoint_never_serves_stale_states(tmp_path, few_sentences):
    before = lp.extract(tiny.saved(tiny.model(), tmp_path), few_sentences)[2]
    network, tokenizer = tiny.model()
    network.h[1].mlp.c_proj.bias.data[5] += 1
    after = lp.extract(tiny.saved((network, tokenizer), tmp_path), few_sentences)[2]
    np.testing.assert_allclose((after - before)[:, 5], 1, atol=1e-4)


def test_every_setting_that_changes_a_value_changes_the_entry(few_sentences):
    options = [
        {},
        {"align": "first"},
        {"align": "mean"},
        {"bos": False},
        {"dtype": "bfloat16"},
        {"store_dtype": "float16"},
    ]
    found = [lp.extract(tiny.model(), few_sentences, **some)[2].tobytes() for some in options]
    found.append(lp.extract(tiny.model(activation_function="relu"), few_sentences)[2].tobytes())
    assert len(set(found)) == len(found)


def test_a_hook_that_edits_bypasses_the_store_and_one_that_watches_does_not(few_sentences, passes):
    network, _ = pair = tiny.model()
    plain = lp.extract(pair, few_sentences)[1]
    for shift in (1.0, 2.0):
        with network.h[0].register_forward_hook(lambda _, __, output, shift=shift: output + shift):
            np.testing.assert_allclose(lp.extract(pair, few_sentences)[1], plain + shift, atol=1e-4)
    passes.clear()
    with network.h[0].register_forward_hook(lambda *_: None):
        assert np.array_equal(lp.extract(pair, few_sentences)[1], plain) and not passes


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete", "swap"])
def test_a_damaged_file_is_rebuilt(damage, tiny_gpt2, passes, empty_cache):
    expected = dict(lp.extract(tiny_gpt2, lp.sample()))
    files = list(files_of(empty_cache))
    content = files[1].read_bytes()
    broken = {
        "truncate": content[:100],
        "flip": bytes([content[0] ^ 1]) + content[1:],
        "swap": files[2].read_bytes(),
    }
    files[1].write_bytes(broken[damage]) if damage in broken else files[1].unlink()
    passes.clear()
    np.testing.assert_equal(dict(lp.extract(tiny_gpt2, lp.sample())), expected)
    assert {tuple(layers) for layers in passes} == {(1,)}


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")
def test_another_process_rebuilds_only_the_damaged_files(tiny_gpt2, passes, empty_cache, tmp_path):
    expected = {f"layer_{layer}": states for layer, states in lp.extract(tiny_gpt2, lp.sample()).items()}
    cut, *_, flipped = files_of(empty_cache)
    cut.write_bytes(cut.read_bytes()[:100])
    content = flipped.read_bytes()
    flipped.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    with start(tiny_gpt2, tmp_path / "out.safetensors") as process:
        printed, _ = process.communicate("", timeout=120)
    assert process.returncode == 0 and printed.count("shard\n") == 2
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "out.safetensors"), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")
@pytest.mark.parametrize("accident", ["ctrl-c", "kill -9", "fill the disk"])
def test_an_interrupted_extraction_resumes(accident, tiny_gpt2, passes, empty_cache, tmp_path):
    with start(tiny_gpt2, tmp_path / "out.safetensors") as process:
        assert [process.stdout.readline() for _ in range(3)] == ["shard\n"] * 3
        assert [entry.in_use for entry in store.list_entries()] == [True] and store.clear()[0] == []
        if accident != "fill the disk":
            process.send_signal(signal.SIGINT if accident == "ctrl-c" else signal.SIGKILL)
            process.wait(60)
        _, errors = process.communicate(accident + "\n", timeout=60)
    assert process.returncode != 0 and "Traceback" not in errors
    assert accident != "fill the disk" or (
        process.returncode == 2 and "resumes from what is finished" in errors
    )
    assert not (tmp_path / "out.safetensors").exists()
    assert [entry.in_use for entry in store.list_entries()] == [False]
    finished = files_of(empty_cache)
    assert len(finished) == 2 * (tiny.DEPTH + 1)
    resumed = dict(lp.extract(tiny_gpt2, lp.sample()))
    assert finished.items() < files_of(empty_cache).items()
    np.testing.assert_equal(resumed, fresh_states(tiny_gpt2, tmp_path))


def test_two_processes_share_one_store_and_split_the_work(tiny_gpt2, passes, empty_cache, tmp_path):
    outs = [tmp_path / f"{name}.safetensors" for name in "ab"]
    with start(tiny_gpt2, outs[0]) as first, start(tiny_gpt2, outs[1]) as second:
        for process in (first, second):
            process.stdin.close()
        printed = first.stdout.read() + second.stdout.read()
    assert (first.returncode, second.returncode) == (0, 0)
    assert printed.count("shard\n") == len(files_of(empty_cache)) / (tiny.DEPTH + 1)
    expected = {f"layer_{layer}": states for layer, states in fresh_states(tiny_gpt2, tmp_path).items()}
    for out in outs:
        np.testing.assert_equal(safetensors.numpy.load_file(out), expected)


def test_eviction_takes_the_least_recently_used_and_never_one_in_use(
    tiny_gpt2, few_sentences, empty_cache, monkeypatch, cli
):
    def extract(align, **options):
        return lp.extract(tiny_gpt2, few_sentences, align=align, **options)

    held = extract("first")
    keys = [extract(align).source.shards.folder.name for align in ("last", "mean", "last")]
    gc.collect()
    monkeypatch.setenv("LAYERPROBE_CACHE_LIMIT", str(int(3.5 * store.list_entries()[0].bytes)))
    newest = extract("last", bos=False).source.shards.folder.name
    gc.collect()
    assert [entry["key"] for entry in json.loads(cli("cache", "list", "--json")[1])] == [
        held.source.shards.folder.name,
        keys[0],
        newest,
    ]
    assert "removed: 2" in cli("cache", "clear")[1]
    assert "in use" in cli("cache", "list")[1] and len(held[1])


def test_too_little_room_is_refused_before_any_pass(tiny_gpt2, passes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(lp.LayerprobeError, match=r"need 2\.5 MB.*room for 1\.0 kB.*`layers"):
            lp.extract(tiny_gpt2, lp.sample())
    with monkeypatch.context() as patch:
        patch.setenv("LAYERPROBE_CACHE_LIMIT", "1MB")
        with pytest.raises(lp.LayerprobeError, match="LAYERPROBE_CACHE_LIMIT"):
            lp.extract(tiny_gpt2, lp.sample())
    monkeypatch.setattr(fitting, "free_memory", lambda _: 1000)
    with pytest.raises(lp.LayerprobeError, match=r"of memory, and 1\.0 kB is free.*`controls"):
        lp.sweep(tiny_gpt2, lp.sample(), label="upos", folds=1)
    assert not passes


def test_a_swapped_module_is_not_served_the_originals_states(few_sentences):
    network, _ = pair = tiny.model()
    before = lp.extract(pair, few_sentences)[2]
    network.h[0].mlp.act = torch.nn.Identity()
    assert not np.allclose(lp.extract(pair, few_sentences)[2], before, atol=0.01)


def test_new_states_reach_the_fit_from_memory_and_the_store_gets_them_all(tiny_gpt2, passes, monkeypatch):
    options = {"label": "upos", "layers": "1,2", "l2": 10, "controls": 1, "folds": 1}
    with monkeypatch.context() as patch:
        patch.setattr(extraction.Shards, "read", None)
        cold = lp.sweep(tiny_gpt2, lp.sample(), **options)
    passes.clear()
    assert lp.sweep(tiny_gpt2, lp.sample(), **options).result.layers == cold.result.layers and not passes


@pytest.mark.parametrize("is_last", [False, True])
def test_a_write_that_fails_behind_the_pass_stops_the_sweep(is_last, tiny_gpt2, passes, monkeypatch):
    def write(shards, shard, *_):
        if shard == (len(shards.sizes) - 1 if is_last else 0):
            raise store.write_failure(OSError("No space left on device"))

    monkeypatch.setattr(extraction.Shards, "write", write)
    with pytest.raises(lp.LayerprobeError, match="No space left"):
        lp.sweep(tiny_gpt2, lp.sample(), label="upos", layers=1)
