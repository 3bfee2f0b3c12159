"""Running each method's swaps beside their controls, fold by fold, once the pairs are turned the same way.

A round holds out two folds and fits directions on all the others. Each of the two is the other's dev set.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from layerprobe.data.counterfactuals import Counterfactual
from layerprobe.questions.patch.directions import das_directions, fitted_directions
from layerprobe.questions.patch.effects import (
    Interchange,
    random_directions,
    swap_effects,
    unedited_odds,
)
from layerprobe.questions.patch.encoding import EncodedPairs
from layerprobe.questions.patch.passes import Engine
from layerprobe.questions.patch.settings import PatchSettings
from layerprobe.seeds import stable_hash
from layerprobe.site import Site

_MOST_REFERENCES = 8
# Two classes give about 1. Three or more give at most a half, as do two properties in one file.
_LEAST_TRANSFER = 0.6
_CLEAR_LEAN = 0.25  # of the usual one; pairs that lean the other way by less stay as they were written

_MOST_ROUNDS = 3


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
class Folds:
    groups: np.ndarray  # [pairs] numbered in a seeded order
    round_count: int

    @classmethod
    def of(cls, groups: Sequence[str], seed: int) -> "Folds":
        shuffled = sorted(set(groups), key=lambda group: stable_hash(seed, "folds", group))
        numbers = {group: number for number, group in enumerate(shuffled)}
        rounds = _MOST_ROUNDS if len(shuffled) >= 2 * _MOST_ROUNDS else min(2, len(shuffled))
        return cls(np.array([numbers[group] for group in groups]), rounds)

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    @property
    def count(self) -> int:
        return min(2 * self.round_count, self.group_count)

    @property
    def tested_in(self) -> np.ndarray:
        """[pairs] each pair's fold."""
        return self.groups % (2 * self.round_count)

    @property
    def rounds(self) -> np.ndarray:
        """[pairs] the round that holds each pair out."""
        return self.groups % self.round_count

    @property
    def training(self) -> np.ndarray:
        """[rounds, pairs]"""
        return self.rounds != np.arange(self.round_count)[:, None]

    def training_apart(self, texts: Sequence[Sequence[int]]) -> np.ndarray:
        """[rounds, pairs] without those that share a text with a held-out pair, given each side's tokens."""
        numbers: dict[tuple[int, ...], int] = {}
        sides = np.reshape([numbers.setdefault(tuple(text), len(numbers)) for text in texts], (-1, 2))
        return np.stack([~np.isin(sides, sides[~training]).any(1) for training in self.training])

    def split(self, fold: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which pairs are train, dev and test. Under four groups, some folds have no dev pairs."""
        train, test = self.training[fold % self.round_count], self.tested_in == fold
        return train, ~train & ~test, test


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
            task = self.pairs.asked(control_tokens[:1], control_tokens[1:])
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
        training, settings = self.folds.training_apart(task.texts), self.settings
        if method == "das":
            directions = das_directions(
                self.trainer, task, self.states, training, settings.das_steps, settings.seed, description
            )
        else:
            directions = {
                site: fitted_directions(method, found, task.present, training)
                for site, found in self.states.items()
            }
        return Interchange(directions, self.folds.rounds.repeat(2))

    def _by_cell(
        self, found: Mapping[tuple[str, str], Mapping[Site, np.ndarray]], draws: np.ndarray
    ) -> Measurements:
        present, layout = self.pairs.present, self.engine.model.layout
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


def pairs_to_turn(
    engine: Engine, pairs: EncodedPairs, written: Sequence[Counterfactual]
) -> np.ndarray | None:
    """[pairs] those whose base is of the sources' class, or None if the pairs are not two classes.

    Pairs with the same two continuations are of one kind, and are set alike by those. Two kinds are of the same
    classes if the texts of one also move the unedited odds of the other's continuations: “dog” to “dogs” does so
    for any verb, and “France” to “Italy” for no other two capitals. No swap is looked at.
    """
    continuations = [(pair.base.continuation, pair.source.continuation) for pair in written]
    kinds = np.unique([repr(sorted(two)) for two in continuations], return_inverse=True)[1]
    turn = np.array([base > source for base, source in continuations])
    if kinds.any():
        is_mostly_turned = np.bincount(kinds, turn) > np.bincount(kinds) / 2
        turn ^= is_mostly_turned[kinds]  # so each kind stays as it is mostly written
        opposed = _opposed_kinds(engine, pairs.turned(turn), kinds)
        if opposed is None:
            return None
        turn ^= opposed[kinds]
    return ~turn if (turn.mean(), turn[0]) > (0.5, False) else turn


def _opposed_kinds(engine: Engine, pairs: EncodedPairs, kinds: np.ndarray) -> np.ndarray | None:
    """[kinds] those that run against the rest, given each pair's kind [pairs]."""
    references, weights = _references(engine, pairs, kinds)
    asked = (pairs.asked(*pairs.continuations(reference)).questions for reference in references)
    gaps = np.stack([unedited_odds(engine, questions).reshape(-1, 2).sum(1) for questions in asked], 1)
    sizes = np.bincount(kinds)
    by_kind = np.stack([np.bincount(kinds, gap) / sizes for gap in gaps.T], 1)  # [kinds, references]
    leans = by_kind @ np.linalg.svd(by_kind[kinds], full_matrices=False).Vh[0]
    leans *= 1 if sizes @ np.sign(leans) >= 0 else -1
    opposed = leans < -_CLEAR_LEAN * np.abs(leans[kinds]).mean()
    signs, own = np.where(opposed, -1, 1), kinds[references]
    transferred = weights @ (signs[own] * (signs[kinds] @ gaps) / len(kinds))
    at_home = weights @ by_kind[own, np.arange(len(own))]
    return opposed if transferred * at_home > _LEAST_TRANSFER * at_home**2 else None


def _references(engine: Engine, pairs: EncodedPairs, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A pair of each of a few kinds, whose continuations fit after every text, and how much each stands for."""
    room = (engine.model.max_tokens or np.inf) + 1 - max(map(len, pairs.texts))
    lengths = np.array([max(map(len, pairs.continuations(pair))) for pair in range(len(kinds))])
    usable = np.array(
        [pair for pair in np.argsort(kinds, kind="stable") if lengths[pair] <= max(room, lengths.min())]
    )
    spread = usable[(np.arange(1, 2 * _MOST_REFERENCES, 2) * len(usable)) // (2 * _MOST_REFERENCES)]
    _, firsts, counts = np.unique(kinds[spread], return_index=True, return_counts=True)
    return spread[firsts], counts
