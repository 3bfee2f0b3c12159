"""L-BFGS for several problems in step, so that one pass over the data serves them all."""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass

from torch import Tensor

_HISTORY = 10
# The predicted decrease understates the true gap about sixfold, so this leaves it near 0.02%.
TOLERANCE = 3e-5
_SUFFICIENT_DECREASE = 1e-4
_SHORTEST_STEP = 1e-7


@dataclass(frozen=True)
class Slope:
    """An objective at a point. Both tensors are flat."""

    value: float
    gradient: Tensor
    curvature: Tensor  # an estimate of the Hessian's diagonal


@dataclass(frozen=True)
class Solution:
    point: Tensor
    steps: int
    converged: bool


def minimise(
    evaluate: Callable[[list[int], list[Tensor]], list[Slope]], starts: list[Tensor], max_steps: int
) -> list[Solution]:
    """`evaluate` gets the problems still running and a point for each. Finished ones cost nothing more."""
    searches = [_search(start, max_steps) for start in starts]
    points = {problem: next(search) for problem, search in enumerate(searches)}
    solutions = {}
    while points:
        running = list(points)
        for problem, slope in zip(running, evaluate(running, list(points.values())), strict=True):
            try:
                points[problem] = searches[problem].send(slope)
            except StopIteration as finished:
                solutions[problem] = finished.value
                del points[problem]
    return [solutions[problem] for problem in range(len(starts))]


def _search(point: Tensor, max_steps: int) -> Generator[Tensor, Slope, Solution]:
    """Yields each point to evaluate. The full step is nearly always accepted, so a step is one pass."""
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=_HISTORY)
    here = yield point
    last_gain = 0.0
    for steps in range(max_steps + 1):
        direction = _direction(here, history)
        predicted = -float(here.gradient @ direction)
        if max(predicted, last_gain / 2) <= TOLERANCE * here.value + 1e-9:
            return Solution(point, steps, True)
        if steps == max_steps:
            break
        # Without a history, allow no step that promises more than the whole objective.
        length = 1.0 if history else min(1.0, here.value / max(predicted, 1e-30))
        while True:
            there = yield point + length * direction
            if there.value <= here.value - _SUFFICIENT_DECREASE * length * predicted:
                break
            if (
                length < _SHORTEST_STEP or length * predicted < 1e-7 * here.value
            ):  # float32 can see no further
                return Solution(point, steps, predicted <= 10 * TOLERANCE * here.value + 1e-7)
            parabola = length * predicted / (2 * (there.value - here.value + length * predicted))
            length *= min(0.5, max(0.1, parabola))
        move, change = length * direction, there.gradient - here.gradient
        if (bend := float(move @ change)) > 0:
            history.append((move, change, bend))
        point, here, last_gain = point + move, there, here.value - there.value
    return Solution(point, max_steps, False)


def _direction(here: Slope, history: deque[tuple[Tensor, Tensor, float]]) -> Tensor:
    """The two-loop recursion, started from the diagonal curvature."""
    direction = -here.gradient
    weights = []
    for move, change, bend in reversed(history):
        weights.append(float(move @ direction) / bend)
        direction.sub_(change, alpha=weights[-1])
    direction /= here.curvature
    if history:
        _, change, bend = history[-1]
        direction *= bend / float(change @ (change / here.curvature))
    for (move, change, bend), weight in zip(history, reversed(weights), strict=True):
        direction.add_(move, alpha=weight - float(change @ direction) / bend)
    return direction
