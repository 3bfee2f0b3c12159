"""Recording named layers of any torch module, on batches that the user makes and pools.

A batch may hold several arguments and a mask, and a pool is handed an output as it came. A `Network` makes its own
batches, and so can do more than record.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from layerprobe.errors import LayerprobeError
from layerprobe.network.outputs import (
    at_outputs,
    checked_names,
    evaluating,
    first_tensor,
    require_one_run,
    states_in,
)

Pool = str | Callable[[Tensor], Tensor] | Callable[[Tensor, Any], Tensor]

_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_TIME_FIRST_POOL = "For a layer that gives [time, batch, width], use pool=lambda states: states.mean(0)."


def capture(
    module: nn.Module, batches: Iterable[Any], layers: Sequence[str], *, pool: Pool = "mean"
) -> dict[str, np.ndarray]:
    """Run `batches` through `module` and return {name: float32 [rows, width]} for `sweep_arrays`.

    Args:
        batches: Each is a tensor, a dict of keyword arguments, or a tuple or list whose first item is one
            of those, as a DataLoader yields (inputs, labels). A mask must come in the dict.
        layers: Names from `module.named_modules()`. Each must run once for a batch.
        pool: How an output with more than two axes becomes [batch, width]. "mean" averages
            [batch, tokens, width] over its tokens, leaving out what a mask says is padding, and
            [batch, channels, height, ...] over space. A layer may also give [tokens, batch, width].
            "flatten" keeps every value. Or give a function, which gets the output as it came:
            `pool(states)`, or `pool(states, mask)` to be handed the batch's mask, or None, as it came.
        module: Any torch module. It is run in eval mode, without gradients.
    """
    layers = checked_names(module, layers)
    if pool not in ("mean", "flatten") and not callable(pool):
        raise LayerprobeError(f"pool must be 'mean', 'flatten' or a function, not {pool!r}.")
    _require_order(batches)
    device = next((weight.device for weight in module.parameters()), torch.device("cpu"))
    recorder = _Recorder(module, layers, pool)
    with evaluating(module):
        found = [recorder.rows(_on_device(_inputs_of(batch), device)) for batch in batches]
    if not found or not layers:
        raise LayerprobeError("Give at least one batch and one layer.")
    return {name: torch.cat([rows[name] for rows in found]).numpy() for name in layers}


class _Recorder:
    """A batch has its examples on its first axis. A layer may have them on its second, after time."""

    def __init__(self, module: nn.Module, layers: list[str], pool: Pool) -> None:
        self._module, self._layers, self._pool = module, list(dict.fromkeys(layers)), pool
        self._parts = dict(module.named_modules())
        self._has_convolutions = any(isinstance(part, nn.Conv1d) for part in module.modules())
        self._is_time_first: dict[str, bool] = {}
        # torch's recurrent layers and attention say when they take time first, and so show what the batches do.
        declared = [name for name, part in self._parts.items() if vars(part).get("batch_first") is False]
        self._witnesses = [] if callable(pool) else declared

    def rows(self, inputs: Any) -> dict[str, Tensor]:
        """Float32 [examples, width] of each layer."""
        size = _examples_in(inputs)
        ran: list[str] = []
        rows: dict[str, Tensor] = {}
        doubtful: dict[str, Tensor] = {}
        suspects: set[str] = set()

        def record(name: str, output: Any) -> None:
            states = states_in(name, output).float()
            ran.append(name)
            if name not in self._is_time_first and states.ndim > 2 and states.shape[1] == size:
                if len(states) % size == 0 and (size > 1 or len(states) == 1):
                    doubtful[name] = states.clone()
                    return
                self._is_time_first[name] = True
            rows[name] = self._pooled(name, states, inputs)

        def witness(name: str, output: Any) -> None:
            states = first_tensor(output)
            if states is not None and states.ndim == 3 and len(states) == size:
                suspects.add(name)

        self._run(inputs, (self._layers, record), (self._witnesses, witness))
        self._witnesses = []
        require_one_run(self._layers, ran)
        if doubtful or suspects:
            self._settle_axes(inputs, size, list(doubtful), suspects)
        return rows | {name: self._pooled(name, states, inputs) for name, states in doubtful.items()}

    def _settle_axes(self, inputs: Any, size: int, doubtful: list[str], suspects: set[str]) -> None:
        """Where sizes coincide, run the batch with one more example, and see which axis grows."""
        longer = tree_map_only(Tensor, partial(_with_one_more, size), inputs)

        def record(name: str, output: Any) -> None:
            states = states_in(name, output).float()
            self._is_time_first[name] = states.shape[1] == size + 1
            if self._is_time_first[name]:
                self._pooled(name, states, longer)  # which shows a function that keeps the wrong axis

        def witness(name: str, output: Any) -> None:
            if len(states_in(name, output)) == size + 1:
                raise LayerprobeError(
                    f"{name or type(self._module).__name__!r} takes time first, and so do these batches. "
                    f"Put the examples on their first axis. {_TIME_FIRST_POOL}"
                )

        try:
            self._run(longer, (doubtful, record), (suspects, witness))
        except LayerprobeError:
            raise
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            if not callable(self._pool):  # whoever wrote a function has chosen the axes
                raise LayerprobeError(
                    f"Cannot tell which axis of {min([*doubtful, *suspects])!r} holds the examples, since time "
                    f"could have {size} steps too. Use batches of another size. {_TIME_FIRST_POOL}"
                ) from error

    def _run(self, inputs: Any, *hooked: tuple[Iterable[str], Callable[[str, Any], None]]) -> None:
        with ExitStack() as hooks:
            for names, hook in hooked:
                hooks.enter_context(at_outputs(self._module, {name: partial(hook, name) for name in names}))
            if isinstance(inputs, dict):
                self._module(**inputs)
            else:
                self._module(inputs)

    def _pooled(self, name: str, states: Tensor, inputs: Any) -> Tensor:
        is_time_first = self._is_time_first.setdefault(name, False)
        if callable(self._pool):
            pooled = _pooled_by(self._pool, name, states, _mask_in(inputs))
            if is_time_first and len(pooled) == len(states) != states.shape[1]:
                raise LayerprobeError(
                    f"{name!r} gives [time, batch, ...], and pool returns a row for each time step. {_TIME_FIRST_POOL}"
                )
            return pooled.to("cpu", torch.float32, copy=True)
        states = states.transpose(0, 1) if is_time_first else states
        if self._pool == "flatten" or states.ndim == 2:
            pooled = states.flatten(1)
        elif states.ndim > 3:
            _require_channels_first(name, self._parts[name], states, is_time_first)
            pooled = states.flatten(2).mean(2)
        elif self._has_convolutions and not is_time_first:
            raise LayerprobeError(_axis_advice(name, self._parts[name], states))
        else:
            pooled = _token_mean(name, states, inputs)
        return pooled.to("cpu", torch.float32, copy=True)


def _examples_in(inputs: Any) -> int:
    """The length of the first tensor that is no mask; -1 if there is none."""
    if isinstance(inputs, dict):
        inputs = [value for name, value in inputs.items() if not name.endswith("mask")]
    return next((len(leaf) for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.ndim), -1)


def _with_one_more(size: int, tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor[-1:]]) if tensor.shape[:1] == (size,) else tensor


def _require_channels_first(name: str, layer: nn.Module, states: Tensor, is_time_first: bool) -> None:
    """The layer's last weights show a map that has its channels last, as Swin's has."""
    kinds = nn.Conv2d | nn.Conv3d | nn.Linear | nn.LayerNorm
    sized = [part for part in layer.modules() if isinstance(part, kinds) and part.weight is not None]
    width = len(sized[-1].weight) if sized and isinstance(sized[-1], nn.Linear | nn.LayerNorm) else None
    if is_time_first:
        raise LayerprobeError(
            f"{name!r} gives [time, batch, ...], with more axes than a width after them. Give pool a function "
            "that returns [batch, width]."
        )
    if width == states.shape[-1] and (width != states.shape[1] or type(layer) is nn.Linear):
        raise LayerprobeError(
            f"The output of {name!r}, {tuple(states.shape)}, seems to have its channels last, since its weights "
            f"are {width} wide. If so, use pool=lambda states: states.flatten(1, -2).mean(1)."
        )


def _require_order(batches: Any) -> None:
    """Samplers are judged by the order that they give, since anyone can write one."""
    if not isinstance(batches, DataLoader) or isinstance(batches.dataset, torch.utils.data.IterableDataset):
        return
    sampler = batches.sampler if batches.batch_sampler is None else batches.batch_sampler
    if isinstance(getattr(sampler, "sampler", sampler), _RANDOM_SAMPLERS) or not _rises(sampler):
        raise LayerprobeError(
            "These batches are shuffled, so the rows would not match your labels. Use shuffle=False and no "
            "sampler; for some of the rows, or another order, load a torch.utils.data.Subset."
        )


def _rises(sampler: Iterable[Any]) -> bool:
    if iter(sampler) is sampler:  # looking at a generator would use it up
        return True
    order = np.concatenate([np.zeros(0), *(np.ravel(indices) for indices in sampler)])
    return order.dtype.kind != "f" or bool((np.diff(order) > 0).all())


def _inputs_of(batch: Any) -> Any:
    if not isinstance(batch, tuple | list):
        return batch
    if len(batch) > 2 or (len(batch) == 2 and _masks(batch[1], batch[0])):
        raise LayerprobeError(
            "A batch of several inputs must be a dict of the module's keyword arguments, like "
            "{'input_ids': ids, 'attention_mask': mask}. In a tuple, the second item is taken for labels and "
            "left out; if it does hold labels, give the inputs alone."
        )
    return batch[0]


def _masks(mask: Any, inputs: Any) -> bool:
    """Whether `mask` looks like padding for `inputs`: in each row, one run of ones at either end."""
    if not isinstance(mask, Tensor | np.ndarray) or not isinstance(inputs, Tensor | np.ndarray):
        return False
    mask = torch.as_tensor(mask)
    if mask.ndim != 2 or mask.shape != inputs.shape[:2] or not ((mask == 0) | (mask == 1)).all():
        return False
    steps, is_one_hot = mask.int().diff(dim=1), (mask.sum(1) == 1).all()
    return bool(steps.any() and not is_one_hot and ((steps <= 0).all() or (steps >= 0).all()))


def _on_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Mapping):
        return {name: _on_device(value, device) for name, value in batch.items()}
    return torch.as_tensor(batch, device=device) if isinstance(batch, Tensor | np.ndarray) else batch


def _mask_in(inputs: Any) -> Any:
    """In a dict, by its name; in a module's one argument that is itself a pair, by its look."""
    if isinstance(inputs, dict):
        names = [name for name in inputs if name.endswith("mask")]
        names.sort(key=lambda name: (name != "attention_mask", "padding" not in name))
        return next((inputs[name] for name in names if inputs[name] is not None), None)
    if isinstance(inputs, tuple | list):
        return next((item for item in inputs[1:] if _masks(item, inputs[0])), None)
    return None


