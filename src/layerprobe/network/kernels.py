"""Faster modules that compute the same thing. They are swapped into clones, never into a user's model.

First GELU is fused, and then the linear layers are laid out for whichever library wins a race. Those use private
torch operators. MKL's is the faster on Intel processors, and oneDNN's on AMD's.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from statistics import median
from timeit import timeit
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from layerprobe.devices import free_memory
from layerprobe.network.clone import has_patched_forward, has_user_hooks, share_weights
from layerprobe.network.discovery import trial_ids
from layerprobe.network.internals import activation_classes
from layerprobe.network.loading.deferred import put_tensor
from layerprobe.network.proof import ROUNDING, agree, agree_in_float32, proved, remembered
from layerprobe.network.text.model import TextModel
from layerprobe.progress import log

_SPELT_OUT_GELUS = activation_classes("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation")
_EXACT_GELUS = activation_classes("GELUActivation")
_TRIAL_TOKENS = 48
_INTERVENTION_ROWS = 200
_WORTH_SWAPPING = 10**7  # parameters
_GELU_SLOPE = 2 * (2 / torch.pi) ** 0.5
_CACHED_VALUES = 1 << 16  # for each thread

_LAPS = 3
_RACE_BYTES = 100e6
_MOST_ROWS = 512  # laid out for more, MKL loses a quarter of its speed on smaller batches

Product = Callable[[Tensor], Tensor]
Packing = Callable[[nn.Module], "PackedLinear"]


def with_fast_kernels(model: TextModel) -> TextModel:
    """The whole network, head included, for the many small passes of an intervention."""
    network = model.module
    if has_user_hooks(network) or has_patched_forward(network) or network.num_parameters() < _WORTH_SWAPPING:
        return model
    return replace(model, module=with_sound_kernels(model, network, _INTERVENTION_ROWS))


@torch.inference_mode()
def with_sound_kernels(model: TextModel, network: Any, rows: int) -> Any:
    """The model's trunk or whole network, with each swap that keeps its outputs. Fastest on `rows` tokens."""
    network = with_sound_gelu(model, network)
    if packing := fastest_packing(model, rows):
        # Laid out within the check, since that can fail too, and checked in the precision that it keeps.
        packed = cache(partial(with_packed_weights, network, packing))
        plain = partial(_trial_outputs, model, network)
        is_sound = partial(
            agree, plain, lambda: _trial_outputs(model, packed()), ROUNDING.get(model.dtype, 0)
        )
        if proved(model, f"{packing} in {type(network).__name__}", is_sound):
            with suppress(RuntimeError, MemoryError):  # there was room when it was proved
                network = packed()
    return network


def _trial_outputs(model: TextModel, network: Any) -> Tensor:
    ids = trial_ids(model.trunk, min(_TRIAL_TOKENS, model.max_tokens or _TRIAL_TOKENS))[:1]
    return network(input_ids=ids)[0]


@torch.inference_mode()
def with_sound_gelu(model: TextModel, network: Any) -> Any:
    """The network itself, unless it has a GELU that can be fused without changing its outputs."""
    if not any(type(module) in (*_SPELT_OUT_GELUS, *_EXACT_GELUS) for module in network.modules()):
        return network
    fused = with_fused_gelu(network)
    is_sound = partial(
        agree_in_float32, partial(_trial_outputs, model, network), partial(_trial_outputs, model, fused)
    )
    return fused if proved(model, f"GELU in {type(network).__name__}", is_sound) else network


def with_fused_gelu(network: Any) -> Any:
    """GPT-2 and its kin spell GELU out as eight passes over the widest tensor, each with a new copy.

    Other models make one copy, which is spared too.
    """
    clone = share_weights(network)
    for name, module in list(clone.named_modules(remove_duplicate=False)):
        if type(module) in _SPELT_OUT_GELUS:
            clone.set_submodule(name, _TanhGelu())
        elif type(module) in _EXACT_GELUS:
            clone.set_submodule(name, _InPlaceGelu())
    return clone


class _TanhGelu(nn.Module):
    """x/2 (1 + tanh u) is x sigmoid(2u), and torch's sigmoid is three times as fast as its tanh on a CPU.

    It overwrites its input, a few rows at a time, so that its four passes never leave the cache.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu" or x.dtype != torch.float32 or x.requires_grad or not x.is_contiguous():
            return nn.functional.gelu(x, approximate="tanh")
        slope = x.new_tensor(_GELU_SLOPE)
        parts = x.view(-1).split(_CACHED_VALUES * torch.get_num_threads())
        scratch = torch.empty_like(parts[0])
        for part in parts:
            twice_u = torch.addcmul(slope, part, part, value=_GELU_SLOPE * 0.044715, out=scratch[: len(part)])
            part.mul_(twice_u.mul_(part).sigmoid_())
        return x


class _InPlaceGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.gelu(x) if x.requires_grad else torch.ops.aten.gelu_(x)


def with_packed_weights(network: Any, packing: Packing) -> Any:
    clone = share_weights(network)
    for name, module in linear_layers(clone).items():
        clone.set_submodule(name, packing(module))
    return clone


def linear_layers(network: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in network.named_modules() if type(module) in (nn.Linear, Conv1D)}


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


_KINDS: dict[str, type[PackedLinear]] = {"MKL": MklLinear, "oneDNN": OneDnnLinear}


def fastest_packing(model: TextModel, rows: int) -> Packing | None:
    """For the whole network. None if the plain layers are as fast, or a copy of the weights would not fit."""
    weights = list(model.module.parameters())
    if 4 * sum(weight.nbytes for weight in weights) > free_memory(torch.device("cpu")):
        return None
    return block_packing(model, rows)


@torch.inference_mode()
def block_packing(model: TextModel, rows: int) -> Packing | None:
    """The winner of a race on one block's products. None if the plain layers win."""
    if any(weight.device.type != "cpu" for weight in model.module.parameters()):
        return None
    rows = min(rows, _MOST_ROWS)
    winner = remembered(model, f"race on {rows} rows", partial(_race, model, rows))
    return partial(_KINDS[winner], rows=rows) if winner in _KINDS else None


def _race(model: TextModel, rows: int) -> str:
    plain = _entrants(model.trunk.get_submodule(model.layout.blocks[0]))
    leaders: Sequence[nn.Module] = plain
    winner = "plain"
    for name, kind in _KINDS.items():
        try:
            rivals = [kind(layer, rows) for layer in plain]
            if rivals and _share_of_time(rivals, leaders, rows) < kind.most_time:
                winner, leaders = name, rivals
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
