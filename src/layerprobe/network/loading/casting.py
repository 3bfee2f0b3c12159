"""A copy of a network in another precision or on another device, as loading it there would give."""

import copy
import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from layerprobe.errors import LayerprobeError
from layerprobe.network.clone import share_weights
from layerprobe.network.internals import built, precision_exceptions
from layerprobe.network.loading.deferred import named_tensors


def converted(network: Any, dtype: torch.dtype, device: torch.device | None) -> Any:
    """The original is left as it is. With no device, each weight stays where it is.

    `network.to` will not do: on a dispatched model it is bound to the original, even in a deep copy, and it
    rounds what loading keeps in float32, such as rotary frequencies.
    """
    _check_convertible(network, dtype, device)
    clone = share_weights(network)
    cast = _cast_on_loading(network, dtype)
    copies: dict[int, Tensor] = {}  # so that tied weights stay tied
    for name, tensor in named_tensors(clone):
        if id(tensor) not in copies:
            moved = tensor.detach().to(device or tensor.device, cast.get(name, tensor.dtype))
            copies[id(tensor)] = nn.Parameter(moved, False) if isinstance(tensor, nn.Parameter) else moved
        owner, _, attribute = name.rpartition(".")
        setattr(clone.get_submodule(owner), attribute, copies[id(tensor)])
    return clone


def _check_convertible(network: Any, dtype: torch.dtype, device: torch.device | None) -> None:
    is_dispatched = any(hasattr(module, "_hf_hook") for module in network.modules())
    if device is not None and is_dispatched:
        raise LayerprobeError(
            "This model was placed by a device map, so it cannot be moved. Drop `--device`."
        )
    is_offloaded = any(weight.is_meta for weight in network.parameters())
    if dtype != network.dtype and (is_offloaded or getattr(network, "is_quantized", False)):
        raise LayerprobeError(
            "This model is quantised or partly offloaded, so its precision cannot be changed. Drop `--dtype`."
        )


def _cast_on_loading(network: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The precision that transformers would give each floating-point tensor."""
    if dtype == network.dtype:
        return {}
    cast = {name: dtype for name, tensor in network.state_dict().items() if tensor.is_floating_point()}
    # An empty twin shows which tensors the architecture itself makes in float32.
    with suppress(TypeError), torch.device("meta"):  # a user's class may need more than a config
        empty = built(type(network), copy.deepcopy(network.config), dtype)
        cast |= {name: tensor.dtype for name, tensor in named_tensors(empty) if tensor.is_floating_point()}
    return cast | _kept_in_float32(network, dtype)


def saved_precisions(skeleton: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """For a network that was built in `dtype`, the precision that loading gives each tensor of a checkpoint."""
    built = {name: tensor.dtype for name, tensor in skeleton.state_dict(keep_vars=True).items()}
    return built | _kept_in_float32(skeleton, dtype)


def _kept_in_float32(network: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    saved = [
        name for name, tensor in network.state_dict(keep_vars=True).items() if tensor.is_floating_point()
    ]
    return {
        name: precision
        for pattern, precision in precision_exceptions(network, dtype).items()
        for name in saved
        if re.search(pattern.replace("*", ".*"), name)
    }
