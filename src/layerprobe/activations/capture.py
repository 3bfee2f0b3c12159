"""Recording named layers of any torch module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerprobe.errors import LayerprobeError, listing, suggestion

Pool = str | Callable[[Tensor], Tensor]


def capture(
    module: nn.Module, batches: Iterable[Any], layers: Sequence[str], *, pool: Pool = "mean"
) -> dict[str, np.ndarray]:
    """Run `batches` through `module` and return {name: float32 [rows, width]} for `sweep_arrays`.

    Args:
        batches: Each is a tensor, a dict of keyword arguments, or a tuple or list whose first item is one
            of those, as a DataLoader yields (inputs, labels).
        layers: Names from `module.named_modules()`. Each must run once for a batch.
        pool: How an output with more than two axes becomes [batch, width]. "mean" averages
            [batch, tokens, width] over its tokens, honouring an `attention_mask`, and
            [batch, channels, height, ...] over space. "flatten" keeps every value. Or give a function.
    """
    known = dict(module.named_modules())
    layers = [layers] if isinstance(layers, str) else list(layers)
    for name in layers:
        if name not in known:
            raise LayerprobeError(
                f"No module is named {name!r}.{suggestion(name, known)} There are: {listing(known)}."
            )
    if pool not in ("mean", "flatten") and not callable(pool):
        raise LayerprobeError(f"pool must be 'mean', 'flatten' or a function, not {pool!r}.")
    if isinstance(getattr(batches, "sampler", None), torch.utils.data.RandomSampler):
        raise LayerprobeError(
            "These batches are shuffled, so the rows would not match your labels. Use shuffle=False."
        )
    device = next((weight.device for weight in module.parameters()), torch.device("cpu"))
    rows: dict[str, list[Tensor]] = {name: [] for name in layers}
    inputs: Any = None
    is_ambiguous = any(isinstance(part, nn.Conv1d) for part in module.modules())

    def record(name: str, _: nn.Module, __: tuple, output: Any) -> None:
        mask = inputs.get("attention_mask") if isinstance(inputs, dict) else None
        rows[name].append(_pooled(name, output, pool, mask, is_ambiguous).to("cpu", torch.float32, copy=True))

    with ExitStack() as undo, torch.no_grad():
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)
        module.eval()
        for name in rows:
            undo.enter_context(known[name].register_forward_hook(partial(record, name)))
        count = 0
        for count, batch in enumerate(batches, start=1):
            if isinstance(batch, tuple | list) and len(batch) > 2:
                raise LayerprobeError(
                    "A batch of several inputs must be a dict of the module's keyword arguments."
                )
            inputs = _on_device(batch[0] if isinstance(batch, tuple | list) else batch, device)
            module(**inputs) if isinstance(inputs, dict) else module(inputs)
            for name, parts in rows.items():
                if len(parts) != count:
                    raise LayerprobeError(
                        f"{name!r} ran {len(parts) - count + 1} times for one batch, so its rows would not match "
                        "the labels. Name a module that runs exactly once."
                    )
    if not count or not rows:
        raise LayerprobeError("Give at least one batch and one layer.")
    return {name: torch.cat(parts).numpy() for name, parts in rows.items()}


def _on_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Mapping):
        return {name: _on_device(value, device) for name, value in batch.items()}
    return torch.as_tensor(batch, device=device) if isinstance(batch, Tensor | np.ndarray) else batch


def _pooled(name: str, output: Any, pool: Pool, mask: Tensor | None, is_ambiguous: bool) -> Tensor:
    items = (
        output.values()
        if isinstance(output, Mapping)
        else output
        if isinstance(output, tuple | list)
        else [output]
    )
    states = next((item for item in items if isinstance(item, Tensor)), None)
    if states is None or states.ndim < 2:
        raise LayerprobeError(f"{name!r} does not return a tensor of shape [batch, ...].")
    states = states.float()
    if callable(pool):
        return pool(states)
    if pool == "flatten" or states.ndim == 2:
        return states.flatten(1)
    if states.ndim > 3:
        return states.flatten(2).mean(2)
    if is_ambiguous:
        raise LayerprobeError(
            f"This module has 1-D convolutions, so the output of {name!r}, {tuple(states.shape)}, could have time on "
            "either axis. Say which to average, like pool=lambda states: states.mean(2)."
        )
    if mask is None or mask.shape != states.shape[:2]:
        return states.mean(1)
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
