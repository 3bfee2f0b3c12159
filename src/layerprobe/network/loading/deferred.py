"""A tensor that stands in for a weight, so that any code can run a network that would not fit in memory."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_NEEDS_NO_VALUES = {"size", "dim", "numel", "element_size", "is_floating_point", "__len__", "__hash__"}
_ATTRIBUTES_WITH_VALUES = {"T", "mT"}
_VALUES_AT_ONCE = 1 << 24


class WeightSource(Protocol):
    def read(self, name: str) -> Tensor:
        """On the CPU, in any precision. It must not be changed."""

    def forget(self) -> None:
        """Let go of whatever is held from recent reads."""


class DeferredWeight(Tensor):
    """It has a weight's shape, precision and device. Each operation fetches the values, and lets them go."""

    source: WeightSource
    key: str
    _changes: list[Callable[[Tensor], Any]]  # operations in place, which are repeated on each fetch
    _table: Tensor | None  # of an embedding: mapped from its file, so only the rows in use take memory

    @classmethod
    def of(
        cls, like: Tensor, dtype: torch.dtype, device: torch.device, source: WeightSource, key: str
    ) -> "DeferredWeight":
        weight = Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=device)
        weight.source, weight.key, weight._changes, weight._table = source, key, [], None
        vars(weight)["_is_param"] = isinstance(like, nn.Parameter)  # how torch knows a subclass for one
        return weight

    def fetched(self) -> Tensor:
        values = self.source.read(self.key).to(self.device, self.dtype, copy=bool(self._changes))
        for change in self._changes:
            change(values)
        return values

    def in_pieces(self) -> Iterator[Tensor]:
        """The values in order, on the CPU, without ever converting them all."""
        values = self.fetched() if self._changes else self.source.read(self.key)
        return (piece.to("cpu", self.dtype) for piece in values.reshape(-1).split(_VALUES_AT_ONCE))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        attribute = cast(Any, function).__self__.__name__ if name in ("__get__", "__set__") else None
        if attribute == "data":  # a change through it must reach the weight
            return args[0] if name == "__get__" else args[0].copy_(args[1])
        if name in _NEEDS_NO_VALUES or (attribute and attribute not in _ATTRIBUTES_WITH_VALUES):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name.endswith("_") and not name.endswith("__") and args and isinstance(args[0], cls):
            rest = _with_values(args[1:])
            args[0]._changes.append(lambda values: function(values, *rest, **kwargs))
            return args[0]
        if function is nn.functional.embedding and _is_plain_lookup(args[1], kwargs):
            return args[1]._rows(args[0])
        return function(*_with_values(args), **_with_values(kwargs))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return function(*_with_values(args), **_with_values(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> "DeferredWeight":
        return self

    def _rows(self, ids: Tensor) -> Tensor:
        if self._table is None:
            self._table = self.source.read(self.key)
        return nn.functional.embedding(ids.cpu(), self._table).to(self.device, self.dtype)


def named_tensors(network: nn.Module) -> list[tuple[str, Tensor]]:
    """Parameters and buffers, under each of their names."""
    return [*network.named_parameters(remove_duplicate=False), *network.named_buffers(remove_duplicate=False)]


def put_tensor(network: nn.Module, name: str, tensor: Tensor) -> None:
    """In place of the parameter or buffer of that name."""
    owner, _, attribute = name.rpartition(".")
    module: Any = network.get_submodule(owner)
    (module._parameters if attribute in module._parameters else module._buffers)[attribute] = tensor


def _with_values(arguments: Any) -> Any:
    return tree_map_only(DeferredWeight, DeferredWeight.fetched, arguments)


def _is_plain_lookup(table: Tensor, options: dict) -> bool:
    return isinstance(table, DeferredWeight) and not table._changes and options.get("max_norm") is None
