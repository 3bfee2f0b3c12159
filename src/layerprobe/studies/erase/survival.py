"""How much of a property a fresh probe still finds after erasure, on rows that the eraser never saw."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.evidence.scores import metric_of, plain_score
from layerprobe.interventions.edits import Eraser
from layerprobe.probes.design import ArrayFeatures, Design
from layerprobe.probes.kind import Training
from layerprobe.probes.linear import LinearProbe
from layerprobe.probes.ridge import RidgeProbe
from layerprobe.seeds import generator
from layerprobe.studies.editing.pieces import PieceStates


@dataclass(frozen=True)
class Survival:
    before: float
    after: float
    chance: float

    @property
    def share(self) -> float | None:
        """Of the probe's lead over chance."""
        lead = self.before - self.chance
        return float(np.clip((self.after - self.chance) / lead, 0, 1)) if lead > 0 else None


@dataclass(frozen=True, repr=False)
class SurvivalCheck:
    targets: Targets
    gold: np.ndarray  # [rows] class numbers, or [rows, outputs] values
    rule: str
    prior: float  # the penalty on the weights, against the summed loss
    seed: int
    device: torch.device

    def of(self, eraser: Eraser, held_out: PieceStates) -> Survival:
        """Each token is erased, as in the live model, and then read as the run's probe reads it."""
        erased = replace(held_out, states=eraser(held_out.states))
        before, chance = self._fresh_probe(*held_out.by_row(self.rule))
        after, _ = self._fresh_probe(*erased.by_row(self.rule))
        return Survival(before, after, chance)

    def _fresh_probe(self, rows: np.ndarray, states: Tensor) -> tuple[float, float]:
        """A probe's score and the trivial one's, trained on half of these rows and scored on the rest."""
        scoring = some_groups(self.targets, rows, 0.5, self.seed)
        design = Design(ArrayFeatures(states), np.flatnonzero(~scoring), self.device)
        known, truth = self.gold[rows[~scoring]], self.gold[rows[scoring]]
        labels, l2 = torch.from_numpy(known)[None], self.prior / design.count
        if self.targets.is_regression:
            (ridge,) = RidgeProbe(l2).fit(Training(design, labels))
            said, trivial = ridge(states[scoring]), known.mean(0)
        else:
            (linear,) = LinearProbe(l2).fit(Training(design, labels, int(known.max()) + 1))
            said, trivial = linear(states[scoring]).argmax(1), np.bincount(known).argmax()
        metric = metric_of(self.targets.is_regression, False)
        return plain_score(metric, truth, said.numpy()), plain_score(metric, truth, np.asarray(trivial))


def some_groups(targets: Targets, rows: np.ndarray, share: float, seed: int) -> np.ndarray:
    """[rows] True for whole groups that hold about this share of the rows."""
    units = targets.groups[rows]
    if len(rows) and np.unique(units, return_counts=True)[1].max() > len(rows) * share / 2:
        units = targets.sentences[rows]
    _, numbers, sizes = np.unique(units, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise LayerprobeError(
            "Too few texts are left to check the erasure on. Raise `--fit-words`, or add data."
        )
    order = generator(seed, "halves").permutation(len(sizes))
    count = np.clip(np.searchsorted(np.cumsum(sizes[order]), share * len(rows)), 1, len(sizes) - 1)
    return np.isin(numbers, order[:count])
