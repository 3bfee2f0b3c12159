"""Token states from a pass that goes block by block, and that can be edited on the way up."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from layerprobe.activations.sources import StateSource
from layerprobe.models.edit import ChosenTokens, Edit, visitors_for
from layerprobe.models.fast.resuming import Resumable, can_skip_blocks, resumed_from
from layerprobe.models.pretrained import Pretrained
from layerprobe.models.runner import default_batch_tokens
from layerprobe.models.sites import StopPass
from layerprobe.probes.design import ArrayFeatures
from layerprobe.site import Site


@dataclass
class _Batch:
    passes: Resumable
    tokens: Tensor  # [its pieces] their indices in the flattened batch
    pieces: Tensor  # [its pieces] their numbers in the walk
    editable: ChosenTokens
    residual: Tensor | None = None  # [texts, length, width] at the layer that the walk has reached


class Walk(StateSource):
    """A row is one piece of one text, in the texts' order. Only the current layer is held.

    `sites` are of one component, and must be asked for from the input upward.
    """

    def __init__(
        self, model: Pretrained, sequences: list[list[int]], positions: list[list[int]], sites: Sequence[Site]
    ) -> None:
        """`positions` has, for each sequence, those of its pieces."""
        self.sites, self._model = tuple(sites), model
        firsts, skip = np.cumsum([0, *map(len, positions)]), can_skip_blocks(model)
        members = list(range(len(sequences)))
        self._batches = []
        for batch in model.batches(sequences, members, default_batch_tokens(model), packs=False):
            own = [positions[member] for member in batch.members]
            tokens = np.concatenate([place[some] for place, some in zip(batch.places, own, strict=True)])
            pieces = np.concatenate([np.arange(firsts[m], firsts[m + 1]) for m in batch.members])
            passes = Resumable(model, model.arguments(batch), skip)
            editable = ChosenTokens.of(batch, batch.members, own, spare_first=model.sites.causal)
            self._batches.append(_Batch(passes, torch.from_numpy(tokens), torch.from_numpy(pieces), editable))
        self._order = torch.cat([batch.pieces for batch in self._batches]).argsort()
        self._layer = 0
        self._edits: list[Edit] = []  # those that the held states have yet to pass through
        self._read: dict[Site, Tensor] = {}

    def features(self, site: Site) -> ArrayFeatures:
        return ArrayFeatures(self.states(site))

    def states(self, site: Site) -> Tensor:
        """Float32 [pieces, width], before any edit at this site."""
        if site not in self._read:
            self._rise_to([other for other in self.sites if other.layer == site.layer])
        return self._read[site]

    def edit(self, edit: Edit) -> None:
        """Change the pieces at the site just read, for the layers above to see."""
        self._edits.append(edit)

    def _rise_to(self, sites: list[Site]) -> None:
        """Read sites of one layer, such as its heads, in one pass."""
        base = resumed_from(sites[0])
        if base.layer < self._layer:
            raise ValueError(f"The walk has passed {sites[0].label}.")
        carries_on = not self._model.sites.holds_maps  # from a map's mean it cannot, and so starts again
        parts: dict[Site, list[Tensor]] = {site: [] for site in sites}
        for batch in self._batches:
            found = self._pass(batch, {base, *sites})
            batch.residual = found[base] if carries_on else None
            for site in sites:
                parts[site].append(found[site].flatten(0, 1)[batch.tokens].float())
        if carries_on:
            self._layer, self._edits = base.layer, []
        self._read = {site: torch.cat(some)[self._order] for site, some in parts.items()}

    def _pass(self, batch: _Batch, wanted: set[Site]) -> dict[Site, Tensor]:
        found: dict[Site, Tensor] = {}

        def keep(site: Site, earlier: Callable[[Tensor], Tensor] | None, states: Tensor) -> Tensor:
            states = states if earlier is None else earlier(states)
            found[site] = states.to("cpu", copy=True)
            if len(found) == len(wanted):
                raise StopPass
            return states

        known = None if batch.residual is None else (self._layer, batch.residual.to(self._model.device))
        visitors = visitors_for(self._edits, batch.editable, known)
        visitors |= {site: partial(keep, site, visitors.get(site)) for site in wanted}
        with suppress(StopPass):
            batch.passes.run(self._model.trunk, visitors, self._layer)
        return found
