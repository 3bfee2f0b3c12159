"""Multimodal checkpoints, LoRA adapters, quantised weights and Hub kernels."""

import copy
import json
import shutil
from pathlib import Path
from types import MethodType

import pytest
import safetensors.torch
import torch
import transformers

import layerprobe as lp
from tests import tiny
from tests.internals import (
    DeferredWeight,
    LoadSettings,
    load_model,
    measure_model,
    network_of,
    sizing,
    untrained_twin,
)

IDS = torch.tensor([[2, 80, 81, 82, 83]])
_TEXT = tiny.CAUSAL["llama"] | {
    "vocab_size": tiny.VOCABULARY,
    "initializer_range": 0.2,
    "num_hidden_layers": 2,
}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 28, "patch_size": 14}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_SECTIONS = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "mrope_section": [2, 1, 1],
    "partial_rotary_factor": 1.0,
}
MULTIMODAL = {
    "qwen3_5": (
        tiny.HYBRID["qwen3_5_text"] | {"layer_types": ["linear_attention", "full_attention"]},
        {"rope_parameters": _SECTIONS},
        _QWEN_VISION,
    ),
    "qwen2_5_vl": ({}, {"rope_parameters": _SECTIONS}, _QWEN_VISION),
    "mistral3": ({}, {"model_type": "mistral"}, _VISION | {"model_type": "pixtral"}),
    "llama4": (
        {},
        {"num_local_experts": 2, "intermediate_size_mlp": 48},
        _VISION | {"vision_output_dim": 16},
    ),
    "gemma3": ({}, {}, _VISION),
}


