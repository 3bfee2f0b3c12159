"""Faster modules that compute the same thing. They are swapped into clones, never into a user's model."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from layerprobe.models import internals
from layerprobe.models.clone import has_patched_forward, has_user_hooks, share_weights
from layerprobe.models.fast.packed_weights import fastest_packing, with_packed_weights
from layerprobe.models.fast.proof import ROUNDING, agree, agree_in_float32
from layerprobe.models.model import Model
from layerprobe.models.sites import trial_ids

_SPELT_OUT_GELUS = internals.activation_classes(
    "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"
)
_EXACT_GELUS = internals.activation_classes("GELUActivation")
_TRIAL_TOKENS = 48
_INTERVENTION_ROWS = 200
_WORTH_SWAPPING = 10**7  # parameters
_GELU_SLOPE = 2 * (2 / torch.pi) ** 0.5
_CACHED_VALUES = 1 << 16  # for each thread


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


@torch.inference_mode()
def with_sound_kernels(model: Model, network: Any, rows: int) -> Any:
    """The model's trunk or whole network, with each swap that keeps its outputs. Fastest on `rows` tokens."""
    network = with_sound_gelu(model, network)
    if packing := fastest_packing(model, rows):
        # Laid out within the check, since that can fail too, and checked in the precision that it keeps.
        packed = cache(partial(with_packed_weights, network, packing))
        plain = partial(_trial_outputs, model, network)
        if agree(plain, lambda: _trial_outputs(model, packed()), ROUNDING.get(model.dtype, 0)):
            network = packed()
    return network


@torch.inference_mode()
def with_sound_gelu(model: Model, network: Any) -> Any:
    """The network itself, unless it has a GELU that can be fused without changing its outputs."""
    if not any(type(module) in (*_SPELT_OUT_GELUS, *_EXACT_GELUS) for module in network.modules()):
        return network
    fused = with_fused_gelu(network)
    is_sound = agree_in_float32(
        partial(_trial_outputs, model, network), partial(_trial_outputs, model, fused)
    )
    return fused if is_sound else network


def _trial_outputs(model: Model, network: Any) -> Tensor:
    ids = trial_ids(model.trunk, min(_TRIAL_TOKENS, model.max_tokens or _TRIAL_TOKENS))[:1]
    return network(input_ids=ids)[0]


def with_fast_kernels(model: Model) -> Model:
    """The whole network, head included, for the many small passes of an intervention."""
    network = model.network
    if has_user_hooks(network) or has_patched_forward(network) or network.num_parameters() < _WORTH_SWAPPING:
        return model
    return replace(model, network=with_sound_kernels(model, network, _INTERVENTION_ROWS))
