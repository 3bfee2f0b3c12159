"""Texts share a row, or are padded, only where that changes no state, whatever the texts and precision."""

import numpy as np
import pytest
import torch

import layerprobe as lp
from tests import oracles, tiny
from tests.internals import PACKED_ROW, Prompt, generations, network_of
from tests.internals import runner as runners

PRECISIONS = ["float32", "bfloat16", "float16"]


def packs(pair, dtype):
    return runners.tuned_runner(network_of(pair, dtype=dtype)).packs


@pytest.mark.parametrize("architecture", ["lfm2", "qwen3_5_text", "granitemoehybrid", "rwkv", "mpt"])
def test_short_texts_among_long_ones_are_not_mixed(architecture, monkeypatch):
    """A sample of these texts holds only long ones, which never share a row."""
    monkeypatch.setattr(runners, "_WORTH_TUNING", 0)
    network, tokenizer = pair = tiny.model(architecture)
    short = ["The dog barks.", "The dog sleeps.", "The cat", "Why not?"]
    texts = [word + " the" * 110 for word in ("A", "I", "It", "We")] + short
    found = lp.extract(pair, texts, pool="last")[tiny.DEPTH][-len(short) :]
    with torch.no_grad():
        alone = [network(torch.tensor([[2, *tokenizer(text).input_ids]]), use_cache=False) for text in short]
    expected = np.stack([output.last_hidden_state[0, -1] for output in alone])
    assert oracles.relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize(
    "architecture, config",
    [
        ("lfm2", {}),
        ("mpt", {}),
        ("mistral", {"sliding_window": PACKED_ROW - 1}),
        ("gpt_neo", {"window_size": PACKED_ROW - 1}),
    ],
)
def test_a_fault_smaller_than_half_precisions_rounding_is_found(architecture, config, dtype):
    assert not packs(tiny.model(architecture, initializer_range=0.02, **config), dtype)


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize(
    "architecture, config", [("gpt2", {}), ("mistral", {"sliding_window": PACKED_ROW}), ("mixtral", {})]
)
def test_plain_attention_is_packed_at_every_precision(architecture, config, dtype):
    assert packs(tiny.model(architecture, **config), dtype)


def test_a_model_shorter_than_a_row_is_not_packed():
    assert not packs(tiny.model(n_positions=PACKED_ROW - 1), "float32")


@pytest.mark.parametrize("architecture", tiny.SEES_PADDING)
def test_a_model_that_sees_padding_gets_none(architecture):
    network, tokenizer = pair = tiny.model(architecture)
    texts = ["The dog barks at the cat.", "The dog", "Why not?", "The cat"]
    with torch.no_grad():
        alone = [
            network(torch.tensor([tokenizer(text).input_ids])).last_hidden_state[0, -2] for text in texts
        ]
    assert oracles.relative_error(lp.extract(pair, texts, pool="last")[tiny.DEPTH], np.stack(alone)) < 1e-4


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("architecture", ["gpt2", "bert", "t5"])
def test_other_models_are_padded(architecture, dtype):
    model = network_of(tiny.model(architecture), dtype=dtype)
    (batch,) = model.batches([[5, 6, 7], [5]], [0, 1], 100, packs=False)
    assert batch.ids.shape == (2, 3)


def scaled_rope(kind, switch, head=None):
    factors = {
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
        "original_max_position_embeddings": switch,
    }
    rope = {"rope_type": kind, "rope_theta": 10_000.0, "factor": 2.0} | (
        factors if kind == "longrope" else {}
    )
    return tiny.model("llama", head=head, max_position_embeddings=400, rope_parameters=rope)


@pytest.mark.parametrize("kind, switch", [("longrope", 20), ("longrope", 150), ("dynamic", 150)])
@pytest.mark.parametrize("worth_tuning", [0, np.inf])
def test_a_longer_neighbour_does_not_change_a_texts_rotary_frequencies(
    kind, switch, worth_tuning, monkeypatch
):
    monkeypatch.setattr(runners, "_WORTH_TUNING", worth_tuning)
    network, tokenizer = pair = scaled_rope(kind, switch)
    texts = ["A" + " the" * (length - 2) for length in (5, switch - 1, switch, switch + 1, 400)]
    ids = [[2, *tokenizer(text).input_ids] for text in texts]
    assert len(ids[2]) == switch
    with torch.no_grad():
        alone = np.stack([network(torch.tensor([own])).last_hidden_state[0, -1] for own in ids])
    found = lp.extract(pair, texts, pool="last", batch_tokens=8192)[tiny.DEPTH]
    assert oracles.relative_error(found, alone) < 1e-4


def test_a_longer_prompt_does_not_change_what_a_short_one_generates():
    network, tokenizer = pair = scaled_rope("longrope", 20, head="CausalLM")
    ids = [list(range(start, start + length)) for start, length in ((10, 8), (30, 8), (50, 40))]
    alone = [network.generate(torch.tensor([own]), max_new_tokens=6)[0, len(own) :] for own in ids]
    model = network_of(pair, with_head=True)
    found = generations(model, [Prompt("", own, []) for own in ids], "all", {"unedited": []}, 6)["unedited"]
    assert found == [tokenizer.decode(own, skip_special_tokens=True) for own in alone]


def test_pairs_on_both_sides_of_a_switch_of_frequencies_are_not_patched():
    pairs = [
        {"base": f"{start}dog", "source": f"{start}cat", "base_next": " is", "source_next": " are"}
        for start in ("A ", "the " * 30)
    ]
    with pytest.raises(lp.LayerprobeError, match="over 20 tokens"):
        lp.patch(scaled_rope("longrope", 20, head="CausalLM"), pairs)
