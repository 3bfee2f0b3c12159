"""A forward pass that can pick up from any layer, so that an edit never recomputes what lies below it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerprobe.models.clone import replaced_method
from layerprobe.models.model import Model
from layerprobe.models.runner import without_cache
from layerprobe.models.sites import StopPass, Visitor, trial_ids, visiting


class Resumable:
    """One batch. Blocks below the starting layer are skipped; they must have run once before."""

    def __init__(self, model: Model, inputs: Mapping[str, Tensor], skip: bool = True) -> None:
        self.model, self.inputs, self.skip = model, {**inputs, **without_cache(model)}, skip
        self._extras: dict[int, tuple | None] = {}  # what each block returned besides its states

    def run(self, module: Any, visitors: Mapping[int, Visitor], start: int = 0) -> Any:
        """Call the trunk or the whole network. If `start` > 0, its visitor must supply the states."""
        with (
            torch.inference_mode(),
            self._skipping(start),
            visiting(self.model.trunk, self.model.sites, visitors),
        ):
            return module(**self.inputs)

    def states_at(self, layer: int, known: tuple[int, Tensor] | None = None) -> Tensor:
        """[batch, tokens, width] at `layer`, carrying on from a lower layer's states if they are known."""
        found: list[Tensor] = []

        def arrive(states: Tensor) -> None:
            found.append(states)
            raise StopPass

        visitors: dict[int, Visitor] = {layer: arrive} | (
            {known[0]: lambda _: known[1].clone()} if known else {}
        )
        with suppress(StopPass):
            self.run(self.model.trunk, visitors, known[0] if known else 0)
        return found[0]

    @contextmanager
    def _skipping(self, start: int) -> Iterator[None]:
        calls = 0

        def block(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            call, calls = calls, calls + 1
            if self.skip and call < start:
                states, extras = args[0] if args else kwargs["hidden_states"], self._extras[call]
                return states if extras is None else (states, *extras)
            output = forward(*args, **kwargs)
            self._extras.setdefault(call, None if isinstance(output, Tensor) else tuple(output[1:]))
            return output

        with ExitStack() as patches:
            for module in map(self.model.trunk.get_submodule, set(self.model.sites.blocks)):
                patches.enter_context(replaced_method(module, "forward", partial(block, module.forward)))
            yield


def can_skip_blocks(model: Model) -> bool:
    """False for an architecture whose blocks pass each other more than their outputs."""
    ids, depth = trial_ids(model.trunk), model.sites.depth
    trial = Resumable(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    expected, known = trial.states_at(depth), (depth - 1, trial.states_at(depth - 1))
    try:
        return torch.equal(trial.states_at(depth, known), expected)
    except (KeyError, TypeError, AttributeError, IndexError, RuntimeError):
        return False
