"""Weights that stay on disk, and passes that go block by block, against transformers' own loading and passes."""

import json
import sys
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
import transformers

import layerprobe as lp
from tests import tiny
from tests.internals import (
    DeferredWeight,
    LoadSettings,
    Streamer,
    kernels,
    measure_model,
    network_of,
    proof,
    proved_tuning,
    sizing,
    untrained_twin,
)
from tests.internals import runner as runners
from tests.internals import runner as streaming

TEXTS = [[5, 80, 81, 82, 83, 84, 85, 86, 87], [5, 80, 90, 91], [5, 80, 81], [70, 71, 72, 73, 74, 75, 76, 77]]


def is_on_demand(network):
    return any(isinstance(weight, DeferredWeight) for weight in network.parameters())


def both_ways(folder, with_head=False, **options):
    return (network_of(folder, with_head=with_head, on_demand=way, **options) for way in (False, True))


def streamed_last_layer(streamer, shelf=None):
    runner, found = streamer.runner(shelf), {}
    for site in map(lp.Site, range(streamer.model.layout.depth + 1)):
        with streamer.holding(site.layer):
            for batch, states in runner.states(TEXTS, [site]):
                found |= {
                    text: states[site][at] for text, at in zip(batch.members, batch.places, strict=True)
                }
    return torch.cat([found[text] for text in range(len(TEXTS))])


def plain_last_layer(model):
    with torch.inference_mode():
        return torch.cat([model.trunk(input_ids=torch.tensor([ids])).last_hidden_state[0] for ids in TEXTS])


@pytest.fixture
def fast_paths(monkeypatch):
    monkeypatch.setattr(runners, "_WORTH_TUNING", 0)
    monkeypatch.setattr(streaming, "_WORTH_PACKING", 0)


