"""A copy of a network in another precision or on another device, as loading it there would give."""

import copy
import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from layerprobe.errors import LayerprobeError
from layerprobe.models.clone import share_weights


def converted(network: Any, dtype: torch.dtype, device: torch.device | None) -> Any:
    """The original is left as it is. With no device, each weight stays where it is.

    `network.to` will not do: on a dispatched model it is bound to the original, even in a deep copy, and it
    rounds what loading keeps in float32, such as rotary frequencies.
    """
    _check_convertible(network, dtype, device)
    clone = share_weights(network)
    cast = _cast_on_loading(network, dtype)
    copies: dict[int, Tensor] = {}  # so that tied weights stay tied
    for name, tensor in _tensors(clone):
        if id(tensor) not in copies:
            moved = tensor.detach().to(device or tensor.device, cast.get(name, tensor.dtype))
            copies[id(tensor)] = nn.Parameter(moved, False) if isinstance(tensor, nn.Parameter) else moved
        owner, _, attribute = name.rpartition(".")
        setattr(clone.get_submodule(owner), attribute, copies[id(tensor)])
    return clone


def _check_convertible(network: Any, dtype: torch.dtype, device: torch.device | None) -> None:
    is_dispatched = any(hasattr(module, "_hf_hook") for module in network.modules())
    if device is not None and is_dispatched:
        raise LayerprobeError("This model was placed by a device map, so it cannot be moved. Drop --device.")
    is_offloaded = any(weight.is_meta for weight in network.parameters())
    if dtype != network.dtype and (is_offloaded or getattr(network, "is_quantized", False)):
        raise LayerprobeError(
            "This model is quantised or partly offloaded, so its precision cannot be changed. Drop --dtype."
        )


def _cast_on_loading(network: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The precision that transformers would give each floating-point tensor."""
    if dtype == network.dtype:
        return {}
    saved = [name for name, tensor in network.state_dict().items() if tensor.is_floating_point()]
    cast = dict.fromkeys(saved, dtype)
    # An empty twin shows which tensors the architecture itself makes in float32.
    with suppress(TypeError), torch.device("meta"):  # a user's class may need more than a config
        empty = type(network)._from_config(copy.deepcopy(network.config), dtype=dtype)
        cast |= {name: tensor.dtype for name, tensor in _tensors(empty) if tensor.is_floating_point()}
    for pattern, precision in network._get_dtype_plan(dtype).items():
        cast |= {name: precision for name in saved if re.search(pattern.replace("*", ".*"), name)}
    return cast


def _tensors(network: nn.Module) -> list[tuple[str, Tensor]]:
    """Under each of their names."""
    return [*network.named_parameters(remove_duplicate=False), *network.named_buffers(remove_duplicate=False)]