def multimodal(family):
    base, own, vision = MULTIMODAL[family]
    config = transformers.AutoConfig.for_model(
        family, text_config=base | _TEXT | own, vision_config=dict(vision)
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval(), tiny.tokenizer()


def with_lora(folder, pair, task="CAUSAL_LM", **options):
    peft = pytest.importorskip("peft")
    options = {"target_modules": "all-linear", "r": 2, "init_lora_weights": False} | options
    adapted = peft.get_peft_model(pair[0], peft.LoraConfig(task_type=task, **options)).eval()
    adapted.peft_config["default"].base_model_name_or_path = str(folder / "base")
    adapted.save_pretrained(folder / "adapter")
    return adapted, str(folder / "adapter")


def llama_with_lora(folder, **options):
    pair = tiny.model("llama", head="CausalLM")
    tiny.saved(pair, folder / "base")
    return with_lora(folder, pair, **options)


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_states(model, network):
    with torch.inference_mode():
        expected = network(input_ids=IDS, output_hidden_states=True).hidden_states[-1]
        torch.testing.assert_close(
            model.trunk(input_ids=IDS).last_hidden_state, expected, atol=1e-4, rtol=1e-4
        )


def sweep_erase_and_steer(model, **options):
    """The sweep is streamed, so the others show that it knew the model as loading knows it."""
    quick = {"label": "upos", "controls": 1, "l2": 1.0, "layers": 1, "twins": 1, "stream": True}
    run = lp.sweep(model, "sample:", limit=24, folds=1, **quick | options)
    run = lp.erase(run, draws=2, measure_tokens=20, fit_words=50)
    run = lp.steer(
        run, source="NOUN", target="VERB", doses=2, draws=2, generations=1, new_tokens=2, fit_words=50
    )
    assert run.result.erasure[0].swap_increase.value != 0 and run.result.steering


@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_text_side_of_a_multimodal_checkpoint(family, tmp_path):
    pair = multimodal(family)
    folder = tiny.saved(pair, tmp_path)
    assert_same_states(network_of(folder, on_demand=True), pair[0])
    sweep_erase_and_steer(folder)


def test_a_text_only_load_of_a_multimodal_checkpoint_is_told_the_remedy(tmp_path, few_sentences):
    folder = tiny.saved(multimodal("qwen3_5"), tmp_path)
    run = lp.sweep(folder, few_sentences, label="upos", controls=1, l2=1.0, layers=0, folds=1)
    text_only = transformers.AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()
    with pytest.raises(lp.LayerprobeError, match="AutoModelForImageTextToText"):
        lp.erase(run, model=text_only)


def test_a_lora_adapter_is_run_on_its_base(tmp_path):
    adapted, folder = llama_with_lora(tmp_path)
    whole, lazy = (network_of(folder, on_demand=way) for way in (False, True))
    given = network_of((adapted, tiny.tokenizer()))
    for model in (whole, lazy, given):
        assert_same_states(model, adapted)
        assert model.fingerprint == whole.fingerprint
    base_weights = [weight for name, weight in lazy.trunk.named_parameters() if "base_layer" in name]
    assert all(isinstance(weight, DeferredWeight) and not weight._changes for weight in base_weights)
    sweep_erase_and_steer(folder, site="mlp")


def test_an_adapter_at_another_scale_shares_no_stored_states(tmp_path):
    _, folder = llama_with_lora(tmp_path)
    before = network_of(folder).computation
    rewrite(Path(folder) / "adapter_config.json", lora_alpha=64)
    assert network_of(folder).computation != before


@pytest.mark.parametrize("on_demand", [False, True])
def test_an_adapter_brings_its_own_classifier(on_demand, tmp_path):
    tiny.saved(tiny.model("bert"), tmp_path / "base")
    network = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    adapted, folder = with_lora(tmp_path, (network,), "SEQ_CLS", target_modules=["query"])
    model = network_of(folder, with_head=True, on_demand=on_demand)
    with torch.inference_mode():
        torch.testing.assert_close(model.module(input_ids=IDS).logits, adapted(input_ids=IDS).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task_type": "FEATURE_EXTRACTION"}, "does not fit its base.*merge_and_unload"),
        ({"r": 3}, "does not fit its base.*merge_and_unload"),
        ({"base_model_name_or_path": "./gone"}, "no such folder"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}, "learnt prompt"),
        ({}, r"install layerprobe\[lora\]"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused(changes, message, tmp_path, monkeypatch):
    _, folder = llama_with_lora(tmp_path)
    rewrite(Path(folder) / "adapter_config.json", **changes)
    if not changes:
        monkeypatch.setattr("layerprobe.network.loading.adapters.find_spec", lambda _: None)
    with pytest.raises(lp.LayerprobeError, match=message):
        network_of(folder)


def in_float8(folder):
    """A checkpoint as DeepSeek and Qwen publish them, and the network that its rounded weights describe."""
    network, _ = pair = tiny.model("llama", head="CausalLM")
    tiny.saved(pair, folder)
    saved = dict(network.state_dict())
    for name, weight in network.state_dict().items():
        if name.endswith("_proj.weight"):
            saved[name] = (weight * 4).to(torch.float8_e4m3fn)
            saved[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], 0.25)
            weight.copy_(saved[name].float() / 4)
    safetensors.torch.save_file(saved, folder / "model.safetensors", {"format": "pt"})
    rewrite(
        folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]}
    )
    return network


def test_quantised_weights_are_planned_at_the_size_that_loading_gives_them(tmp_path, monkeypatch):
    in_float8(tmp_path)
    on_cpu = LoadSettings(device="cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loaded = sum(weight.nbytes for weight in load_model(tmp_path, on_cpu).trunk.parameters())
    assert measure_model(tmp_path, on_cpu).bytes == loaded
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    assert measure_model(tmp_path, on_cpu).bytes == loaded
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))  # which has float8 arithmetic
    embeddings = 4 * tiny.VOCABULARY * tiny.WIDTH
    assert measure_model(tmp_path, on_cpu).bytes == embeddings + (loaded - embeddings) // 4
    rewrite(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 0))
    assert measure_model(tmp_path, on_cpu).bytes == loaded


def test_a_quantised_checkpoint_is_loaded_whole_or_refused_with_the_remedy(tmp_path, monkeypatch):
    network = in_float8(tmp_path)
    model = network_of(tmp_path, on_demand=True, device="cpu")
    assert not any(isinstance(weight, DeferredWeight) for weight in model.trunk.parameters())
    assert_same_states(model, network)
    sweep_erase_and_steer(tmp_path, device="cpu")
    monkeypatch.setattr(sizing, "free_memory", lambda _: 1)
    with pytest.raises(lp.LayerprobeError, match=r"because it is quantised.*made from"):
        lp.sweep(tmp_path, "sample:", label="upos", limit=24, folds=1)