@pytest.mark.parametrize("family", ["albert", "mixtral", "opt", "rwkv", "t5"])
def test_a_streamed_model_and_twin_are_the_loaded_ones(family, tmp_path):
    options = {"rescale_every": 2} if family == "rwkv" else {}  # it then divides weights in place
    head = "CausalLM" if family in tiny.CAUSAL | tiny.HYBRID else None
    whole, lazy = both_ways(tiny.sharded(tiny.model(family, head=head, **options), tmp_path))
    assert is_on_demand(lazy.trunk) and not is_on_demand(whole.trunk)
    assert lazy.fingerprint == whole.fingerprint
    assert lazy.signature == pytest.approx(whole.signature, abs=1e-5)
    tuning = proved_tuning(lazy, TEXTS, batch_tokens=12)
    twins = untrained_twin(lazy, 3, on_demand=True), untrained_twin(whole, 3)
    for streamed, loaded in ((lazy, whole), twins):
        found = streamed_last_layer(Streamer(streamed, tuning))
        torch.testing.assert_close(found, plain_last_layer(loaded), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5"])
def test_a_twin_is_drawn_as_transformers_draws_it(family):
    pair = tiny.model(family)
    twin = dict(untrained_twin(network_of(pair), 0).trunk.named_parameters())
    for name, weight in network_of(pair).trunk.named_parameters():
        assert twin[name].std().item() == pytest.approx(weight.std().item(), rel=0.3), name
        assert twin[name].mean().item() == pytest.approx(weight.mean().item(), abs=0.1), name
    matrices = [weight for weight in twin.values() if weight.ndim == 2]
    assert len({weight.flatten()[-1].item() for weight in matrices}) == len(matrices)


def test_fast_paths_stay_on_and_states_may_wait_on_disk(tmp_path, fast_paths):
    whole, lazy = both_ways(tiny.sharded(tiny.model("gpt2"), tmp_path / "model"))
    tuning = proved_tuning(lazy, TEXTS, None)
    assert tuning.packs and tuning.fuses_gelu
    found = streamed_last_layer(Streamer(lazy, tuning), shelf=tmp_path)
    torch.testing.assert_close(found, plain_last_layer(whole), atol=1e-4, rtol=1e-4)
    assert list(tmp_path.glob("*.carried"))


def test_each_matrix_is_read_once_however_many_batches_there_are(tmp_path, monkeypatch):
    _, lazy = both_ways(tiny.sharded(tiny.model("llama"), tmp_path))
    tuning, reads = proved_tuning(lazy, TEXTS, batch_tokens=4), []
    streamed_last_layer(Streamer(lazy, tuning))  # the first also proves that padding is harmless
    source = lazy.trunk.layers[0].mlp.up_proj.weight.source
    monkeypatch.setattr(source, "read", lambda name, read=source.read: reads.append(name) or read(name))
    streamed_last_layer(Streamer(lazy, tuning))
    assert reads == [name for name, weight in lazy.trunk.named_parameters() if weight.ndim == 2][1:]


def test_a_batch_that_runs_out_of_memory_is_halved_in_mid_stream():
    model = network_of(tiny.model("gpt2"))
    streamer = Streamer(model, proved_tuning(model, TEXTS, 64))

    def refuse_large(_, args):
        if len(args[0]) > 1:
            raise torch.OutOfMemoryError

    streamer.trunk.h[1].mlp.register_forward_pre_hook(refuse_large)
    torch.testing.assert_close(streamed_last_layer(streamer), plain_last_layer(model), atol=1e-4, rtol=1e-4)


def test_blocks_that_share_more_than_their_outputs_are_refused():
    class Leaky(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
        def forward(self, states, **options):
            output = super().forward(states, **options)
            if self.self_attn.layer_idx == 0:
                left_behind[:] = [output.mean()]
            return output + left_behind[0]

    left_behind = []
    network, tokenizer = tiny.model("llama")
    for block in network.layers:
        block.__class__ = Leaky
    with pytest.raises(
        lp.LayerprobeError, match=r"cannot be run block by block.*layer 2 comes out differently"
    ):
        proved_tuning(network_of((network, tokenizer)), TEXTS, None)


@pytest.mark.parametrize(("family", "tied"), [("gpt2", True), ("mixtral", False)])
def test_heads_and_half_precision_are_read_on_demand_too(family, tied, tmp_path):
    folder = tiny.sharded(tiny.model(family, head="CausalLM", tie_word_embeddings=tied), tmp_path)
    whole, lazy = both_ways(folder, with_head=True, dtype="bfloat16")
    assert lazy.fingerprint == whole.fingerprint and lazy.dtype == "bfloat16"
    with torch.inference_mode():
        logits = [model.module(input_ids=torch.tensor(TEXTS[:1])).logits for model in (whole, lazy)]
    torch.testing.assert_close(*logits)


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_files_with_old_names(is_zip, tmp_path):
    folder = Path(tiny.saved(tiny.model("bert", head="MaskedLM"), tmp_path))
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    old = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): 2 * value for name, value in weights.items()}
    torch.save(old, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    (folder / "model.safetensors").unlink()
    whole, lazy = both_ways(str(folder))
    assert lazy.fingerprint == whole.fingerprint and is_on_demand(lazy.trunk) == is_zip


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_one_file_that_is_larger_than_memory_streams(tmp_path):
    path = Path(tiny.saved(tiny.model("llama"), tmp_path)) / "model.safetensors"
    expected, content = plain_last_layer(network_of(tmp_path)), path.read_bytes()
    end_of_header = 8 + int.from_bytes(content[:8], "little")
    header, values = json.loads(content[8:end_of_header]), content[end_of_header:]
    extra = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    header["unused"] = {"dtype": "U8", "shape": [extra], "data_offsets": [len(values), len(values) + extra]}
    written = json.dumps(header).encode()
    written += b" " * (1 - len(written) % 2)  # and no tensor is aligned
    try:
        with path.open("wb") as file:
            file.write(len(written).to_bytes(8, "little") + written + values)
            file.truncate(file.tell() + extra)
        lazy = network_of(tmp_path, on_demand=True)
        torch.testing.assert_close(plain_last_layer(lazy), expected)
    finally:
        path.unlink()


def test_views_in_a_torch_file_are_read_where_they_lie(tmp_path):
    folder = Path(tiny.saved(tiny.model("llama"), tmp_path))
    expected = network_of(folder).fingerprint
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    views = {name: torch.stack([-value, value], -1)[..., 1] for name, value in weights.items()}
    torch.save(views, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    lazy = network_of(folder, on_demand=True)
    assert is_on_demand(lazy.trunk) and lazy.fingerprint == expected


def test_damaged_checkpoints_are_refused(tmp_path):
    folder = Path(tiny.saved(tiny.model("llama"), tmp_path))
    lazy = network_of(folder, on_demand=True)
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(lp.LayerprobeError, match="changed or removed while in use"):
        lazy.record()
    with pytest.raises(lp.LayerprobeError, match=r"lacks weights.*layers\.1\.mlp\.up_proj"):
        network_of(folder, on_demand=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 40}))
    with pytest.raises(lp.LayerprobeError, match="not those that its config gives"):
        network_of(folder, on_demand=True)


