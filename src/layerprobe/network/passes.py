"""A forward pass: what it is asked for and gives, the hooks that read and edit every site, and skipping blocks.

Layer k is the input of block k+1, and the last layer is whatever module yields the model's final hidden
state. The parts of layer k are those of block k.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from layerprobe.devices import sent
from layerprobe.network.batches import Batch, hiding_inner_padding
from layerprobe.network.clone import replaced_method
from layerprobe.network.layout import Layout, whole_of
from layerprobe.network.recording import input_of, state_of
from layerprobe.site import Site

Extras = tuple | None
"""What a block returns besides its states, such as T5's position bias; None if it returns them bare."""

Visitor = Callable[[Tensor], Tensor | None]
"""Gets a site's states [batch, tokens, width]; returns replacements, or None.

It must not edit them in place, and must copy what it keeps, since the block may go on to change them.
"""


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


class StopPass(Exception):
    """Raised by a visitor that has all it needs, to spare the layers above."""


@contextmanager
def visiting(
    trunk: nn.Module, layout: Layout, visitors: Mapping[Site, Visitor], *, first: bool = False
) -> Iterator[None]:
    """Call each site's visitor in every forward pass.

    Visitors run after the hooks that are already there, and see their edits. With `first` they run before
    those hooks, which then see the visitors' edits.
    """
    joined = _joining_heads(layout, visitors)
    if layout.holds_maps:
        joined = {site: partial(_visit_mean, visitor) for site, visitor in joined.items()}
    with ExitStack() as hooks:
        if layout.pads_inside:
            joined = hooks.enter_context(hiding_inner_padding(trunk, joined))
        own = threading.local()  # threads that call one model each count their own blocks

        def step(method: Callable[..., Any], *bound: Any) -> Callable[..., Any]:
            def hook(*call: Any) -> Any:
                if (
                    len(call) < 3
                ):  # torch gives no keywords to a hook that another thread is adding or removing
                    return None
                if not hasattr(own, "visit"):
                    own.visit = _Visit(joined, layout.depth)
                return method(own.visit, *bound, *call)

            return hook

        def before(name: str, hook: Callable[..., Any]) -> None:
            module = trunk.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=first))

        def after(name: str, hook: Callable[..., Any]) -> None:
            hooks.enter_context(trunk.get_submodule(name).register_forward_hook(hook, prepend=first))

        before(layout.owner, step(_Visit.restart))
        for name in set(layout.blocks):
            before(name, step(_Visit.before_block))
        for site in joined:
            if site == Site(layout.depth):
                after(layout.final, step(_Visit.after_final))
            elif site.component != "residual":
                part = layout.part(site)
                if part.is_input:
                    before(part.module, step(_Visit.before_part, site))
                else:
                    after(part.module, step(_Visit.after_part, site))
        yield


