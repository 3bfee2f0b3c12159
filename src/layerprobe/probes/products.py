"""The solver's narrow matrix products, by whichever route is fastest on this processor or device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from statistics import median
from timeit import timeit

import torch
from torch import Tensor

Product = Callable[[Tensor, Tensor], Tensor]
"""[designs, a, b] by [designs, b, c]"""

_LEAST_WORK = 1 << 27  # multiplications in a pass; below it, the race would cost more than it saves
_RACE_SHAPE = (64, 768, 2048)  # outputs, width, rows; about one of the solver's blocks
_LAPS = 9
# Each route rounds differently, so a close race must not go its way on some runs only.
_MOST_TIME_FOR_ONEDNN = 0.85
_MOST_TIME_FOR_BFLOAT16 = 0.9  # it takes up to three quarters of the time where the processor has it

_HALF_SIZE = 2.0**14  # float16 ends just below 2 ** 16
_LEAST_UNIT = 1e-30


@dataclass(frozen=True)
class Arithmetic:
    """The type that the rows are kept in, and what multiplies a float32 factor by them."""

    dtype: torch.dtype
    product: Product


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    if len(left) > 1 or not left.numel():
        return torch.bmm(left, right)
    return torch.ops.mkldnn._linear_pointwise(left[0], right[0].T, None, "none", [], "")[None]


def _bfloat16_product(left: Tensor, right: Tensor) -> Tensor:
    return _onednn_product(left.bfloat16(), right)


def _split_product(left: Tensor, right: Tensor) -> Tensor:
    """On tensor cores, with float32 sums. `left` goes in as a high and a low half, which together are exact enough.

    Each of its lines is first brought to a size at which neither half overflows or vanishes.
    """
    units = left.abs().amax(2, keepdim=True).div_(_HALF_SIZE).clamp_(min=_LEAST_UNIT)
    scaled = left / units
    high = scaled.half()
    halves = torch.cat([high, scaled.sub_(high).half()], dim=1)
    sums = torch.bmm(halves, right, out_dtype=torch.float32)
    return sums.unflatten(1, (2, -1)).sum(1).mul_(units)


PLAIN = Arithmetic(torch.float32, torch.bmm)
ONEDNN = Arithmetic(torch.float32, _onednn_product)
BFLOAT16 = Arithmetic(torch.bfloat16, _bfloat16_product)
HALF = Arithmetic(torch.float16, _split_product)


def choose_arithmetic(device: torch.device, multiplications: int) -> tuple[Arithmetic, Arithmetic | None]:
    """A float32 one, and a faster one for the early steps if there is any."""
    # Only with AVX-512 can either win: MKL leaves it unused on AMD, and bfloat16 instructions come with it.
    may_win = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return race() if may_win and multiplications >= _LEAST_WORK else (PLAIN, None)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Float32 [a, b] by [b, c]."""
    exact, _ = choose_arithmetic(left.device, left.numel() * right.shape[1])
    return exact.product(left[None], right[None])[0]


@cache
def has_tensor_cores(device: torch.device) -> bool:
    """Whether torch can multiply float16 factors there and sum them in float32, as it can on CUDA."""
    if device.type == "cpu":
        return False
    try:
        factor = torch.ones(1, 8, 8, dtype=torch.float16, device=device)
        return bool(torch.bmm(factor, factor, out_dtype=torch.float32)[0, 0, 0] == 8)
    except (RuntimeError, TypeError):  # not on this device, or in this build of torch
        return False


@cache
def race() -> tuple[Arithmetic, Arithmetic | None]:
    exact = ONEDNN if _share_of_time(ONEDNN, PLAIN) < _MOST_TIME_FOR_ONEDNN else PLAIN
    return exact, BFLOAT16 if _share_of_time(BFLOAT16, exact) < _MOST_TIME_FOR_BFLOAT16 else None


def _share_of_time(rival: Arithmetic, leader: Arithmetic) -> float:
    outputs, width, rows = _RACE_SHAPE
    weights = torch.ones(1, outputs, width)
    blocks = {dtype: torch.ones(1, rows, width, dtype=dtype) for dtype in (rival.dtype, leader.dtype)}

    def both_products(arithmetic: Arithmetic) -> None:
        block = blocks[arithmetic.dtype]
        arithmetic.product(arithmetic.product(weights, block.mT), block)

    def seconds(arithmetic: Arithmetic) -> float:
        return timeit(partial(both_products, arithmetic), number=1)

    try:
        return median(seconds(rival) / seconds(leader) for _ in range(_LAPS))
    except (RuntimeError, AttributeError):  # not in this build of torch
        return torch.inf
