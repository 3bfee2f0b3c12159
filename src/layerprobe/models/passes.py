"""What a forward pass is asked for, what it gives, and how it picks up where another left off."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor, nn

from layerprobe.models.clone import replaced_method
from layerprobe.models.discovery.watching import input_of
from layerprobe.site import Site

Extras = tuple | None
"""What a block returns besides its states, such as T5's position bias; None if it returns them bare."""


class Logits(NamedTuple):
    """Which of the network's outputs are wanted. By default all, in the shape that it gives them."""

    places: Tensor | None = None  # tokens, counted through the batch; the outputs are then [places, columns]
    columns: Tensor | None = None


@dataclass(frozen=True, repr=False)
class Saved:
    """All that a pass needs to start at a layer."""

    layer: int
    states: Tensor  # [batch, tokens, width]
    extras: tuple[Extras, ...]  # for each block below; only the last one's have values

    def with_states(self, states: Tensor) -> "Saved":
        """For other rows or tokens, which the extras' values would not fit."""
        return Saved(self.layer, states, tuple(map(_blank, self.extras)))


@dataclass(repr=False)
class Pass:
    """What one forward pass gave."""

    states: dict[Site, Tensor] = field(default_factory=dict)  # [batch, tokens, width], after any edit there
    logits: Tensor = field(init=False)  # in float32, if they were asked for
    extras: list[Extras] = field(default_factory=list)  # for each block that ran or was skipped

    def saved(self, layer: int) -> Saved:
        """For a layer that was read."""
        below = self.extras[:layer]
        return Saved(layer, self.states[Site(layer)], (*map(_blank, below[:-1]), *below[-1:]))


def resumed_from(site: Site) -> int:
    """The highest layer from which a pass still reaches the site: for a part, the one that its block reads."""
    return site.layer if site.component == "residual" else site.layer - 1


@contextmanager
def skipping(blocks: Sequence[nn.Module], start: Saved | None, done: Pass) -> Iterator[None]:
    """The blocks below `start` hand on their input, and each block's extras are noted in `done`.

    The network itself still runs around them, so that masks and positions are the architecture's own.
    """
    skipped, calls = start.extras if start else (), count()

    def block(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (number := next(calls)) < len(skipped):
            states, extras = input_of(args, kwargs), skipped[number]
            output = states if extras is None else (states, *extras)
        else:
            output = forward(*args, **kwargs)
        if done.extras and Site(number) not in done.states:  # attention weights would pile up
            done.extras[-1] = _blank(done.extras[-1])
        done.extras.append(None if isinstance(output, Tensor) else tuple(output[1:]))
        return output

    with ExitStack() as patches:
        for module in set(blocks):  # ALBERT repeats one
            patches.enter_context(replaced_method(module, "forward", partial(block, module.forward)))
        yield


def _blank(extras: Extras) -> Extras:
    return extras and (None,) * len(extras)
