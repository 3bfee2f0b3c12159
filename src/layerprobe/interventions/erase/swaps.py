"""Giving each token another token's component of a property.

States stay among those that the model really produces, so the same swap for control labels needs no
rescaling, and a property is not failed for being stored large.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from layerprobe.interventions.edits import Eraser
from layerprobe.models.edit import Origins
from layerprobe.site import Site

_MOST_DONORS = 4000
_PIECES_OF_A_TEXT = 20
_DRAWS, _ROW_STRIDE = 65_537, 1021  # primes, so that the draws of nearby rows do not overlap


@dataclass(frozen=True, repr=False)
class Donors:
    """Held-out pieces that lend their components.

    Who lends to a token depends on its row and position alone. So the donor is the same at every site, for
    the real labels and each control, and however the texts are batched.
    """

    pieces: np.ndarray  # [donors] their numbers among the held-out pieces
    draws: Tensor  # [_DRAWS] random numbers
    text_starts: Tensor | None = None  # [texts + 1] where a whole text lends: its first place in `pieces`

    @classmethod
    def of_tokens(cls, usable: np.ndarray, source: np.random.Generator) -> Self:
        """Each token has a donor of its own, among the pieces numbered in `usable`."""
        return cls(source.permutation(usable)[:_MOST_DONORS], _draws(source))

    @classmethod
    def of_texts(cls, usable: np.ndarray, texts: np.ndarray, source: np.random.Generator) -> Self:
        """A text's tokens share one donor text, or their labels would average out. `texts` is [usable]."""
        whole = np.split(usable, np.flatnonzero(np.diff(texts)) + 1)
        chosen = [
            whole[index] for index in source.permutation(len(whole))[: _MOST_DONORS // _PIECES_OF_A_TEXT]
        ]
        thinned = [pieces[:: -(-len(pieces) // _PIECES_OF_A_TEXT)] for pieces in chosen]
        starts = np.cumsum([0, *map(len, thinned)])
        return cls(np.concatenate(thinned), _draws(source), torch.from_numpy(starts))

    def lending_to(self, origins: Origins) -> Tensor:
        """[tokens] places in `pieces`."""
        rows, positions = origins
        if self.text_starts is None:
            return self.draws[(rows * _ROW_STRIDE + positions) % _DRAWS] % len(self.pieces)
        text = self.draws[rows % _DRAWS] % (len(self.text_starts) - 1)
        start, later = self.text_starts[text], self.text_starts.diff()[text] - 1
        # [CLS] lends to [CLS] alone, and the other pieces take turns.
        return start + torch.where((positions > 0) & (later > 0), 1 + (positions - 1) % later.clamp(min=1), 0)


@dataclass(frozen=True, repr=False)
class Swap:
    """x -> x + shift(x) - shift(donor), where `shift` is what the eraser adds."""

    eraser: Eraser
    donors: Donors
    components: Tensor  # [donors, rank]

    @classmethod
    def of(cls, eraser: Eraser, donors: Donors, held_out: Tensor) -> Self:
        """`held_out` [pieces, width] are the states, at the eraser's site, that `donors` were drawn from."""
        return cls(eraser, donors, eraser.components(held_out[donors.pieces]))

    @property
    def site(self) -> Site:
        return self.eraser.site

    def edited(self, states: Tensor, origins: Origins) -> Tensor:
        lent = self.components[self.donors.lending_to(origins)].to(states.device)
        change = lent * self.eraser.editable(states) - self.eraser.components(states)
        return states + change @ self.eraser.write.to(states.device).T


def _draws(source: np.random.Generator) -> Tensor:
    return torch.from_numpy(source.integers(2**31, size=_DRAWS))