class _Visit:
    """The hooks of one `visiting`. They count the blocks' calls, since one module may serve every layer."""

    def __init__(self, visitors: Mapping[Site, Visitor], depth: int) -> None:
        self._visitors, self._depth = visitors, depth
        self._block = 0  # the number of the one that is running, from 1
        self._grid = torch.Size()  # batch and tokens, which some blocks flatten inside

    def restart(self, *_: Any) -> None:
        self._block = 0

    def before_block(self, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        states, visitor = input_of(args, kwargs), self._visitors.get(Site(self._block))
        self._block, self._grid = self._block + 1, states.shape[:2]
        return _with_input(args, kwargs, visitor(states) if visitor else None)

    def after_final(self, _: nn.Module, __: tuple, output: Any) -> Any:
        if self._block != self._depth:
            return None
        return _with_output(output, self._visitors[Site(self._depth)](state_of(output)))

    def before_part(self, site: Site, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        return _with_input(args, kwargs, self._visit_part(site, input_of(args, kwargs)))

    def after_part(self, site: Site, _: nn.Module, __: tuple, output: Any) -> Any:
        return _with_output(output, self._visit_part(site, state_of(output)))

    def _visit_part(self, site: Site, states: Tensor) -> Tensor | None:
        if self._block != site.layer:
            return None
        edited = self._visitors[site](states.reshape(*self._grid, -1))
        # A copy, since Falcon adds to its MLP's output in place, and the visitor may use the tensor again.
        return None if edited is None else edited.reshape(states.shape).clone()


def _joining_heads(layout: Layout, visitors: Mapping[Site, Visitor]) -> dict[Site, Visitor]:
    """The same visitors, checked, with one for all the heads of a layer."""
    joined: dict[Site, Visitor] = {}
    heads: dict[Site, list[tuple[slice, Visitor]]] = defaultdict(list)
    for site, visitor in visitors.items():
        width = layout.width(site)
        if site.component == "head":
            start = (site.index or 0) * width
            heads[whole_of(site)].append((slice(start, start + width), visitor))
        else:
            joined[whole_of(site)] = visitor
    return joined | {site: partial(_visit_columns, own) for site, own in heads.items()}


def _visit_columns(visitors: list[tuple[slice, Visitor]], states: Tensor) -> Tensor | None:
    edited = None
    for columns, visitor in visitors:
        replacement = visitor(states[..., columns])
        if replacement is not None:
            edited = states.clone() if edited is None else edited
            edited[..., columns] = replacement
    return edited


def _visit_mean(visitor: Visitor, maps: Tensor) -> Tensor | None:
    """A feature map is shown as one token, its mean over space. A change to that moves every place alike."""
    mean = maps.mean((2, 3))
    edited = visitor(mean[:, None])
    return None if edited is None else maps + (edited[:, 0] - mean)[:, :, None, None]


def _with_input(args: tuple, kwargs: dict, states: Tensor | None) -> tuple[tuple, dict] | None:
    if states is None:
        return None
    return ((states, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": states})


def _with_output(output: Any, states: Tensor | None) -> Any:
    if states is None or isinstance(output, Tensor):
        return states
    return type(output)([states, *output[1:]])


class Origins(NamedTuple):
    """Whose states an edit is given. Each tensor is [tokens], on the CPU."""

    rows: Tensor  # the number of the token's text; on a live model, texts are counted as they come
    positions: Tensor  # the token's place in that text, from 0


class Edit(Protocol):
    """States in, states out."""

    @property
    def site(self) -> Site: ...

    def edited(self, states: Tensor, origins: Origins) -> Tensor:
        """What replaces float32 `states` [tokens, width], which must not be changed in place."""


Intervention = Sequence[Edit]
"""Edits that apply in the same pass. Those at one site apply in order."""


@dataclass(frozen=True)
class ChosenTokens:
    """The tokens of one forward pass that edits touch."""

    mask: Tensor  # [batch, tokens]
    origins: Origins  # of those that the mask holds, in its order

    @classmethod
    def of(
        cls, batch: Batch, rows: Sequence[int], positions: Sequence[list[int]], *, spare_first: bool
    ) -> Self:
        """For a right-padded batch, given each member's row and the positions to edit in it."""
        mask = torch.zeros_like(batch.ids, dtype=torch.bool)
        for member, some in enumerate(positions):
            mask[member, np.array(some, dtype=int)] = True
        if spare_first:
            mask[:, 0] = False
        members, columns = mask.nonzero().T
        return cls(mask, Origins(torch.tensor(rows)[members], columns))

    def apply(self, edits: Intervention, states: Tensor) -> Tensor:
        """A copy of `states` [batch, tokens, width] after edits at their site."""
        # Indexing a GPU's states with the mask itself would make the host wait for it.
        changed, places = states.clone(), tuple(sent(self.mask.nonzero(), states.device).T)
        some = states[places].float()
        for edit in edits:
            some = edit.edited(some, self.origins)
        changed[places] = some.to(states.dtype)
        return changed

    def editors(self, intervention: Intervention) -> dict[Site, Callable[[Tensor], Tensor | None]]:
        """The intervention as a pass takes it."""
        return {site: partial(self.apply, edits) for site, edits in by_site(intervention).items()}


def at_every_position(edits: Intervention) -> Visitor:
    """For the calls that someone else makes. Their inputs are counted as they come."""
    seen = 0

    def visit(states: Tensor) -> Tensor:
        nonlocal seen
        mask = torch.ones(states.shape[:2], dtype=torch.bool)
        rows, positions = mask.nonzero().T
        chosen = ChosenTokens(mask, Origins(seen + rows, positions))
        seen += len(states)
        return chosen.apply(edits, states)

    return visit


def by_site(intervention: Intervention) -> dict[Site, list[Edit]]:
    edits: dict[Site, list[Edit]] = {}
    for edit in intervention:
        edits.setdefault(edit.site, []).append(edit)
    return edits
