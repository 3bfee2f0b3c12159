"""The outputs of any module's named layers: recording them, and finding out which axis is which.

An axis is never guessed. The batch's is the one that grows with the batch. The width's is the one that stays as the
input changes size, or else the one that the last weights acted on, if nothing has moved the axes since.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from layerprobe.devices import is_out_of_memory
from layerprobe.errors import LayerprobeError, listing, suggestion

StatedAxes = str | Mapping[str, str] | None

WHOLE = ""  # the module's own name among its parts

_WIDTH_LAST = {
    *("linear", "embedding", "layer_norm", "rms_norm", "multi_head_attention_forward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
}
_WIDTH_SECOND = {
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123"),
    *("batch_norm", "group_norm", "instance_norm"),
}
# Parts of the names of functions that can move axes and keep their number. `__get__` is how `.T` and `.mT` appear.
_MOVES = (
    *("transpose", "permute", "swap", "move", "view", "reshape", "resize", "strided", "rot90", "adjoint"),
    *("einsum", "matmul", "mm", "dot", "dist", "__get__"),
)
_TOLERANCE = {torch.float16: 0.01, torch.bfloat16: 0.05}  # of an output's length; other precisions get 0.001


def checked_names(module: nn.Module, layers: str | Sequence[str]) -> list[str]:
    names, known = [layers] if isinstance(layers, str) else list(layers), dict(module.named_modules())
    for name in names:
        if name not in known:
            raise LayerprobeError(
                f"No module is named {name!r}.{suggestion(str(name), known)} There are: "
                f"{listing(filter(None, known))}."
            )
    return names


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """In eval mode and without gradients, and afterwards as it was.

    Not in inference mode, since a tensor that the module caches there could never be trained through.
    """
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for part, was_training in modes:
            part.training = was_training


@contextmanager
def at_outputs(module: nn.Module, hooks: Mapping[str, Callable[[Any], Any]]) -> Iterator[None]:
    """Each hook gets the output of the part that it is named for, and may return another."""

    def call(hook: Callable[[Any], Any], _: nn.Module, __: tuple, output: Any) -> Any:
        return hook(output)

    with ExitStack() as undo:
        for name, hook in hooks.items():
            undo.enter_context(module.get_submodule(name).register_forward_hook(partial(call, hook)))
        yield


def first_tensor(output: Any) -> Tensor | None:
    """Of a tuple, a list or a dict, or the output itself. A field named logits comes first."""
    if isinstance(output, Mapping):
        output = [output.get("logits"), *output.values()]
    items = [getattr(output, "logits", None), *(output if isinstance(output, tuple | list) else [output])]
    return next((item for item in items if isinstance(item, Tensor)), None)


def with_first_tensor(output: Any, states: Tensor) -> Any:
    """The output with `states` in place of its `first_tensor`."""
    old = first_tensor(output)
    if output is old:
        return states
    if isinstance(output, tuple | list):
        items = [states if item is old else item for item in output]
        return output._make(items) if hasattr(output, "_make") else type(output)(items)
    if isinstance(output, Mapping):
        return type(output)(**{key: states if item is old else item for key, item in output.items()})
    output.logits = states
    return output


def states_in(name: str, output: Any) -> Tensor:
    if any(
        isinstance(item, PackedSequence)
        for item in (output, *(output[:1] if isinstance(output, tuple) else ()))
    ):
        raise LayerprobeError(
            f"{name!r} returns a PackedSequence, whose rows are not examples. Name a module that comes after "
            "it is unpacked."
        )
    states = first_tensor(output)
    if states is None or states.ndim < 2:
        raise LayerprobeError(f"{name!r} does not return a tensor of shape [batch, ...].")
    return states


def require_one_run(layers: Sequence[str], ran: Sequence[str]) -> None:
    runs = Counter(ran)
    for name in layers:
        if runs[name] != 1:
            raise LayerprobeError(
                f"{name!r} ran {runs[name]} times for one batch, so its rows would not match the labels. "
                "Name a module that runs exactly once."
            )


@dataclass(frozen=True)
class Axes:
    """Of one layer's output. All its other axes are positions, which are counted through in their own order."""

    count: int
    batch: int
    width: int

    def shown(self, output: Tensor) -> Tensor:
        """[batch, positions, width]"""
        ordered = self._ordered(output)
        return ordered.reshape(len(ordered), -1, ordered.shape[-1])

    def positions(self, shape: Sequence[int]) -> int:
        return prod(size for axis, size in enumerate(shape) if axis not in (self.batch, self.width))

    def replaced(self, output: Tensor, states: Tensor) -> Tensor:
        """A tensor laid out as `output` is, which holds `states` [batch, positions, width]."""
        changed = torch.empty_like(output)
        ordered = self._ordered(changed)
        ordered.copy_(states.reshape(ordered.shape))
        return changed

    def _ordered(self, output: Tensor) -> Tensor:
        if output.ndim == self.count - 1:  # squeeze() takes the axis of a batch of one
            output = output.unsqueeze(self.batch)
        return output.movedim((self.batch, self.width), (0, -1))


