"""A forward pass that can pick up from any layer, so that an edit never recomputes what lies below it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from layerprobe.models.clone import replaced_method
from layerprobe.models.discovery.watching import input_of
from layerprobe.models.pretrained import Pretrained
from layerprobe.models.sites import StopPass, Visitor, visiting
from layerprobe.site import Site


def resumed_from(site: Site) -> Site:
    """The highest layer from which a pass still reaches the site: for a part, the one that its block reads."""
    return Site(site.layer if site.component == "residual" else site.layer - 1)


class Resumable:
    """One batch. Blocks below the starting layer are skipped; they must have run once before."""

    def __init__(self, model: Pretrained, inputs: Mapping[str, Tensor], skip: bool = True) -> None:
        self.model, self.inputs, self.skip = model, {**inputs, **model.without_cache}, skip
        self._extras: dict[int, tuple | None] = {}  # what each block returned besides its states

    def run(self, module: Any, visitors: Mapping[Site, Visitor], start: int = 0) -> Any:
        """Call the trunk or the whole network. If `start` > 0, that layer's visitor must supply the states."""
        if start and (Site(start) not in visitors or min(map(resumed_from, visitors)).layer < start):
            raise ValueError(f"a pass from layer {start} needs a visitor there, and none below")
        with (
            torch.inference_mode(),
            self._skipping(start),
            visiting(self.model.trunk, self.model.sites, visitors),
        ):
            return module(**self.inputs)

    def states_at(self, site: Site, known: tuple[Site, Tensor] | None = None) -> Tensor:
        """[batch, tokens, width] at the site, carrying on from the residual stream below it if that is known."""
        found: list[Tensor] = []

        def arrive(states: Tensor) -> None:
            found.append(states)
            raise StopPass

        start = Site(0)
        visitors: dict[Site, Visitor] = {site: arrive}
        if known:
            start, known_states = known
            if start.component != "residual":
                raise ValueError(f"a pass cannot carry on from {start.label}, only from a layer")
            if start in visitors:
                return known_states
            visitors[start] = lambda _: known_states.clone()
        with suppress(StopPass):
            self.run(self.model.trunk, visitors, start.layer)
        return found[0]

    @contextmanager
    def _skipping(self, start: int) -> Iterator[None]:
        calls = 0

        def block(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            call, calls = calls, calls + 1
            if self.skip and call < start:
                states, extras = input_of(args, kwargs), self._extras[call]
                return states if extras is None else (states, *extras)
            output = forward(*args, **kwargs)
            self._extras.setdefault(call, None if isinstance(output, Tensor) else tuple(output[1:]))
            return output

        with ExitStack() as patches:
            for module in map(self.model.trunk.get_submodule, set(self.model.sites.blocks)):
                patches.enter_context(replaced_method(module, "forward", partial(block, module.forward)))
            yield


def can_skip_blocks(model: Pretrained) -> bool:
    """False for an architecture in which any block gets more from those below it than their outputs."""
    if model.sites.holds_maps:  # visitors see only a map's mean
        return False
    layers = [Site(layer) for layer in range(model.sites.depth + 1)]
    trial = Resumable(model, model.trial_arguments())
    unbroken: dict[Site, Tensor] = {}

    def keep(layer: Site, states: Tensor) -> None:
        unbroken[layer] = states.clone()

    trial.run(model.trunk, {layer: partial(keep, layer) for layer in layers})
    try:
        return all(
            torch.equal(trial.states_at(above, (below, unbroken[below])), unbroken[above])
            for below, above in pairwise(layers)
        )
    except (KeyError, TypeError, AttributeError, IndexError, RuntimeError):
        return False
