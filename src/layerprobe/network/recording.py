"""A record of one forward pass: every module's call, and every product of attention weights with values."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import prod
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from layerprobe.errors import LayerprobeError

_PRODUCTS = ("matmul", "__matmul__", "bmm", "einsum")


@dataclass(frozen=True, eq=False)
class Call:
    """`input` and `output` are copies, since later modules may change the originals in place."""

    name: str
    module: nn.Module
    input: Any
    output: Any
    start: int  # in ticks of the pass's clock
    end: int

    def holds(self, other: "Call") -> bool:
        return self.start < other.start and other.end < self.end


@dataclass(frozen=True)
class Mixing:
    """Softmax attention, as it ran."""

    time: int
    heads: int
    size: int  # the number of values that all the heads gave, for all the tokens


@dataclass(frozen=True)
class Recording:
    calls: list[Call]  # in the order that they returned
    mixings: list[Mixing]
    output: Any


@dataclass(frozen=True)
class TrialInputs:
    """The two inputs of a watched pass."""

    arguments: dict[str, Any]
    grid: torch.Size  # batch and tokens
    shows_causality: bool = False  # they differ only at the last token

    @classmethod
    def of_ids(cls, ids: Tensor) -> Self:
        return cls(
            {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, ids.shape, shows_causality=True
        )

    @classmethod
    def of_files(cls, trunk: Any, arguments: dict[str, Any]) -> Self:
        return cls(arguments, trunk(**arguments).last_hidden_state.shape[:2])


def input_of(args: tuple, kwargs: dict) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def state_of(output: Any) -> Any:
    """Blocks return either the states or a tuple that starts with them."""
    return output[0] if isinstance(output, tuple | list) and output else output


def same_values(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape):
        return False
    return torch.allclose(first.to(second), second, rtol=0, atol=0, equal_nan=True)


def watch(trunk: Any, trial: TrialInputs, **options: Any) -> Recording:
    clock = count()
    calls: list[Call] = []
    running: list[tuple[Any, int]] = []  # the input and start of each call that has yet to return

    def enter(_: nn.Module, args: tuple, kwargs: dict) -> None:
        running.append((_copy(input_of(args, kwargs)), next(clock)))

    def leave(name: str, module: nn.Module, _: tuple, output: Any) -> None:
        given, start = running.pop()
        calls.append(Call(name, module, given, _copy(state_of(output)), start, next(clock)))

    with ExitStack() as hooks, _AttentionWatch(trial.grid, clock) as attention:
        for name, module in trunk.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(leave, name)))
        output = trunk(**trial.arguments, **options)
    return Recording(calls, attention.mixings, output)


@contextmanager
def searching_for(what: str, remedy: str) -> Iterator[None]:
    """An unknown architecture can fail in many ways, and each becomes a refusal that quotes the cause."""
    try:
        with torch.inference_mode():
            yield
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise LayerprobeError(f"Cannot find {what}: {cause}. {remedy}") from error


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


class _AttentionWatch(TorchFunctionMode):
    """Attention is torch's fused function, or a softmax over pairs of tokens and the product that follows."""

    def __init__(self, shape: torch.Size, clock: "count[int]") -> None:
        super().__init__()
        self._batch, self._tokens = shape
        self._clock = clock
        self._awaiting_values = 0  # heads whose weights have been seen
        self.mixings: list[Mixing] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name == "scaled_dot_product_attention":
            self.mixings.append(Mixing(next(self._clock), self._heads(result), result.numel()))
        elif name == "softmax" and result.ndim > 2 and result.shape[-2] == self._tokens <= result.shape[-1]:
            self._awaiting_values = self._heads(result)
        elif name in _PRODUCTS and self._awaiting_values:
            self.mixings.append(Mixing(next(self._clock), self._awaiting_values, result.numel()))
            self._awaiting_values = 0
        return result

    def _heads(self, by_head: Tensor) -> int:
        """Of [batch, heads, tokens, any], whether or not the first two are flattened."""
        return prod(by_head.shape[:-2]) // self._batch