@pytest.mark.parametrize(
    ("quantisation", "message"),
    [
        ({"quant_method": "exl9"}, r"cannot read \(exl9\)"),
        ({"group_size": 64, "bits": 4}, r"cannot read \(unnamed\)"),
        ({"quant_method": "aqlm"}, r"quantised \(aqlm\).*install.*made from"),
    ],
)
def test_quantised_weights_that_cannot_be_read_are_refused(quantisation, message, tmp_path):
    tiny.saved(tiny.model("llama"), tmp_path)
    rewrite(tmp_path / "config.json", quantization_config=quantisation)
    with pytest.raises(lp.LayerprobeError, match=message):
        network_of(tmp_path)


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    plain = tiny.saved(
        tiny.model("llama", head="CausalLM", hidden_size=64, intermediate_size=64), tmp_path / "a"
    )
    options = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    network = transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=options)
    folder = tiny.saved((network, tiny.tokenizer()), tmp_path / "b")
    assert_same_states(network_of((network, tiny.tokenizer())), network)  # which has not run yet
    sweep_erase_and_steer(folder)


def test_a_hub_kernel_is_not_a_users_patch():
    class Kernel(torch.nn.Module):
        def forward(self, states):
            return torch.nn.functional.rms_norm(states, self.weight.shape, self.weight, self.variance_epsilon)

    def reuses_states():
        return len({network_of(pair).computation for _ in range(2)}) == 1

    pair = tiny.model("llama")
    norm = pair[0].norm
    norm.forward = MethodType(Kernel.forward, norm)
    assert not reuses_states()
    norm._kernel_repo = "kernels-community/layer-norm"
    assert reuses_states()
    norm.forward = lambda states: 2 * states
    assert not reuses_states()


TEXTS = ["The dog is here, and it was not there.", "It is"]
_SMALL = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
_SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 1,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
}
_SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.2}
_SPARSE = {"block_size": 2, "num_random_blocks": 1}
PADDING_INSIDE = {
    "longformer": tiny.BIDIRECTIONAL["bert"] | {"attention_window": 8, "initializer_range": 0.2},
    "led": _SEQ2SEQ | {"attention_window": 8},
    "big_bird": tiny.BIDIRECTIONAL["bert"] | _SPARSE | {"initializer_range": 0.2},
    "bigbird_pegasus": _SEQ2SEQ | _SPARSE,
    "reformer": {"hidden_size": 32, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 8}
    | {"axial_pos_embds": False, "initializer_range": 0.2},
}


def built(family, loader=transformers.AutoModel, **sizes):
    torch.manual_seed(0)
    return loader.from_config(transformers.AutoConfig.for_model(family, **_SMALL | sizes)).eval()


