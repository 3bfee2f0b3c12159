"""Texts share a row, or are padded, only where that changes no state, whatever the texts and precision."""

import numpy as np
import pytest
import torch

import layerprobe as lp
from layerprobe.models import runner as runners
from layerprobe.models.batches import PACKED_ROW
from layerprobe.models.loading import load_model
from layerprobe.settings.model import LoadSettings
from tests import oracles, tiny

PRECISIONS = ["float32", "bfloat16", "float16"]


def packs(pair, dtype):
    return runners.tuned_runner(load_model(pair, LoadSettings(dtype=dtype))).packs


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
    model = load_model(tiny.model(architecture), LoadSettings(dtype=dtype))
    (batch,) = model.batches([[5, 6, 7], [5]], [0, 1], 100, packs=False)
    assert batch.ids.shape == (2, 3)
