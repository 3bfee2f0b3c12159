"""What every intervention is made of: a change to the states of some tokens at one site."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from layerprobe.models.batches import Batch
from layerprobe.site import Site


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
        changed, places = states.clone(), tuple(self.mask.nonzero().to(states.device).T)
        some = states[places].float()
        for edit in edits:
            some = edit.edited(some, self.origins)
        changed[places] = some.to(states.dtype)
        return changed

    def editors(self, intervention: Intervention) -> dict[Site, Callable[[Tensor], Tensor | None]]:
        """The intervention as a pass takes it."""
        return {site: partial(self.apply, edits) for site, edits in by_site(intervention).items()}


def by_site(intervention: Intervention) -> dict[Site, list[Edit]]:
    edits: dict[Site, list[Edit]] = {}
    for edit in intervention:
        edits.setdefault(edit.site, []).append(edit)
    return edits
