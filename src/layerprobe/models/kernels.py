"""Faster modules that compute the same thing. They are swapped into clones, never into a user's model."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from timeit import timeit
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import AccurateGELUActivation, FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from layerprobe.devices import free_memory
from layerprobe.models.clone import has_patched_forward, has_user_hooks, share_weights
from layerprobe.models.model import Model
from layerprobe.models.sites import trial_ids
from layerprobe.progress import log

_SPELT_OUT_GELUS = (NewGELUActivation, FastGELUActivation, AccurateGELUActivation)
_TOLERANCE = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 3e-2}
_CLEAR_WIN = 0.93
_WORTH_SWAPPING = 10**7  # parameters
_GELU_SLOPE = 2 * (2 / torch.pi) ** 0.5


class _TanhGelu(nn.Module):
    """x/2 (1 + tanh u) is x sigmoid(2u), and torch's sigmoid is three times as fast as its tanh on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu" or x.dtype != torch.float32 or x.requires_grad:
            return nn.functional.gelu(x, approximate="tanh")
        twice_u = torch.addcmul(x.new_tensor(_GELU_SLOPE), x, x, value=_GELU_SLOPE * 0.044715).mul_(x)
        return twice_u.sigmoid_().mul_(x)


class _OneDnnLinear(nn.Module):
    """Uses a private torch operator, which beats the default BLAS on some processors."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias  # some models read a layer's weight to learn its dtype
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 512)

    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self.packed, self.bias, "none", [], "")


def with_fused_gelu(network: Any) -> Any:
    """GPT-2 and its kin spell GELU out as eight passes over the widest tensor, each with a new copy."""
    clone = share_weights(network)
    for name, module in list(clone.named_modules(remove_duplicate=False)):
        if type(module) in _SPELT_OUT_GELUS:
            clone.set_submodule(name, _TanhGelu())
    return clone


def with_onednn(network: Any) -> Any:
    """Raises RuntimeError where oneDNN is missing or a second copy of the weights would crowd memory."""
    weights = list(network.parameters())
    if any(weight.device.type != "cpu" for weight in weights):
        raise RuntimeError("oneDNN runs on the CPU only")
    if 4 * sum(weight.nbytes for weight in weights) > free_memory(torch.device("cpu")):
        raise RuntimeError("no room for packed weights")
    clone = share_weights(network)
    for name, module in list(clone.named_modules()):
        if type(module) in (nn.Linear, Conv1D):
            weight = module.weight if type(module) is nn.Linear else module.weight.T
            clone.set_submodule(name, _OneDnnLinear(weight, module.bias))
    return clone


def reproduces(candidate: Callable[[], Tensor], expected: Tensor, dtype: str) -> bool:
    """Whether a fast path gives the plain one's rows. Any failure only means that it is not for this model."""
    try:
        errors = (candidate() - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    except Exception as error:
        log.debug("A fast path is unavailable: %s", error)
        return False
    return bool(errors.max() < _TOLERANCE.get(dtype, 0))


def outruns(rival: Callable[[], object], current: Callable[[], object]) -> bool:
    """Whether the rival is clearly faster. A closer race could go either way on the next run."""
    seconds = [[timeit(run, number=1) for run in (rival, current)] for _ in range(3)]
    return min(pair[0] for pair in seconds) < _CLEAR_WIN * min(pair[1] for pair in seconds)


@torch.inference_mode()
def with_fast_kernels(model: Model) -> Model:
    """The whole network, head included, for the many small passes of an intervention."""
    network = model.network
    if has_user_hooks(network) or has_patched_forward(network) or network.num_parameters() < _WORTH_SWAPPING:
        return model
    ids = trial_ids(model.trunk, min(200, model.max_tokens or 200))[:1]

    def outputs(candidate: Any) -> Tensor:
        return candidate(input_ids=ids)[0]

    expected = outputs(network)
    if reproduces(lambda: outputs(with_fused_gelu(model.network)), expected, model.dtype):
        network = with_fused_gelu(network)
    rival = cache(partial(with_onednn, network))
    if reproduces(lambda: outputs(rival()), expected, model.dtype) and outruns(
        lambda: outputs(rival()), lambda: outputs(network)
    ):
        return replace(model, network=rival())
    return replace(model, network=network)