def _pooled_by(pool: Callable[..., Tensor], name: str, states: Tensor, mask: Any) -> Tensor:
    try:
        parameters = list(inspect.signature(pool).parameters.values())[1:]
    except ValueError:  # torch's built-in functions have no signature
        parameters = []
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if needed:
        pooled = pool(states, mask)
    else:
        pooled = pool(states, mask=mask) if any(p.name == "mask" for p in parameters) else pool(states)
    if not isinstance(pooled, Tensor) or not pooled.ndim:
        raise LayerprobeError(f"pool must return a tensor of shape [batch, width], and did not for {name!r}.")
    return pooled


def _token_mean(name: str, states: Tensor, inputs: Any) -> Tensor:
    mask = _mask_in(inputs)
    if mask is None:
        return states.mean(1)
    own_pool = "Pool it yourself: pool=lambda states, mask: ... is handed the mask."
    if not isinstance(mask, Tensor):
        raise LayerprobeError(f"The batch's mask is a {type(mask).__name__}, not a tensor. {own_pool}")
    if (mask == mask.flatten()[0]).all():  # nothing is padding, whichever value stands for it
        return states.mean(1)
    if mask.shape != states.shape[:2]:
        raise LayerprobeError(
            f"The output of {name!r} is {tuple(states.shape)} and the mask is {tuple(mask.shape)}, so it is "
            f"unknown which positions are padding. {own_pool}"
        )
    is_additive = bool((mask < 0).any())
    if is_additive or (isinstance(inputs, dict) and inputs.get("attention_mask") is not mask):
        mask = _real_positions(mask, own_pool)
    mask = mask.to(states.device)
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _real_positions(mask: Tensor, remedy: str) -> Tensor:
    """torch marks padding with True and transformers with 0. Where the longest row has none, it tells which."""
    full = mask[(mask == mask[:, :1]).all(1), 0].unique()
    if len(full) != 1:
        raise LayerprobeError(f"Cannot tell whether the batch's mask marks tokens or padding. {remedy}")
    return mask == full


def _axis_advice(name: str, layer: nn.Module, states: Tensor) -> str:
    """The layer's last weights show which axis is the width, where they match only one."""
    sized = [part for part in layer.modules() if isinstance(part, nn.Conv1d | nn.Linear | nn.LayerNorm)]
    widths = {len(part.weight) for part in sized[-1:] if part.weight is not None}
    width_axes = [axis for axis in (1, 2) if states.shape[axis] in widths]
    opening = (
        f"This module has 1-D convolutions, so the output of {name!r}, {tuple(states.shape)}, could have time on "
        "either axis."
    )
    padding = "To leave padding out, take the mask too: pool=lambda states, mask: ..."
    if len(width_axes) == 1:
        width = states.shape[width_axes[0]]
        advice = f"Its weights are {width} wide, which suggests pool=lambda states: states.mean({3 - width_axes[0]})."
    else:
        advice = (
            "Say which to average with pool=lambda states: states.mean(1) for [batch, time, width], or with 2 "
            "for [batch, channels, time]."
        )
    return f"{opening} {advice} {padding}"
