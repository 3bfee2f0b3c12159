"""The solver's narrow matrix products, by whichever route is fastest on this processor."""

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


@dataclass(frozen=True)
class Arithmetic:
    """The type that both factors are given, and what multiplies them."""

    dtype: torch.dtype
    product: Product


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    if len(left) > 1 or not left.numel():
        return torch.bmm(left, right)
    return torch.ops.mkldnn._linear_pointwise(left[0], right[0].T, None, "none", [], "")[None]


PLAIN = Arithmetic(torch.float32, torch.bmm)
ONEDNN = Arithmetic(torch.float32, _onednn_product)
BFLOAT16 = Arithmetic(torch.bfloat16, _onednn_product)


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
def race() -> tuple[Arithmetic, Arithmetic | None]:
    exact = ONEDNN if _share_of_time(ONEDNN, PLAIN) < _MOST_TIME_FOR_ONEDNN else PLAIN
    return exact, BFLOAT16 if _share_of_time(BFLOAT16, exact) < _MOST_TIME_FOR_BFLOAT16 else None


def _share_of_time(rival: Arithmetic, leader: Arithmetic) -> float:
    outputs, width, rows = _RACE_SHAPE
    weights = torch.ones(1, outputs, width)
    blocks = {dtype: torch.ones(1, rows, width, dtype=dtype) for dtype in (rival.dtype, leader.dtype)}

    def both_products(arithmetic: Arithmetic) -> None:
        block = blocks[arithmetic.dtype]
        arithmetic.product(arithmetic.product(weights.to(arithmetic.dtype), block.mT), block)

    def seconds(arithmetic: Arithmetic) -> float:
        return timeit(partial(both_products, arithmetic), number=1)

    try:
        return median(seconds(rival) / seconds(leader) for _ in range(_LAPS))
    except (RuntimeError, AttributeError):  # not in this build of torch
        return torch.inf