@dataclass(repr=False)
class Outputs:
    """What the layers gave in one pass, and the module itself under the name WHOLE if that is a tensor."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    weighted_axes: dict[str, int | None] = field(default_factory=dict)  # those that the last weights acted on
    with_others: set[str] = field(default_factory=set)  # the layers that return further tensors
    parameters: set[int] = field(default_factory=set)  # the ids of those that took part


def outputs_for(module: nn.Module, layers: Sequence[str], batch: Tensor) -> Outputs:
    """One watched pass, in which the layers must each run once, in their order."""
    found, watch, ran = Outputs(), _WidthWatch(), []

    def keep(name: str, states: Tensor) -> None:
        found.tensors[name], found.weighted_axes[name] = states.clone(), watch.axes.get(states)

    def record(name: str, output: Any) -> None:
        ran.append(name)
        keep(name, states_in(name, output))
        if sum(isinstance(leaf, Tensor) for leaf in tree_leaves(output)) > 1:
            found.with_others.add(name)

    with evaluating(module), at_outputs(module, {name: partial(record, name) for name in layers}), watch:
        if (whole := first_tensor(_called(module, batch))) is not None:
            keep(WHOLE, whole)
    require_one_run(layers, ran)
    if ran != list(layers):
        raise LayerprobeError(
            f"Layers are counted from the input. Name them in the order that they run: {ran}."
        )
    found.parameters = watch.parameters
    return found


def _called(module: nn.Module, batch: Tensor) -> Any:
    try:
        return module(batch.clone())
    except LayerprobeError:
        raise
    except Exception as error:  # it is the user's code, which may raise anything
        if is_out_of_memory(error):
            raise
        cause, kind = str(error).partition("\n")[0].rstrip("."), str(batch.dtype).removeprefix("torch.")
        raise LayerprobeError(
            f"{type(module).__name__} fails on a batch of these inputs, {kind} {tuple(batch.shape)}: {cause}. "
            "It is called with that one tensor. If it needs anything else, wrap it in a module that supplies it."
        ) from error


class _WidthWatch(TorchFunctionMode):
    """Follows, from tensor to tensor, the axis that weights acted on. Where two accounts differ, it has none."""

    def __init__(self) -> None:
        super().__init__()
        self.axes = WeakIdKeyDictionary()
        self.parameters: set[int] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        for made in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            self.parameters.update(id(tensor) for tensor in given if isinstance(tensor, nn.Parameter))
            accounts = {self.axes.get(tensor) for tensor in given if tensor.ndim == made.ndim} - {None}
            if name in _WIDTH_SECOND:
                accounts.add(1)
            elif name in _WIDTH_LAST and _acts_on_one_axis(name, args):
                accounts.add(made.ndim - 1)
            elif any(part in name for part in _MOVES):
                accounts.clear()
            self.axes[made] = accounts.pop() if len(accounts) == 1 else None
        return result


def _acts_on_one_axis(name: str, args: tuple) -> bool:
    return not name.endswith("_norm") or (len(args) > 1 and len(args[1]) == 1)


class AxisFinder:
    """Runs a few small batches, and reads each output's axes off them."""

    def __init__(
        self, module: nn.Module, layers: Sequence[str], one: Tensor, other: Tensor, stated: StatedAxes = None
    ) -> None:
        """`one` and `other` are inputs of one shape. `stated` is the user's account of the axes."""
        self._module, self._layers, self._one, self._stated = module, layers, one, stated
        other = one.roll(1) if torch.equal(one, other) else other
        self.input_axis = 0  # where the module takes its batch
        if (mixed := self._compare_batches(other)) is None:
            return
        self.input_axis = (
            1  # torch's recurrent layers and attention take time first unless they are told not to
        )
        with suppress(LayerprobeError):
            if one.ndim and self._compare_batches(other) is None:
                return
        raise LayerprobeError(
            f"What {mixed!r} gives for an input depends on the rest of its batch, or on chance, so its states "
            "would mean nothing. In eval mode, the module must treat each input on its own, and always alike."
        )

    def outputs(self, inputs: Sequence[Tensor]) -> Outputs:
        return outputs_for(self._module, self._layers, torch.stack(list(inputs), self.input_axis))

    @property
    def pair_input(self) -> Tensor:
        """The batch that gave `pair`."""
        return torch.stack([self._one, self._one], self.input_axis)

    def shapes(self, one: Tensor) -> dict[str, torch.Size]:
        """Of the outputs for a batch of two such inputs."""
        found = self.pair if one.shape == self._one.shape else self.outputs([one, one])
        return {name: tensor.shape for name, tensor in found.tensors.items()}

    def axes(self, name: str) -> Axes:
        """Of a layer, or of the WHOLE module's output. The user's account is checked against all that is certain."""
        shape, batch = self.pair.tensors[name].shape, self._batch_axis(name)
        others = [axis for axis in range(len(shape)) if axis != batch]
        steady = others if len(others) == 1 else [axis for axis in others if not self._varies(name, axis)]
        stated = _statement_for(self._stated, name, len(shape))
        if stated is not None:
            return _stated_axes(name, stated, shape, batch, steady)
        if len(steady) > 1 and (weighted := self.pair.weighted_axes[name]) in steady:
            steady = [weighted]
        if len(steady) > 1:  # an axis of size 1 holds nothing to tell apart
            steady = [axis for axis in steady if shape[axis] > 1] or steady[:1]
        if len(steady) == 1:
            return Axes(len(shape), batch, steady[0])
        choices = " or ".join(repr(_spelt(len(shape), batch, width)) for width in reversed(steady or others))
        raise LayerprobeError(
            f"For a batch of 2, {_in_a_message(name)} gives {tuple(shape)}, and nothing shows which axis is its "
            f"width. Tell Network with axes={{{name!r}: ...}}, which can be {choices}."
            + (" A string alone speaks for every layer that has as many axes." if name else "")
        )

    def _compare_batches(self, other: Tensor) -> str | None:
        """The first layer, if any, whose output for an input changes with its neighbours or its place among them."""
        one = self._one
        self.pair, self._three = self.outputs([one, one]), self.outputs([one, one, one])
        self._resized: list[Outputs] | None = None
        among_others = self.outputs([other, one, other])
        for name in self._layers:
            alike, mixed = (
                run.tensors[name].unbind(self._batch_axis(name)) for run in (self._three, among_others)
            )
            if not (_is_close(alike[0], alike[1]) and _is_close(mixed[1], alike[1])):
                return name
        return None

    def _batch_axis(self, name: str) -> int:
        two, three = self.pair.tensors[name].shape, self._three.tensors[name].shape
        changes = {
            axis: sizes for axis, sizes in enumerate(zip(two, three, strict=False)) if len(set(sizes)) > 1
        }
        if list(changes.values()) != [(2, 3)]:
            raise LayerprobeError(
                f"For batches of 2 and 3, {_in_a_message(name)} gives {tuple(two)} and {tuple(three)}, so "
                "no axis holds the inputs one by one. Name a module whose output has such an axis."
            )
        return next(iter(changes))

    def _varies(self, name: str, axis: int) -> bool:
        if self._resized is None:
            self._resized = []
            for resized in _other_sizes(self._one):
                with suppress(LayerprobeError):  # most modules take only some sizes
                    self._resized.append(self.outputs([resized, resized]))
        usual = self.pair.tensors[name]
        found = (run.tensors.get(name, usual) for run in self._resized)
        return any(tensor.ndim == usual.ndim and tensor.shape[axis] != usual.shape[axis] for tensor in found)


