"""Cross-fitting over groups, so that every pair is run once and test pairs choose nothing.

A round holds out two folds and fits directions on all the others. Each of the two is the other's dev set.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerprobe.seeds import stable_hash

_MOST_ROUNDS = 3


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
