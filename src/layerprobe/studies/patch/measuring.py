"""Fitting each method's directions and running its swaps, beside their controls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from layerprobe.interventions.patch.das import control_task, das_directions
from layerprobe.interventions.patch.directions import FITS, fitted_directions, random_directions
from layerprobe.interventions.patch.effects import Interchange, swap_effects
from layerprobe.interventions.patch.passes import Engine
from layerprobe.interventions.patch.questions import EncodedPairs
from layerprobe.settings.patch import PatchSettings
from layerprobe.site import Site
from layerprobe.studies.patch.folds import Folds


@dataclass(frozen=True, repr=False)
class Effects:
    """One method's effects on each pair. Each is [cells, pairs], or [pairs] once a cell is chosen."""

    own: np.ndarray
    random: np.ndarray | None = None
    control: np.ndarray | None = None

    def at(self, cells: int | np.ndarray) -> "Effects":
        """One cell for all the pairs, or one for each."""
        place = (cells, np.arange(self.own.shape[1]))
        random, control = (None if some is None else some[place] for some in (self.random, self.control))
        return Effects(self.own[place], random, control)


@dataclass(frozen=True, repr=False)
class Measurements:
    cells: list[tuple[Site, int]]  # each with the number of its region among those that were patched
    present: np.ndarray  # [cells, pairs] where both sides have words
    draws: np.ndarray  # [pairs] the random direction that each was dealt
    effects: dict[str, Effects]  # by method


@dataclass(frozen=True, repr=False)
class SwapMeasurer:
    engine: Engine
    trainer: Engine  # the same model without the kernels that have no gradients
    pairs: EncodedPairs
    states: Mapping[Site, Tensor]
    folds: Folds
    settings: PatchSettings

    def measure(self, methods: Sequence[str], control_tokens: list[int]) -> Measurements:
        """The whole state, and each of these directions."""
        draws, random_sides = self._deal_random_directions()
        random = {
            site: random_directions((self.settings.draws, *found.shape[1:]), self.settings.seed, site.key)
            for site, found in self.states.items()
        }
        swaps = {("whole", "own"): Interchange()}
        for method in methods:
            swaps[method, "own"] = self._fitted_swap(method, self.pairs, "Training DAS")
            swaps[method, "random"] = replace(swaps[method, "own"], random=random, draws=random_sides)
        found = swap_effects(self.engine, self.pairs, self.states, swaps, "Patching")
        if "das" in methods:
            task = control_task(self.pairs, control_tokens)
            swaps = {("das", "control"): self._fitted_swap("das", task, "Training DAS's control")}
            found |= swap_effects(self.engine, task, self.states, swaps, "Patching the control task")
        return self._by_cell(found, draws)

    def _deal_random_directions(self) -> tuple[np.ndarray, np.ndarray]:
        """The draw of each pair, and of each side. A pair is run in one of its two directions, and -1 marks the other.

        So all the draws together cost half of what one method does.
        """
        turns = np.argsort(np.argsort(self.folds.groups, kind="stable"))
        draws, sides = turns % self.settings.draws, np.full(2 * len(turns), -1)
        sides[2 * np.arange(len(turns)) + (turns // self.settings.draws + draws) % 2] = draws
        return draws, sides

    def _fitted_swap(self, method: str, task: EncodedPairs, description: str) -> Interchange:
        training, settings = self.folds.training, self.settings
        if method == "das":
            directions = das_directions(
                self.trainer, task, self.states, training, settings.das_steps, settings.seed, description
            )
        else:
            directions = {
                site: fitted_directions(FITS[method], found, task.present, training)
                for site, found in self.states.items()
            }
        return Interchange(directions, self.folds.rounds.repeat(2))

    def _by_cell(
        self, found: Mapping[tuple[str, str], Mapping[Site, np.ndarray]], draws: np.ndarray
    ) -> Measurements:
        present, layout = self.pairs.present, self.engine.model.sites
        places = [
            (whole, site, int(region))
            for whole in self.states
            for site in layout.sites_at(whole.layer, whole.component)
            for region in np.flatnonzero(present.any(0))
        ]
        by_method: dict[str, dict[str, np.ndarray]] = {}
        for (method, kind), by_site in found.items():
            sides = np.stack([by_site[whole][:, region, site.index or 0] for whole, site, region in places])
            sides_run = 1 if kind == "random" else 2
            by_method.setdefault(method, {})[kind] = (sides[:, 0::2] + sides[:, 1::2]) / sides_run
        return Measurements(
            [(site, region) for _, site, region in places],
            present.T[[region for _, _, region in places]],
            draws,
            {method: Effects(**kinds) for method, kinds in by_method.items()},
        )