def _other_sizes(one: Tensor) -> Iterator[Tensor]:
    """Along each axis in turn. Halving shows through a stride, and doubling serves where it cannot be shortened."""
    for axis, size in enumerate(one.shape):
        for length in {size - 1, size // 2} - {0}:
            yield one.narrow(axis, 0, length)
        if size == 1:
            yield torch.cat([one, one], axis)


def _is_close(first: Tensor, second: Tensor) -> bool:
    tolerance = _TOLERANCE.get(first.dtype, 1e-3)
    # States that are not finite pass here, and are reported with the input that gives them.
    return not (first.float() - second.float()).norm() > tolerance * second.float().norm()


def _in_a_message(name: str) -> str:
    return repr(name) if name else "the module itself"


def _spelt(count: int, batch: int, width: int) -> str:
    return " ".join({batch: "batch", width: "width"}.get(axis, "positions") for axis in range(count))


def checked_statement(axes: StatedAxes, layers: Sequence[str]) -> StatedAxes:
    """The user's `axes`, as far as they can be checked without a pass."""
    for name in axes if isinstance(axes, Mapping) else ():
        if name not in (*layers, WHOLE):
            raise LayerprobeError(f"axes names {name!r}, which is not among the layers: {listing(layers)}.")
    for stated in axes.values() if isinstance(axes, Mapping) else [] if axes is None else [axes]:
        if sorted(word for word in str(stated).split() if word != "positions") != ["batch", "width"]:
            raise LayerprobeError(
                f"Cannot read the axes {stated!r}. Call one 'batch', one 'width' and any others 'positions'. "
                "A feature map's channels are its width: 'batch width positions positions'."
            )
    return axes


def _statement_for(axes: StatedAxes, name: str, count: int) -> str | None:
    """One string speaks for every layer that has as many axes, but not for the module's own output."""
    if isinstance(axes, Mapping):
        return axes.get(name)
    return axes if axes and name != WHOLE and len(axes.split()) == count else None


def _stated_axes(name: str, stated: str, shape: torch.Size, batch: int, steady: list[int]) -> Axes:
    words = stated.split()
    axes = Axes(len(words), words.index("batch"), words.index("width"))
    if (axes.count, axes.batch) != (len(shape), batch) or axes.width not in steady:
        possible = " or ".join(repr(_spelt(len(shape), batch, width)) for width in reversed(steady))
        raise LayerprobeError(
            f"The axes {stated!r} do not fit {_in_a_message(name)}, which gives {tuple(shape)} for a batch of 2. "
            + (f"They can only be {possible}." if possible else "All of them change with the input's size.")
        )
    return axes
