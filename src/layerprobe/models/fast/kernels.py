"""Faster modules that compute the same thing. They are swapped into clones, never into a user's model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.activations import (
    AccurateGELUActivation,
    FastGELUActivation,
    GELUActivation,
    NewGELUActivation,
)

from layerprobe.models.clone import has_patched_forward, has_user_hooks, share_weights
from layerprobe.models.fast.packed_weights import fastest_packing, with_packed_weights
from layerprobe.models.model import Model
from layerprobe.models.sites import trial_ids
from layerprobe.progress import log

_SPELT_OUT_GELUS = (NewGELUActivation, FastGELUActivation, AccurateGELUActivation)
_TOLERANCE = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 3e-2}
_WORTH_SWAPPING = 10**7  # parameters
_GELU_SLOPE = 2 * (2 / torch.pi) ** 0.5
_CACHED_VALUES = 1 << 16  # for each thread

Route = TypeVar("Route")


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
        elif type(module) is GELUActivation:
            clone.set_submodule(name, _InPlaceGelu())
    return clone


def with_sound_changes(
    plain: Route,
    changes: Sequence[Callable[[Route], Route]],
    outputs: Callable[[Route], Tensor],
    dtype: str,
) -> Route:
    """`plain` with each change under which its output rows stay the same. Usually all are, in one check."""
    expected = outputs(plain).float()

    def checked(start: Route, chosen: Sequence[Callable[[Route], Route]]) -> Route | None:
        try:
            changed = reduce(lambda path, change: change(path), chosen, start)
            errors = (outputs(changed) - expected).norm(dim=-1) / expected.norm(dim=-1)
        except Exception as error:  # any failure only means that the path is not for this model
            log.debug("A fast path is unavailable: %s", error)
            return None
        return changed if errors.max() < _TOLERANCE.get(dtype, 0) else None

    return checked(plain, changes) or reduce(lambda best, one: checked(best, [one]) or best, changes, plain)


@torch.inference_mode()
def with_fast_kernels(model: Model) -> Model:
    """The whole network, head included, for the many small passes of an intervention."""
    network = model.network
    if has_user_hooks(network) or has_patched_forward(network) or network.num_parameters() < _WORTH_SWAPPING:
        return model
    ids = trial_ids(model.trunk, min(200, model.max_tokens or 200))[:1]
    packed = partial(with_packed_weights, packing=fastest_packing(model, ids.numel()))
    fast = with_sound_changes(
        network, [with_fused_gelu, packed], lambda path: path(input_ids=ids)[0], model.dtype
    )
    return replace(model, network=fast)
