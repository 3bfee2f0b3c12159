"""The labelled pieces of a sample of texts, carried up through the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerprobe.activations.pooling import Pool
from layerprobe.activations.walk import Walk
from layerprobe.interventions.samples import LabelledText, within
from layerprobe.models.pretrained import Pretrained
from layerprobe.site import Site

_OUTLIER_FACTOR = 5
_USUAL_SHARE_IN_A_PART = 0.99


@dataclass(frozen=True, repr=False)
class PieceStates:
    """The pieces at one site that are neither a causal model's first token nor of outlying norm."""

    states: Tensor  # [pieces, width]
    rows: np.ndarray  # [pieces] the labelled row of each
    pooled: np.ndarray  # [pieces] whether the run's rule reads it
    norm_limit: float
    outliers: int  # how many were left out

    def by_row(self, rule: str) -> tuple[np.ndarray, Tensor]:
        """The rows that have a piece, and their states [rows, width] as the run's probe reads them."""
        rows, slots = np.unique(self.rows[self.pooled], return_inverse=True)
        pool = Pool(len(rows), self.states.shape[1], rule)
        pool.add(self.states[self.pooled], torch.from_numpy(slots))
        return rows, pool.finish()


class LabelledWalk:
    """A walk over the first texts that fit a budget of words. Its arrays are [pieces]."""

    def __init__(
        self, model: Pretrained, texts: Iterator[LabelledText], words: int, sites: Sequence[Site]
    ) -> None:
        chosen = within(words, ((text, text.words) for text in texts))
        positions = [[piece.position for piece in text.pieces] for text in chosen]
        self.source = Walk(model, [text.ids for text in chosen], positions, sites)
        places, self.rows, pooled = np.array([piece for text in chosen for piece in text.pieces]).T
        self.is_sink = (places == 0) & model.sites.causal
        self._pooled = pooled.astype(bool)

    def usual_at(self, site: Site, norm_limit: float | None = None) -> PieceStates:
        """By default, the limit is set from these pieces."""
        states = self.source.states(site)
        norms = states.norm(dim=1)
        limit = self._norm_limit(site, norms) if norm_limit is None else norm_limit
        usual = (norms <= limit).numpy() & ~self.is_sink
        return PieceStates(states[usual], self.rows[usual], self._pooled[usual], limit, int((~usual).sum()))

    def _norm_limit(self, site: Site, norms: Tensor) -> float:
        if site.component == "residual" or self.is_sink.all():
            usual = float(norms.median())
        else:  # a head or an MLP may be silent at most tokens, and the others are then the ones that matter
            usual = float(np.quantile(norms.numpy()[~self.is_sink], _USUAL_SHARE_IN_A_PART))
        # The tokens that the probe read are no outliers for being large, as those that end a turn may all be.
        read = norms[self._pooled & ~self.is_sink]
        return _OUTLIER_FACTOR * max(usual, float(read.median()) if len(read) else 0)