def assert_states_of(encoder, source, texts=TEXTS):
    """Each text's last word piece, against a pass of that text alone through a fresh copy."""
    found = lp.extract(source, texts, pool="last")
    for row, text in enumerate(texts):
        ids = tiny.tokenizer("wordpiece")(text, return_tensors="pt").input_ids
        with torch.no_grad():
            output = copy.deepcopy(encoder)(input_ids=ids, output_hidden_states=True)
        for layer, states in enumerate([*output.hidden_states[:-1], output.last_hidden_state]):
            expected = states[0, ids.shape[1] - 2]
            torch.testing.assert_close(torch.from_numpy(found[layer][row]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", PADDING_INSIDE)
def test_padding_that_a_model_adds_inside_is_left_out(family):
    network = built(family, **PADDING_INSIDE[family])
    texts = [*TEXTS, *(" ".join([word] * count) for count in (17, 18, 19) for word in ("the", "of"))]
    encoder = network.get_encoder() if network.config.is_encoder_decoder else network
    assert_states_of(encoder, (network, tiny.tokenizer("wordpiece")), texts)


def test_longformer_is_streamed_and_erased(tmp_path):
    network = built("longformer", transformers.AutoModelForMaskedLM, **PADDING_INSIDE["longformer"])
    folder = tiny.saved((network, tiny.tokenizer("wordpiece")), tmp_path)
    quick = {"label": "upos", "limit": 24, "controls": 1, "l2": 1.0, "layers": 2, "twins": 1}
    stored, streamed = (lp.sweep(folder, "sample:", stream=way, folds=1, **quick) for way in (False, True))
    assert streamed.result.at(2).score.value == pytest.approx(stored.result.at(2).score.value)
    erased = lp.erase(streamed, draws=2, measure_tokens=20, fit_words=50)
    assert erased.result.erasure[0].swap_increase.value != 0


def test_funnels_decoder_is_not_taken_for_the_model():
    network = built(
        "funnel", block_sizes=[1, 1], d_model=32, n_head=2, d_head=16, architectures=["FunnelModel"]
    )
    with pytest.raises(lp.LayerprobeError, match=r"other blocks before.*capture"):
        lp.extract((network, tiny.tokenizer("wordpiece")), TEXTS)


@pytest.mark.parametrize("kind", ["T5EncoderModel", "UMT5EncoderModel", "T5ForTokenClassification"])
def test_an_encoder_that_was_saved_without_its_decoder(kind, tmp_path):
    kind = getattr(transformers, kind)
    network = kind(kind.config_class(**_SMALL | tiny.BIDIRECTIONAL["t5"])).eval()
    folder = tiny.saved((network, tiny.tokenizer("wordpiece")), tmp_path)
    assert_states_of(network.base_model, folder)
    assert_same_states(network_of(folder, on_demand=True), network.base_model)


@pytest.mark.parametrize("on_demand", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama", "roberta", "bart"])
def test_tied_embeddings_that_were_saved_under_the_heads_name(family, on_demand, tmp_path):
    if family == "bart":
        network = built(family, transformers.AutoModelForSeq2SeqLM, **_SEQ2SEQ)
    else:
        head = "MaskedLM" if family == "roberta" else "CausalLM"
        network = tiny.model(family, head=head, tie_word_embeddings=True)[0]
    tiny.saved((network.config, tiny.tokenizer()), tmp_path)
    safetensors.torch.save_model(network, tmp_path / "model.safetensors")
    model = network_of(tmp_path, on_demand=on_demand)
    assert_same_states(model, network.get_encoder() if family == "bart" else network)


@pytest.mark.parametrize("with_weights", [False, True])
def test_an_adapter_beside_a_config(with_weights, tmp_path):
    adapted, folder = llama_with_lora(tmp_path)
    shutil.copytree(
        tmp_path / "base",
        folder,
        dirs_exist_ok=True,
        ignore=lambda *_: [] if with_weights else ["model.safetensors"],
    )
    for on_demand in (False, True):
        assert_same_states(network_of(folder, on_demand=on_demand), adapted)


def test_an_activated_lora_is_not_probed_as_its_base(tmp_path):
    adapted, folder = llama_with_lora(tmp_path, alora_invocation_tokens=[81, 82])
    for source in (folder, (adapted, tiny.tokenizer()), (adapted.get_base_model(), tiny.tokenizer())):
        with pytest.raises(lp.LayerprobeError, match=r"activated LoRA.*capture"):
            lp.extract(source, TEXTS)
    name = "base_model.model.model.norm"
    with torch.no_grad():
        expected = adapted(input_ids=IDS, output_hidden_states=True).hidden_states[-1].mean(1)
    torch.testing.assert_close(
        torch.from_numpy(lp.capture(adapted, [{"input_ids": IDS}], name)[name]), expected
    )


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [80]},
    ],
)
def test_an_adapter_on_gemmas_embeddings_leaves_the_twin_as_it_was(options, tmp_path):
    pair = tiny.model("gemma", head="CausalLM")
    base = tiny.saved(pair, tmp_path / "base")
    adapted, folder = with_lora(tmp_path, pair, **options)
    plain = untrained_twin(network_of(base), 0)
    for source, on_demand in [(folder, False), (folder, True), ((adapted, pair[1]), False)]:
        model = network_of(source, on_demand=on_demand)
        assert_same_states(model, adapted)
        assert_same_states(untrained_twin(model, 0, on_demand=on_demand), plain.module)
