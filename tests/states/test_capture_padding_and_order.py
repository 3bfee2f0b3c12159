"""`capture` never averages padding or reorders rows without saying so."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils import data

import layerprobe as lp

MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
STATES = torch.arange(24.0).reshape(2, 4, 3)
MEANS = np.stack([STATES[0].mean(0), STATES[1, :2].mean(0)])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole, self.halved = nn.Identity(), nn.Identity()

    def forward(self, states, **masks):
        states = states[0] if isinstance(states, tuple) else states
        return self.halved(self.whole(states)[:, ::2])


@pytest.mark.parametrize(
    "batch",
    [
        {"states": STATES, "mask": MASK},
        {"states": STATES, "src_key_padding_mask": MASK == 0},
        ((STATES, MASK), torch.zeros(2)),
    ],
)
def test_padding_is_left_out_however_the_mask_is_named_or_wrapped(batch):
    np.testing.assert_allclose(lp.capture(Network(), [batch], "whole")["whole"], MEANS)


def test_a_mask_that_cannot_be_used_is_refused():
    with pytest.raises(lp.LayerprobeError, match="which positions are padding"):
        lp.capture(Network(), [{"states": STATES, "attention_mask": MASK}], "halved")
    with pytest.raises(lp.LayerprobeError, match="taken for labels"):
        lp.capture(Network(), [(STATES, MASK)], "whole")
    unpadded = {"states": STATES, "attention_mask": torch.ones(2, 4)}
    assert lp.capture(Network(), [unpadded], "halved")["halved"].shape == (2, 3)


def test_a_pool_gets_the_mask_only_if_it_asks():
    def last_real(states, mask):
        return states[torch.arange(2), mask[:, ::2].sum(1) - 1]

    def pooled(pool):
        return lp.capture(Network(), [{"states": STATES, "attention_mask": MASK}], "halved", pool=pool)[
            "halved"
        ]

    np.testing.assert_array_equal(pooled(last_real), STATES[[0, 1], [2, 0]])
    np.testing.assert_array_equal(
        pooled(lambda states, mask=None: last_real(states, mask)), pooled(last_real)
    )
    np.testing.assert_array_equal(pooled(lambda states, axis=1: states.amax(axis)), STATES[:, 2])
    assert pooled(nn.Flatten()).shape == (2, 6)


class OwnShuffle(data.Sampler):
    def __iter__(self):
        return iter([2, 0, 5, 1, 3, 4])


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.SubsetRandomSampler(range(6))},
        {"sampler": data.WeightedRandomSampler([1.0] * 6, 6)},
        {"sampler": data.DistributedSampler(range(6), num_replicas=1, rank=0)},
        {"sampler": OwnShuffle()},
        {"batch_sampler": data.BatchSampler(data.RandomSampler(range(6)), 2, False)},
        {"batch_sampler": [[4, 5], [0, 1]]},
    ],
)
def test_every_sampler_that_reorders_is_refused(options):
    with pytest.raises(lp.LayerprobeError, match="shuffled"):
        lp.capture(Network(), data.DataLoader(torch.zeros(6, 4, 3), **options), "whole")


def test_a_sampler_that_keeps_the_order_is_accepted():
    rows = torch.randn(6, 4, 3)
    states = lp.capture(Network(), data.DataLoader(rows, sampler=[1, 2, 5], batch_size=2), "whole")
    np.testing.assert_allclose(states["whole"], rows[[1, 2, 5]].mean(1))


@pytest.mark.parametrize(("layer", "time_axis"), [("layers.0", 1), ("conv1", 2)])
def test_the_advice_for_whisper_averages_time(layer, time_axis):
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 10}
    config = transformers.WhisperConfig(**sizes, encoder_ffn_dim=16, decoder_ffn_dim=16, num_mel_bins=4)
    with pytest.raises(lp.LayerprobeError, match=rf"suggests pool=lambda states: states.mean\({time_axis}\)"):
        lp.capture(transformers.WhisperModel(config).encoder, [torch.zeros(2, 4, 20)], layer)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.block = nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 16, dropout=0)

    def forward(self, steps, mask=None, src_key_padding_mask=None):
        return self.block(self.before(steps).transpose(0, 1), mask, src_key_padding_mask)


@pytest.mark.parametrize("size", [1, 3, 4, 6])
def test_a_time_first_layer_gives_a_row_for_each_example(size):
    network, steps = TimeFirst().eval(), torch.randn(6, 6, 8)
    with torch.no_grad():
        expected = network(steps).mean(0), network.before(steps).mean(1)
    found = lp.capture(network, steps.split(size), ["block", "before"])
    np.testing.assert_allclose(list(found.values()), np.stack(expected), atol=1e-5)
    own = lp.capture(network, steps.split(size), "block", pool=lambda states: states.mean(0))
    np.testing.assert_allclose(own["block"], expected[0], atol=1e-5)
    with pytest.raises(lp.LayerprobeError, match="row for each time step"):
        lp.capture(network, steps.split(size), "block", pool=lambda states: states.mean(1))


def test_padding_is_left_out_of_a_time_first_layer():
    network, steps = TimeFirst().eval(), torch.randn(4, 4, 8)
    padding = torch.arange(4) >= torch.tensor([4, 2, 3, 4])[:, None]
    found = lp.capture(network, [{"steps": steps, "src_key_padding_mask": padding}], "block")["block"]
    np.testing.assert_allclose(found[1], network(steps[1:2, :2]).mean(0)[0].detach(), atol=1e-5)


@pytest.mark.parametrize("examples", [3, 5])
def test_time_first_batches_need_a_function(examples):
    network, steps = nn.Sequential(nn.Linear(2, 2), nn.LSTM(2, 4)), torch.randn(5, examples, 2)
    for layer in ("0", "1"):
        with pytest.raises(lp.LayerprobeError, match=r"takes time first.*mean\(0\)"):
            lp.capture(network, [steps], layer)
    found = lp.capture(network, [steps], "1", pool=lambda states: states.mean(0))["1"]
    np.testing.assert_allclose(found, network(steps)[0].mean(0).detach(), atol=1e-6)


def test_a_map_with_its_channels_last_is_not_averaged_over_them():
    with pytest.raises(lp.LayerprobeError, match="channels last"):
        lp.capture(nn.Sequential(nn.Linear(3, 5)), [torch.zeros(2, 4, 4, 3)], "0")


def test_an_additive_mask_marks_padding():
    batch = {"states": STATES, "attention_mask": (1 - MASK) * -1e4}
    np.testing.assert_allclose(lp.capture(Network(), [batch], "whole")["whole"], MEANS)
