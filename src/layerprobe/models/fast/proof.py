"""A fast path is used only if it gives the plain path's outputs on a case built to break it."""

from collections.abc import Callable

from torch import Tensor

from layerprobe.models.precision import InFloat32
from layerprobe.progress import log

ROUNDING = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 3e-2}

Outputs = Callable[[], Tensor]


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