@pytest.mark.parametrize(
    ("asked", "free", "has_bfloat16", "dtype", "note"),
    [
        (None, 1e9, True, "float32", None),
        (None, 1e5, True, "bfloat16", "own precision"),
        (None, 1e5, False, "float32", "no bfloat16 arithmetic"),
        ("auto", 1e9, True, "bfloat16", None),
        ("auto", 1e9, False, "float32", "no bfloat16 arithmetic"),
        ("float32", 1e5, True, "float32", None),
    ],
)
def test_the_precision_is_chosen_from_the_config(
    asked, free, has_bfloat16, dtype, note, tmp_path, monkeypatch
):
    network, _ = tiny.model("llama", dtype="bfloat16")
    network.config.save_pretrained(tmp_path)
    monkeypatch.setattr(sizing, "free_memory", lambda _: free)
    monkeypatch.setattr(sizing, "computes_in", lambda *_: has_bfloat16)
    placement = measure_model(tmp_path, LoadSettings(dtype=asked))
    assert (placement.dtype, placement.size.weights) == (dtype, network.num_parameters())
    assert [note in said for said in placement.notes] == ([True] if note else [])


@pytest.mark.parametrize(
    ("saved", "asked", "generation", "dtype", "note"),
    [
        ("bfloat16", None, 9, "bfloat16", "--dtype float32"),
        ("float16", None, 7, "float16", "--dtype float32"),
        ("bfloat16", None, 7, "float32", "no bfloat16 arithmetic"),
        ("bfloat16", "float32", 9, "float32", None),
        ("float32", None, 9, "float32", None),
    ],
)
def test_a_gpu_runs_the_checkpoints_own_precision(
    saved, asked, generation, dtype, note, tmp_path, monkeypatch
):
    transformers.LlamaConfig(**tiny.CAUSAL["llama"], dtype=saved).save_pretrained(tmp_path)
    monkeypatch.setattr(sizing, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(sizing, "free_memory", lambda _: 80e9)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    placement = measure_model(tmp_path, LoadSettings(dtype=asked))
    assert placement.dtype == dtype
    assert [note in said for said in placement.notes] == ([True] if note else [])


def test_a_run_made_in_float32_is_reopened_in_float32_on_a_gpu(
    quick_reports, few_sentences, tmp_path, monkeypatch
):
    folder = tiny.sharded(tiny.model("llama"), tmp_path / "model")
    lp.sweep(folder, few_sentences, label="upos", layers=1, l2=0.01, device="cpu", folds=1).save(
        tmp_path / "run"
    )
    expected = lp.load(tmp_path / "run").probe(1).predict("The cat sat.")
    monkeypatch.setattr(sizing, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(sizing, "free_memory", lambda _: 80e9)
    monkeypatch.setattr(sizing, "computes_in", lambda *_: True)
    assert network_of(folder, device="cpu").dtype == "bfloat16"
    assert lp.load(tmp_path / "run").probe(1).predict("The cat sat.") == expected


def test_proofs_are_remembered_until_anything_changes(fast_paths, cli, empty_cache, tmp_path, monkeypatch):
    def tuning_and_passes(source):
        model, passes = network_of(source, device="cpu"), []
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: passes.append(1)):
            found = proved_tuning(model, TEXTS, None), model.can_resume, runners.tuned_runner(model).packs
        return str(found), len(passes)

    monkeypatch.setattr(kernels, "_share_of_time", lambda *_: 0.5)
    folder = tiny.saved(tiny.model("gpt2"), tmp_path / "model")
    tuning, first = tuning_and_passes(folder)
    assert first and tuning_and_passes(folder) == (tuning, 0)
    memos = sorted((empty_cache / "proofs").iterdir())
    for memo, damage in zip(memos, [b"", b"\xff", memos[0].read_bytes(), *[b"holds 0"] * 9], strict=False):
        memo.write_bytes(damage)
    assert tuning_and_passes(folder) == (tuning, first)
    assert cli("cache", "clear")[0] == 0 and tuning_and_passes(folder)[1] == first
    with monkeypatch.context() as other:
        other.setattr(proof, "_machine_and_code", lambda: ["another processor"])
        assert tuning_and_passes(folder)[1] == first
    assert tuning_and_passes(tiny.saved(tiny.model("gpt2", seed=1), folder))[1] == first
    pair = tiny.model("gpt2")
    assert tuning_and_passes(pair)[1] == tuning_and_passes(pair)[1] >= first


def test_a_whole_twin_has_the_precision_and_the_device_map_of_its_model(monkeypatch):
    model = network_of(tiny.model("llama", head="CausalLM"), dtype="bfloat16")
    places = {
        "embed_tokens": "cpu",
        "layers.0": "cpu",
        "layers.1": "meta",
        "layers.2": "meta",
        "norm": "meta",
    }
    model.module.hf_device_map = {f"model.{name}": at for name, at in places.items()} | {"lm_head": "meta"}
    dispatched = []
    monkeypatch.setattr("accelerate.dispatch_model", lambda _, device_map: dispatched.append(device_map))
    twin = untrained_twin(model, 0).trunk
    assert dispatched == [places]
    for name, device in places.items():
        kinds = {(weight.device.type, weight.dtype) for weight in twin.get_submodule(name).parameters()}
        assert kinds == {(device, torch.bfloat16)}
