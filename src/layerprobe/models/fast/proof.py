"""A fast path is used only if it gives the plain path's outputs on a case built to break it."""

from collections.abc import Callable

from torch import Tensor

from layerprobe.models.precision import InFloat32
from layerprobe.progress import log

_TOLERANCE = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 3e-2}

Outputs = Callable[[], Tensor]


def agree(plain: Outputs, fast: Outputs, dtype: str) -> bool:
    """Whether every row [..., width] is the same by both paths, but for rounding at this precision."""
    try:
        expected = plain().float()
        errors = (fast() - expected).norm(dim=-1)
    except Exception as error:  # any failure only means that the path is not for this model
        log.debug("A fast path is unavailable: %s", error)
        return False
    return bool((errors <= _TOLERANCE.get(dtype, 0) * expected.norm(dim=-1)).all())


def agree_in_float32(plain: Outputs, fast: Outputs) -> bool:
    """The same, whatever the model's precision: a fault of 2% would pass for rounding in bfloat16."""
    with InFloat32():
        return agree(plain, fast, "float32")
