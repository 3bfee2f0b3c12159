"""Linear layers whose weights are laid out for the processor once, and not again for every product.

They use private torch operators. MKL's is the faster on Intel processors, and oneDNN's on AMD's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from timeit import timeit
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from layerprobe.devices import free_memory
from layerprobe.models.clone import share_weights
from layerprobe.models.model import Model
from layerprobe.models.on_demand.weights import put_tensor
from layerprobe.progress import log

_LAPS = 3
_RACE_BYTES = 100e6
_MOST_ROWS = 512  # laid out for more, MKL loses a quarter of its speed on smaller batches

Product = Callable[[Tensor], Tensor]


class PackedLinear(nn.Module):
    """Stands in for an `nn.Linear` or a `Conv1D`, for inference on the CPU. Fastest on about `rows` rows."""

    most_time = 1.0  # it must take less than this share of the time of the best before it

    def __init__(self, plain: Any, rows: int) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias  # some models read a layer's weight for its dtype
        matrix = (plain.weight if type(plain) is nn.Linear else plain.weight.T).detach()
        self.in_features = matrix.shape[1]
        # In a closure, since a packed tensor cannot be copied.
        self.product = self.pack(matrix, plain.bias, rows)

    def pack(self, matrix: Tensor, bias: Tensor | None, rows: int) -> Product:
        """`matrix` is [out, in]."""
        raise NotImplementedError

    def forward(self, states: Tensor) -> Tensor:
        return self.product(states)


class MklLinear(PackedLinear):
    def pack(self, matrix: Tensor, bias: Tensor | None, rows: int) -> Product:
        packed = torch.ops.mkl._mkl_reorder_linear_weight(matrix.contiguous(), rows)
        # The layout is right for any number of rows, but torch uses it only if told to expect just these.
        return lambda x: torch.ops.mkl._mkl_linear(x, packed, matrix, bias, x.numel() // x.shape[-1])


class OneDnnLinear(PackedLinear):
    most_time = 0.9  # it rounds differently, so a close race must not go its way on some runs only

    def pack(self, matrix: Tensor, bias: Tensor | None, rows: int) -> Product:
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), rows)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


Packing = Callable[[nn.Module], PackedLinear]


def with_packed_weights(network: Any, packing: Packing) -> Any:
    clone = share_weights(network)
    for name, module in linear_layers(clone).items():
        clone.set_submodule(name, packing(module))
    return clone


def fastest_packing(model: Model, rows: int) -> Packing | None:
    """For the whole network. None if the plain layers are as fast, or a copy of the weights would not fit."""
    weights = list(model.network.parameters())
    if 4 * sum(weight.nbytes for weight in weights) > free_memory(torch.device("cpu")):
        return None
    return block_packing(model, rows)


@torch.inference_mode()
def block_packing(model: Model, rows: int) -> Packing | None:
    """The winner of a race on one block's products. None if the plain layers win."""
    if any(weight.device.type != "cpu" for weight in model.network.parameters()):
        return None
    plain = _entrants(model.trunk.get_submodule(model.sites.blocks[0]))
    leaders: Sequence[nn.Module] = plain
    winner, rows = None, min(rows, _MOST_ROWS)
    for kind in (MklLinear, OneDnnLinear):
        try:
            rivals = [kind(layer, rows) for layer in plain]
            if rivals and _share_of_time(rivals, leaders, rows) < kind.most_time:
                winner, leaders = partial(kind, rows=rows), rivals
        except (RuntimeError, AttributeError) as error:  # not in this build of torch, or not for this dtype
            log.debug("%s is unavailable: %s", kind.__name__, error)
    return winner


def _entrants(block: nn.Module) -> list[nn.Module]:
    """Its linear layers with their weights in memory: the first few, where three copies of all would be dear."""
    layers: list[Any] = []
    for layer in linear_layers(block).values():
        if sum(entered.weight.nbytes for entered in layers) < _RACE_BYTES:
            layers.append(share_weights(layer))
            for name, weight in layer.named_parameters():
                put_tensor(layers[-1], name, nn.Parameter(weight.detach(), requires_grad=False))
    return layers


def _share_of_time(rivals: Sequence[PackedLinear], leaders: Sequence[Any], rows: int) -> float:
    """Many short heats, side by side, so that a busy moment on the machine seldom decides the race."""
    inputs = [rival.weight.new_ones(rows, rival.in_features) for rival in rivals]
    return median(
        timeit(partial(rival, states), number=1) / timeit(partial(leader, states), number=1)
        for _ in range(_LAPS)
        for rival, leader, states in zip(rivals, leaders, inputs, strict=True)
    )


def linear_layers(network: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in network.named_modules() if type(module) in (nn.Linear, Conv1D)}
