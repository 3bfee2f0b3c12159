"""A torch module with named sites, and the one way to run it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor

from layerprobe.devices import is_out_of_memory
from layerprobe.errors import LayerprobeError, listing
from layerprobe.network.batches import Batch
from layerprobe.network.layout import Layout
from layerprobe.network.passes import Logits, Pass, Saved, StopPass, Visitor, resumed_from, skipping, visiting
from layerprobe.results.provenance import ModelRecord
from layerprobe.site import Component, Site


@dataclass(frozen=True, eq=False, repr=False)
class Network(ABC):
    """A torch module with named sites. Every pass that layerprobe makes through it is a call of `run`."""

    least_tokens: ClassVar[int] = 0  # what an input counts as, when batches and shards are sized

    name: str
    layout: Layout

    @property
    def sites(self) -> Layout:
        return self.layout

    @property
    def network(self) -> Any:
        return self.module  # type: ignore[attr-defined]

    @cached_property
    @abstractmethod
    def trunk(self) -> Any:
        """The torch module that holds the sites."""

    @property
    @abstractmethod
    def dtype(self) -> str:
        """The precision that it runs in."""

    @property
    @abstractmethod
    def max_tokens(self) -> int | None:
        """The longest input; None when there is no limit."""

    @property
    @abstractmethod
    def computation(self) -> str:
        """Changes whenever the states of a given input could: the store's key for this network."""

    @abstractmethod
    def record(self) -> ModelRecord:
        """What a run remembers of it."""

    @abstractmethod
    def batches(
        self, sequences: Sequence[list[int]], members: list[int], batch_tokens: int, packs: bool
    ) -> Iterator[Batch]:
        """Lay out the chosen sequences as forward passes. With `packs`, several may share a row."""

    @abstractmethod
    def arguments(self, batch: Batch) -> dict[str, Any]:
        """The keywords that the trunk is called with."""

    @abstractmethod
    def describe(self, sequence: list[int]) -> str:
        """Names an input in a message."""

    @abstractmethod
    def trial_inputs(self) -> list[dict[str, Any]]:
        """The trunk's keywords for a few small fixed batches."""

    @abstractmethod
    def _logits(self, inputs: Mapping[str, Any], wanted: Logits) -> Tensor:
        """Call the whole module, head and all."""

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        read: Iterable[Site] = (),
        edits: Mapping[Site, Visitor] | None = None,
        start: Saved | None = None,
        logits: Logits | None = None,
        with_gradients: bool = False,
    ) -> Pass:
        """One forward pass. Unless `logits` are wanted, it stops as soon as every site has been read.

        Args:
            inputs: What `arguments` makes of a batch.
            read: The sites whose states are kept.
            edits: For each site, a function from its states to those that replace them.
            start: What an earlier pass saved, so that the blocks below need not run. See `can_resume`.
        """
        done, read, edits = Pass(), set(read), edits or {}
        sites = {*read, *edits, *([Site(start.layer)] if start else [])}
        if start and min(map(resumed_from, sites)) < start.layer:
            raise ValueError(f"a pass from layer {start.layer} reaches no site below it")

        def visit(site: Site, given: Tensor) -> Tensor | None:
            # States are copied on the way in and out, since a block may go on to change them in place.
            is_start = start is not None and site == Site(start.layer)
            states = start.states.to(given.device, copy=True) if start and is_start else given
            if site in edits and (edited := edits[site](states)) is not None:
                states = edited
            if site in read:
                done.states[site] = states.clone()
                if logits is None and len(done.states) == len(read):
                    raise StopPass
            return None if states is given else states

        with (
            torch.inference_mode(not with_gradients),
            skipping([self.trunk.get_submodule(name) for name in self.layout.blocks], start, done),
            visiting(self.trunk, self.layout, {site: partial(visit, site) for site in sites}),
            suppress(StopPass),
        ):
            if logits is None:
                self.trunk(**inputs)
            else:
                done.logits = self._logits(inputs, logits).float()
        return done

    @cached_property
    def can_resume(self) -> bool:
        """False for an architecture in which any block gets more from those below it than their outputs."""
        return (
            not self.layout.holds_maps and self.resuming_fault(self) is None
        )  # of a map, only the mean is saved

    def resuming_fault(
        self,
        twin: "Network",
        tolerance: float = 0,
        holding: Callable[[int], AbstractContextManager] = nullcontext,
    ) -> str | None:
        """Why `twin`, run a block at a time, does not give this network's states; None if it does.

        The batches take turns, so that anything which a block leaves behind for the next is overwritten.
        """
        batches, layers = self.trial_inputs(), [Site(layer) for layer in range(1, self.layout.depth + 1)]
        unbroken = [self.run(inputs, read=layers).states for inputs in batches]
        starts: list[Saved | None] = [None] * len(batches)
        for site in layers:
            try:
                with holding(site.layer):
                    passes = [
                        twin.run(one, read=[site], start=at) for one, at in zip(batches, starts, strict=True)
                    ]
            except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                return f"block {site.layer} fails without those before it: {type(error).__name__}"
            starts = [done.saved(site.layer) for done in passes]
            for done, expected in zip(passes, unbroken, strict=True):
                found, plain = done.states[site].float(), expected[site].float()
                is_same = (found - plain).norm(dim=-1) <= tolerance * plain.norm(dim=-1)
                # A model that gives NaN by both paths passes here, and is reported with the text that shows it.
                if not (is_same | ~plain.isfinite().all(-1)).all():
                    return f"layer {site.layer} comes out differently"
        return None

    def with_trunk(self, trunk: Any) -> Self:
        """To read sites through a faster clone of the trunk. What was proved of this network holds for it."""
        faster = copy.copy(self)
        vars(faster).update(trunk=trunk, batches=self.batches)
        return faster

    def width(self, site: Site) -> int:
        return self.layout.width(site)

    def choose_layers(self, layers: Iterable[int] | None) -> tuple[int, ...]:
        """The requested layers, checked; all of them by default."""
        depth = self.layout.depth
        chosen = tuple(range(depth + 1) if layers is None else layers)
        if missing := [layer for layer in chosen if not 0 <= layer <= depth]:
            raise LayerprobeError(
                f"{self.name} has layers 0 to {depth}, so there is no layer {listing(missing)}. "
                "Choose others with `--layers`."
            )
        return chosen

    def choose_sites(self, layers: Iterable[int] | None, site: str) -> tuple[Site, ...]:
        """The sites that `--layers` and `--site` ask for, checked; by default, at every layer that has them."""
        component = cast(Component, "head" if site == "heads" else site)
        possible = self.layout.layers_with(component)
        if layers is None:
            layers = possible or [1]  # where no block has the part, the first one says why
        chosen = self.choose_layers(layers)
        try:
            return tuple(found for layer in chosen for found in self.layout.sites_at(layer, component))
        except LayerprobeError as error:
            remedy = (
                f"Choose `--layers` from {listing(possible)}." if possible else "Choose another `--site`."
            )
            raise LayerprobeError(f"Cannot read `--site {site}` in {self.name}. {error} {remedy}") from error
