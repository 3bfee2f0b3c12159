"""Faster modules that compute the same thing. They are swapped into clones, never into a user's model."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import AccurateGELUActivation, FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from layerprobe.devices import free_memory
from layerprobe.models.clone import has_user_hooks, share_weights
from layerprobe.models.model import Model

_SPELT_OUT_GELUS = (NewGELUActivation, FastGELUActivation, AccurateGELUActivation)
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


def with_fast_activations(model: Model) -> Model:
    """Unless the user has hooks, which could be on the modules that would be replaced."""
    return model if has_user_hooks(model.network) else replace(model, network=with_fused_gelu(model.network))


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
