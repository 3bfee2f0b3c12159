from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import layerprobe as lp
from tests import tiny


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.ReLU(inplace=True), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2)
    )


def test_layers_are_recorded_before_anything_changes_them_in_place(network):
    images = torch.randn(10, 1, 4, 4)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(images, torch.zeros(10)), batch_size=4
    )
    states, flat = lp.capture(network, loader, ["0", "4"]), lp.capture(network, loader, ["0"], pool="flatten")
    assert network.training and network[2].training and tiny.hooks_on(network) == 0
    with torch.no_grad():
        np.testing.assert_allclose(states["0"], network[0](images).mean((2, 3)), atol=1e-6)
        np.testing.assert_allclose(flat["0"], network[0](images).flatten(1), atol=1e-6)
        np.testing.assert_allclose(states["4"], network.eval()(images), atol=1e-6)


def test_padding_is_left_out_of_the_mean():
    network, tokenizer = tiny.model("bert")
    texts, layers = ["A dog.", "A much longer sentence than that one."], ["encoder.layer.1"]
    together = lp.capture(network, [tokenizer(texts, padding=True, return_tensors="pt")], layers)
    apart = lp.capture(network, [tokenizer(text, return_tensors="pt") for text in texts], layers)
    np.testing.assert_allclose(together[layers[0]], apart[layers[0]], atol=1e-5)


def test_named_layers_keep_their_names_and_order_in_a_sweep(network):
    images = torch.randn(400, 1, 4, 4)
    labels = network.eval()(images)[:, 0] > network(images)[:, 0].median()
    named = nn.Sequential(OrderedDict(stem=network[:2], head=network[2:]))
    result = lp.sweep_arrays(lp.capture(named, [images], ["stem", "head"]), labels, folds=1).result
    assert [layer.name for layer in result.layers] == ["stem", "head"] and result.at(1).score.value > 0.9


def test_unknown_and_reused_modules_are_refused(network):
    with pytest.raises(lp.LayerprobeError, match="No module is named 'nine'"):
        lp.capture(network, [torch.zeros(1, 1, 4, 4)], ["nine"])
    twice = nn.Sequential(*[nn.Linear(2, 2)] * 2)
    with pytest.raises(lp.LayerprobeError, match="ran 2 times"):
        lp.capture(twice, [torch.zeros(1, 2)], ["0"])
    assert tiny.hooks_on(twice) == 0


def test_batches_and_axes_that_would_be_misread_are_refused(network):
    images = torch.zeros(4, 1, 4, 4)
    with pytest.raises(lp.LayerprobeError, match="shuffled"):
        lp.capture(network, torch.utils.data.DataLoader(images, shuffle=True), ["0"])
    with pytest.raises(lp.LayerprobeError, match="must be a dict"):
        lp.capture(network, [(images, images, images)], ["0"])
    audio = nn.Sequential(nn.Conv1d(1, 3, 2))
    with pytest.raises(lp.LayerprobeError, match="either axis"):
        lp.capture(audio, [images[:, :, 0]], ["0"])
    assert lp.capture(audio, [images[:, :, 0]], ["0"], pool=lambda states: states.mean(2))["0"].shape == (
        4,
        3,
    )
