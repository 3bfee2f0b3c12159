"""Loading leaves a user's model alone, and says what to do when it fails."""

import copy
import json
import re
from unittest.mock import Mock

import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError

import layerprobe as lp
from tests import tiny
from tests.internals import casting, network_of, untrained_twin
from tests.internals import runner as runners


def tensors(network):
    return dict(network.named_parameters()) | dict(network.named_buffers())


def refusal(source, **options):
    with pytest.raises(lp.LayerprobeError) as caught:
        network_of(source, **options)
    assert "your connection" not in str(caught.value)
    return str(caught.value)


def run_out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def test_a_dispatched_model_is_not_cast_in_place():
    accelerate = pytest.importorskip("accelerate")
    network, _ = pair = tiny.model("llama")
    expected = lp.extract(pair, ["A dog barks."], dtype="bfloat16")[2]
    before = {name: tensor.clone() for name, tensor in tensors(network).items()}
    accelerate.dispatch_model(network, {"": "cpu"}, force_hooks=True)
    assert network_of(pair, dtype="bfloat16").dtype == "bfloat16"
    assert (lp.extract(pair, ["A dog barks."], dtype="bfloat16")[2] == expected).all()
    torch.testing.assert_close(tensors(network), before, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["llama", "gemma", "t5", "granitemoehybrid"])
def test_a_loaded_model_is_cast_as_its_checkpoint_would_be(architecture, dtype, tmp_path):
    pair = tiny.model(architecture)
    by_name = network_of(tiny.saved(pair, tmp_path), dtype=dtype)
    torch.testing.assert_close(
        tensors(network_of(pair, dtype=dtype).module), tensors(by_name.module), atol=0, rtol=0
    )


@pytest.mark.parametrize("by_name", [False, True])
def test_a_model_that_rescales_its_own_weights_does_so_once(by_name, tmp_path):
    network, tokenizer = pair = tiny.model("rwkv", rescale_every=1)
    untouched = copy.deepcopy(network)
    found = lp.extract(tiny.saved(pair, tmp_path) if by_name else pair, ["A dog"], pool="last")[tiny.DEPTH]
    torch.testing.assert_close(tensors(network), tensors(untouched), atol=0, rtol=0)
    with torch.no_grad():
        expected = untouched(torch.tensor([[2, *tokenizer("A dog").input_ids]])).last_hidden_state[:, -1]
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=0)


def test_an_untrained_twin_keeps_its_rotary_frequencies_whole():
    model = network_of(tiny.model("llama"), dtype="bfloat16")
    twin = untrained_twin(model, 0)
    assert twin.dtype == "bfloat16" and twin.trunk.rotary_emb.inv_freq.dtype == torch.float32


def test_a_gated_model_asks_for_access(tiny_gpt2, monkeypatch):
    """The hub's own error, as transformers passes it on."""

    def refuse(*_, **__):
        raise GatedRepoError("401 Client Error", response=Mock())

    def read_config(*_, **__):
        return transformers.utils.cached_file("someone/gated", "config.json", local_files_only=True)

    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", refuse)
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", read_config)
    assert "hf auth login" in refusal(tiny_gpt2)


def test_a_model_that_does_not_fit_gets_the_remedies_not_yet_tried(tiny_gpt2, monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "to", run_out_of_memory)
    assert re.search("memory.*bfloat16.*device.map", refusal(tiny_gpt2))
    assert "bfloat16" not in refusal(tiny_gpt2, dtype="bfloat16")


def test_a_copy_that_does_not_fit_is_named(monkeypatch):
    pair = tiny.model()
    monkeypatch.setattr(casting, "converted", run_out_of_memory)
    assert "converted copy" in refusal(pair, dtype="bfloat16")
    monkeypatch.setattr("layerprobe.network.untrained._blank", run_out_of_memory)
    with pytest.raises(lp.LayerprobeError, match=r"untrained copy .* does not fit"):
        untrained_twin(network_of(pair), 0)


def test_an_adapter_folder_is_to_be_merged(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 8}))
    tiny.tokenizer().save_pretrained(tmp_path)
    assert "merge_and_unload" in refusal(tmp_path)


@pytest.mark.parametrize("architecture", ["vit", "dinov2"])
def test_an_image_model_asks_for_images(architecture, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(architecture, **sizes)
    ).save_pretrained(tmp_path)
    assert "reads images, not text. Give it a folder" in refusal(tmp_path)


def test_a_length_limit_under_another_name_is_kept():
    network, tokenizer = pair = tiny.model("mpt", max_seq_len=16)
    text = "The dog barks at the cat. " * 10
    with torch.no_grad():
        expected = network(torch.tensor([[2, *tokenizer(text).input_ids[:15]]])).last_hidden_state[0, -1]
    found = lp.extract(pair, [text], long="truncate", pool="last")[tiny.DEPTH][0]
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=0)
    with pytest.raises(lp.LayerprobeError, match="takes at most 16"):
        lp.extract(pair, [text])


@pytest.mark.parametrize("worth_tuning", [0, float("inf")], ids=["packed", "plain"])
def test_non_finite_states_name_their_text_and_not_its_neighbour(worth_tuning, monkeypatch):
    monkeypatch.setattr(runners, "_WORTH_TUNING", worth_tuning)
    network, tokenizer = pair = tiny.model()
    network.wte.weight.data[tokenizer("#").input_ids] = torch.nan
    with pytest.raises(lp.LayerprobeError, match="at layer 2, for the text 'The #1 cat'"):
        lp.extract(pair, ["A dog", "Another dog", "The #1 cat", "The end"], layers=2)
