"""Fitting one layer: the task and its controls, always under identical settings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from layerprobe.devices import choose_device, free_memory
from layerprobe.errors import LayerprobeError
from layerprobe.evidence.code_length import OnlineCode, online_code
from layerprobe.evidence.predictions import Predictions, predict
from layerprobe.evidence.scores import metric_of, plain_score
from layerprobe.evidence.task import Task
from layerprobe.folders import size_text
from layerprobe.probes.closed_form import Ridge, fit_means
from layerprobe.probes.design import Design, Features
from layerprobe.probes.linear import fit_linear
from layerprobe.probes.low_rank import fit_low_rank
from layerprobe.probes.mlp import fit_mlp
from layerprobe.probes.probe import FittedProbe
from layerprobe.seeds import stable_hash
from layerprobe.settings.sweep import ProbeSettings

_SOLVER_COPIES = 32  # of the weights: the L-BFGS history, gradients and trial points
_COVARIANCE_BYTES_PER_ENTRY = 32  # the matrix, its eigenvectors and their workspace


@dataclass(frozen=True, repr=False)
class LayerFit:
    probe: FittedProbe  # the task's
    steps: int  # the most that any head took
    converged: bool  # every head
    dev: Predictions
    test: Predictions
    code: OnlineCode | None = None


def solver_memory(task: Task, width: int) -> int:
    """Bytes that fitting needs besides the rows themselves."""
    outputs = len(task.heads) * max(task.trained_classes, 1)
    return 4 * _SOLVER_COPIES * outputs * width + _COVARIANCE_BYTES_PER_ENTRY * width**2


def check_memory(task: Task, width: int, settings: ProbeSettings) -> None:
    needed, free = solver_memory(task, width), free_memory(choose_device(settings.device))
    if needed > free:
        raise LayerprobeError(
            f"Fitting {len(task.heads)} probes of {task.trained_classes:,} classes on {width:,} features needs "
            f"about {size_text(needed)} of memory, and {size_text(free)} is free. Use fewer --controls, fewer "
            "classes (--where), narrower states, or another --device."
        )


def make_design(features: Features, task: Task, settings: ProbeSettings) -> Design:
    device = choose_device(settings.device)
    spare = max(0, free_memory(device) - solver_memory(task, features.shape[1]))
    return Design(features, task.train, device, settings.memory or spare // 2)


def fit_heads(
    design: Design, task: Task, settings: ProbeSettings, l2: float, warm: Sequence[FittedProbe] | None = None
) -> list[FittedProbe]:
    labels, classes = torch.from_numpy(task.heads[:, task.train]), task.trained_classes
    balance, max_steps = settings.balance, settings.max_steps
    if task.is_regression:
        return Ridge(design, labels).fit(l2)
    if settings.probe == "mean":
        return fit_means(design, labels, classes, covariance=settings.covariance)
    if settings.probe == "mlp":
        return [_fit_mlp_head(design, task, head, settings, l2) for head in range(len(labels))]
    if settings.rank:
        return fit_low_rank(design, labels, classes, l2, settings.rank, balance=balance, max_steps=max_steps)
    return fit_linear(design, labels, classes, l2, balance=balance, max_steps=max_steps, warm=warm)


def fit_layer(features: Features, task: Task, settings: ProbeSettings, l2: float) -> LayerFit:
    """Depends on its arguments alone, so it gives the same answer in any process and any order."""
    design = make_design(features, task, settings)
    probes = fit_heads(design, task, settings, l2)
    code = online_code(design, task, l2, settings.max_steps) if settings.mdl else None
    dev, test = (predict(probes, features, rows, task.heads) for rows in (task.dev, task.test))
    converged = all(probe.converged for probe in probes) and (code is None or code.converged)
    steps = max(probe.steps for probe in probes)
    return LayerFit(probes[0], steps, converged, dev, test, code)


def dev_scores(task: Task, predicted: np.ndarray) -> np.ndarray:
    """[heads], from predictions for the dev rows."""
    metric = metric_of(task.is_regression, task.balance)
    return np.array(
        [plain_score(metric, *head) for head in zip(task.heads[:, task.dev], predicted, strict=False)]
    )


def _fit_mlp_head(design: Design, task: Task, head: int, settings: ProbeSettings, l2: float) -> FittedProbe:
    gold, metric = task.heads[head : head + 1], metric_of(False, task.balance)

    def dev_score(probe: FittedProbe) -> float:
        return plain_score(
            metric, gold[0, task.dev], predict([probe], design.features, task.dev, gold).predicted[0]
        )

    return fit_mlp(
        design,
        torch.from_numpy(gold[0, task.train]),
        task.trained_classes,
        dev_score,
        hidden=settings.hidden,
        dropout=settings.dropout,
        l2=l2,
        balance=settings.balance,
        max_steps=settings.max_steps,
        seed=stable_hash(settings.seed, "mlp"),
    )
