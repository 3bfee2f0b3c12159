"""Steering directions for llama.cpp."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

import layerprobe as lp
from tests import tiny
from tests.monitor.texts import QUICK, questions

DEPTH, HEADS, KEY_HEADS = 5, 4, 2
TEXT = "The cat sat on the mat and the dog did not"
LLAMA_CPP = shutil.which("llama-results")
_NAMES = {
    "embed_tokens": "token_embd",
    "layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


@pytest.fixture(scope="module")
def llama():
    return tiny.model("llama", head="CausalLM", num_hidden_layers=DEPTH)


@pytest.fixture(scope="module")
def run(llama):
    run = lp.sweep(llama, questions(60), layers="1-5", folds=1, **QUICK)
    options = {"source": "tell", "target": "ask", "doses": 1, "draws": 2, "generations": 0, "prompts": [TEXT]}
    lp.steer(run, layers="1,3,5", positions="all", **options)
    return lp.steer(run, band="2,4", positions="last", **options)


def tensors_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def test_a_layer_is_written_under_the_number_of_the_block_before_it(run, tmp_path, caplog):
    path = lp.export(run, tmp_path / "one.gguf", layer=3, dose=-2)
    ((name, vector),) = tensors_of(path).items()
    assert name == "direction.2" and np.array_equal(vector, -2 * run.direction(3).vector.numpy())
    fields = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
    assert fields["general.architecture"] == "controlvector" and fields["controlvector.model_hint"] == "llama"
    assert fields["controlvector.layer_count"] == 1 and "every token" not in caplog.text
    band = tensors_of(lp.export(run, tmp_path / "band.gguf", layer=2, direction="probe"))
    assert np.array_equal(band["direction.3"], run.direction(4, kind="probe").vector.numpy())
    assert set(band) == {"direction.1", "direction.3"} and "every token" in caplog.text


def test_what_llama_cpp_cannot_apply_is_refused(run, tmp_path, monkeypatch):
    cases = [
        ({"layer": 1}, "no place for a control vector at layer 1"),
        ({"layer": DEPTH}, "no place for a control vector at layer 5"),
        ({}, "Several of this run's directions fit"),
        ({"layer": 3, "target": "tell"}, "None of this run's directions"),
        ({"layer": 3, "dose": float("nan")}, "finite"),
        ({"layer": 3, "false_alarms": 0.1}, "no use for"),
    ]
    for options, message in cases:
        with pytest.raises(lp.LayerprobeError, match=message):
            lp.export(run, tmp_path / "x.gguf", **options)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(lp.LayerprobeError, match=r"install layerprobe\[gguf\]"):
        lp.export(run, tmp_path / "x.gguf", layer=3)
    assert not list(tmp_path.iterdir())


def write_model(path, network, tokenizer):
    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(64)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(DEPTH)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(True)
    writer.add_tensor("output.weight", network.lm_head.weight.detach().numpy())
    for name, weights in network.model.state_dict().items():
        if heads := {"q_proj": HEADS, "k_proj": KEY_HEADS}.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring features, where transformers rotates a head's two halves.
            weights = weights.view(heads, 2, -1, weights.shape[1]).transpose(1, 2).reshape(weights.shape)
        for ours, theirs in _NAMES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor("output_norm.weight" if name == "norm.weight" else name, weights.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def logits_in_llama_cpp(model, *flags):
    """[tokens, vocabulary]"""
    output, exact = model.with_name("results.gguf"), ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    line = [LLAMA_CPP, "--offline", "-m", model, "-p", TEXT, "-t", "1", "-o", output, *exact, *flags]
    subprocess.run(line, capture_output=True, check=True)
    return tensors_of(output)["logits"].reshape(-1, tiny.VOCABULARY)


@pytest.mark.skipif(LLAMA_CPP is None, reason="needs llama.cpp's llama-results on PATH")
def test_llama_cpp_steers_as_transformers_does(run, llama, tmp_path):
    (network, tokenizer), model, direction = llama, tmp_path / "model.gguf", run.direction(3)
    write_model(model, *llama)

    def logits(layer=None, with_first=True):
        def push_first(_, inputs):
            return (
                inputs[0] + direction.vector * (torch.arange(inputs[0].shape[1]) == 0)[:, None] * with_first,
            )

        ids = tokenizer(f"<s>{TEXT}", return_tensors="pt").input_ids
        if layer is None:
            return network(ids).logits[0].detach().numpy()
        moved = replace(direction, layer=layer)
        with (
            moved.applied(network, positions="all"),
            network.model.layers[layer].register_forward_pre_hook(push_first),
        ):
            return network(ids).logits[0].detach().numpy()

    plain = logits_in_llama_cpp(model)
    assert np.abs(plain - logits()).max() < 1e-3
    change = (
        logits_in_llama_cpp(model, "--control-vector", lp.export(run, tmp_path / "v.gguf", layer=3)) - plain
    )

    def mismatch(*where):
        return np.linalg.norm((logits(*where) - logits() - change)[1:]) / np.linalg.norm(change[1:])

    assert mismatch(3) < 1e-3 and min(mismatch(2), mismatch(4)) > 0.2
    # `applied` alone spares the first token, and llama.cpp does not.
    assert mismatch(3, False) < min(mismatch(2), mismatch(4)) / 2
