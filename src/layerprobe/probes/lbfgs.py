"""L-BFGS for many problems in step, so that one pass over the data, and one update, serve them all.

Every tensor has a line for each problem that is still running. No problem's path depends on another's.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_HISTORY = 10
# The predicted decrease understates the true gap about sixfold, so this leaves it near 0.02%.
TOLERANCE = 3e-5
_SUFFICIENT_DECREASE = 1e-4
_SHORTEST_STEP = 1e-7


@dataclass(frozen=True)
class Slopes:
    """Objectives at one point each."""

    values: np.ndarray  # [problems]
    gradients: Tensor  # [problems, size]
    curvatures: Tensor  # [problems, size] an estimate of each Hessian's diagonal


@dataclass(frozen=True)
class Solution:
    point: Tensor  # [size]
    steps: int
    converged: bool


Objective = Callable[[np.ndarray, Tensor], Slopes]
"""Gets the numbers of the problems that are still running, and a point [problems, size] for each."""


def minimise(objective: Objective, starts: Tensor, max_steps: int) -> list[Solution]:
    """The full step is nearly always accepted, so a step is one call. Finished problems cost nothing more."""
    search = _Search(starts, objective(np.arange(len(starts)), starts))
    solutions: dict[int, Solution] = {}
    while True:
        search.aim()
        solutions |= search.retire(max_steps)
        if not len(search.problems):
            return [solutions[problem] for problem in range(len(starts))]
        search.try_step(objective)


class _Search:
    def __init__(self, points: Tensor, slopes: Slopes) -> None:
        count = len(points)
        self.problems, self.points = np.arange(count), points
        self.values, self.gradients, self.curvatures = slopes.values, slopes.gradients, slopes.curvatures
        # Each entry is a move, the change of gradient over it, and 1 / their product: 0 if it taught nothing.
        self.history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY)
        self.scales = points.new_ones(count, 1)  # corrects the curvatures by the latest move
        self.has_history = np.zeros(count, dtype=bool)
        self.has_moved = np.ones(count, dtype=bool)  # False while a step is being shortened
        self.is_stuck = np.zeros(count, dtype=bool)
        self.directions = torch.zeros_like(points)
        self.lengths, self.predicted, self.last_gains = np.zeros((3, count))
        self.steps = np.zeros(count, dtype=int)

    def aim(self) -> None:
        """Choose a direction and a first length for each problem that has just moved."""
        self.directions = self._where(self.has_moved, self._quasi_newton_directions(), self.directions)
        self.predicted = -_on_host(_dots(self.gradients, self.directions))
        # Without a history, allow no step that promises more than the whole objective.
        cautious = np.minimum(1, self.values / np.maximum(self.predicted, 1e-30))
        self.lengths = np.where(self.has_moved, np.where(self.has_history, 1, cautious), self.lengths)

    def retire(self, max_steps: int) -> dict[int, Solution]:
        """Take out the problems that are finished."""
        is_flat = np.maximum(self.predicted, self.last_gains / 2) <= TOLERANCE * self.values + 1e-9
        is_nearly_flat = self.predicted <= 10 * TOLERANCE * self.values + 1e-7
        converged = is_flat | (self.is_stuck & is_nearly_flat)
        finished = converged | self.is_stuck | (self.steps == max_steps)
        solutions = {
            int(self.problems[line]): Solution(
                self.points[line], int(self.steps[line]), bool(converged[line])
            )
            for line in np.flatnonzero(finished)
        }
        if solutions:
            self._keep(np.flatnonzero(~finished))
        return solutions

    def try_step(self, objective: Objective) -> None:
        moves = self.directions * self._column(self.lengths)
        trials = self.points + moves
        there = objective(self.problems, trials)
        promised = self.lengths * self.predicted
        accepted = there.values <= self.values - _SUFFICIENT_DECREASE * promised
        self._remember(moves, there, accepted)
        self._shorten(~accepted, promised, there.values)
        self.last_gains = np.where(accepted, self.values - there.values, self.last_gains)
        self.values = np.where(accepted, there.values, self.values)
        self.points = self._where(accepted, trials, self.points)
        self.gradients = self._where(accepted, there.gradients, self.gradients)
        self.curvatures = self._where(accepted, there.curvatures, self.curvatures)
        self.steps, self.has_moved = self.steps + accepted, accepted

    def _remember(self, moves: Tensor, there: Slopes, accepted: np.ndarray) -> None:
        changes = there.gradients - self.gradients
        bends = _dots(moves, changes)
        useful = accepted & (_on_host(bends) > 0)
        scales = bends / _dots(changes, changes / there.curvatures)
        self.scales = self._where(useful, scales, self.scales)
        self.has_history |= useful
        self.history.append((moves, self._where(useful, changes, 0), self._where(useful, 1 / bends, 0)))

    def _shorten(self, rejected: np.ndarray, promised: np.ndarray, reached: np.ndarray) -> None:
        """To the bottom of a parabola through what was seen, until float32 can see no further."""
        self.is_stuck = rejected & ((self.lengths < _SHORTEST_STEP) | (promised < 1e-7 * self.values))
        overshoot = np.where(rejected, np.nan_to_num(reached - self.values + promised, nan=np.inf), 1)
        shares = np.clip(promised / np.maximum(overshoot, 1e-300) / 2, 0.1, 0.5)
        self.lengths = np.where(rejected, self.lengths * shares, self.lengths)

    def _quasi_newton_directions(self) -> Tensor:
        """The two-loop recursion, started from the diagonal curvature."""
        directions = -self.gradients
        weights = []
        for moves, changes, inverse_bends in reversed(self.history):
            weights.append(_dots(moves, directions) * inverse_bends)
            directions.addcmul_(changes, weights[-1], value=-1)
        directions.div_(self.curvatures).mul_(self.scales)
        for (moves, changes, inverse_bends), weight in zip(self.history, reversed(weights), strict=True):
            directions.addcmul_(moves, weight - _dots(changes, directions) * inverse_bends)
        return directions

    def _keep(self, lines: np.ndarray) -> None:
        for name, held in vars(self).items():
            if isinstance(held, Tensor | np.ndarray):
                setattr(self, name, held[lines])
        for place, (moves, changes, inverse_bends) in enumerate(list(self.history)):
            self.history[place] = moves[lines], changes[lines], inverse_bends[lines]

    def _where(self, chosen: np.ndarray, new: Tensor, old: Tensor | float) -> Tensor:
        return new if chosen.all() else torch.where(self._column(chosen).bool(), new, old)

    def _column(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.float32))[:, None].to(self.points.device)


def _dots(first: Tensor, second: Tensor) -> Tensor:
    """[problems, 1]"""
    return torch.linalg.vecdot(first, second)[:, None]


def _on_host(column: Tensor) -> np.ndarray:
    return column[:, 0].cpu().numpy().astype(float)
