"""A fast path is used only if it gives the plain path's outputs on a case built to break it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerprobe.progress import log

ROUNDING = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 3e-2}

Outputs = Callable[[], Tensor]

_HALVES = (torch.float16, torch.bfloat16)


def agree(plain: Outputs, fast: Outputs, tolerance: float) -> bool:
    """Whether every row [..., width] is the same by both paths, to within this share of its length."""
    try:
        expected = plain().float()
        errors = (fast() - expected).norm(dim=-1)
    except Exception as error:  # any failure only means that the path is not for this model
        log.debug("A fast path is unavailable: %s", error)
        return False
    return bool((errors <= tolerance * expected.norm(dim=-1)).all())


def agree_in_float32(plain: Outputs, fast: Outputs, tolerance: float = ROUNDING["float32"]) -> bool:
    """The same, whatever the model's precision: a fault of 2% would pass for rounding in bfloat16."""
    with InFloat32():
        return agree(plain, fast, tolerance)


class InFloat32(TorchFunctionMode):
    """Within it, each weight is widened only while it is in use, so the network is neither copied nor changed."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if getattr(function, "__name__", "") == "__get__":  # an attribute, such as a weight's device
            return function(*args)
        return function(*_widened(args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_widened, value))
    if isinstance(value, Tensor) and value.dtype in _HALVES:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value
