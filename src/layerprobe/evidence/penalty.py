"""Choosing one penalty for every layer and every control, from the task's dev loss."""

from collections.abc import Callable

import numpy as np
import torch

from layerprobe.evidence.fitting import dev_scores, fit_heads, make_design
from layerprobe.evidence.predictions import predict
from layerprobe.evidence.task import Task
from layerprobe.probes.closed_form import Ridge
from layerprobe.probes.design import Features
from layerprobe.probes.probe import FittedProbe
from layerprobe.settings.sweep import ProbeSettings

GRID = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
_START = GRID.index(0.03)
_WORTHWHILE = 0.98  # a weaker penalty slows every later fit, so it must cut the loss by 2%


def choose_penalty(
    features: Features, task: Task, settings: ProbeSettings
) -> tuple[float, list[tuple[float, float]]]:
    """Walk the grid downhill. Returns the choice, and each (penalty, dev loss) that was tried."""
    task = task.without_controls()
    fit = _fitter(features, task, settings)
    probes: dict[int, FittedProbe] = {}
    losses: dict[int, float] = {}

    def loss(index: int, neighbour: int) -> float:
        if index not in losses:
            probes[index] = fit(GRID[index], probes.get(neighbour))
            losses[index] = _dev_loss(probes[index], features, task)
        return losses[index]

    best = _START
    for step, gain in ((-1, _WORTHWHILE), (1, 1.0)):
        while 0 <= best + step < len(GRID) and gain * loss(best, best) > loss(best + step, best):
            best += step
        if best != _START:
            break
    return GRID[best], [(GRID[index], value) for index, value in sorted(losses.items())]


def _fitter(
    features: Features, task: Task, settings: ProbeSettings
) -> Callable[[float, FittedProbe | None], FittedProbe]:
    design = make_design(features, task, settings)
    if task.is_regression:
        ridge = Ridge(design, torch.from_numpy(task.heads[:, task.train]))
        return lambda l2, _: ridge.fit(l2)[0]
    return lambda l2, warm: fit_heads(design, task, settings, l2, [warm] if warm else None)[0]


def _dev_loss(probe: FittedProbe, features: Features, task: Task) -> float:
    """Bits a row, or the share of variance left unexplained."""
    dev = predict([probe], features, task.dev, task.heads)
    if dev.bits is None:
        return 1 - float(dev_scores(task, dev.predicted)[0])
    known = np.isfinite(dev.bits[0])
    gold = task.heads[0, task.dev][known]
    weights = 1 / np.bincount(gold)[gold] if task.balance else None
    return float(np.average(dev.bits[0, known], weights=weights)) if known.any() else 0.0
