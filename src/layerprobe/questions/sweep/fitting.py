"""Fitting sites on one fold: the task and its controls, always under identical settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from layerprobe.devices import choose_device, free_memory, sent
from layerprobe.errors import LayerprobeError
from layerprobe.evidence.measures import Answers
from layerprobe.evidence.scores import plain_score, predict
from layerprobe.evidence.task import Task
from layerprobe.folders import size_text
from layerprobe.probes.design import DEVICE_BLOCK_VALUES, Design, Features, fitting_device, huge_rows
from layerprobe.probes.probe import AffineProbe, FittedProbe, ProbeKind, Training

_ALWAYS_FREE = 1 << 20  # bytes; asking the system would take longer than fitting so few rows
_MOST_LOGITS = 1 << 26  # that one fit hands on to the next
_LOGIT_COPIES = 4  # while a start is made from them
_BLOCK_COPIES = 4  # of a GPU's block, during a pass


@dataclass(frozen=True, repr=False)
class ProbeFit(Answers):
    probe: FittedProbe  # that of the real labelling
    steps: int  # the most that any labelling took
    converged: bool  # every labelling


class _FitsWithLogits(list[ProbeFit]):
    """The logits are as long as the training set, so they go with the list and not with the fits in it."""

    logits: Tensor | None = None  # [classes, labellings, training rows]

    def __reduce__(self) -> tuple:
        return list, (list(self),)


@dataclass(frozen=True)
class Fitter:
    """A kind of probe, and where it is fitted. Its answers depend on nothing else, so any process may run it."""

    kind: ProbeKind
    device: str = "auto"
    memory: int | None = None  # bytes for the rows; what does not fit is streamed

    def fit(
        self, sites: Sequence[Features], task: Task, previous: Sequence[ProbeFit] | None = None
    ) -> list[ProbeFit]:
        """Several sites must be equally wide, and are solved together.

        `previous` is the very list that the call before returned for this task. The search may start from it.
        """
        trainings = [self.training(features, task, len(sites)) for features in sites]
        if len(sites) == 1:
            trainings = [replace(trainings[0], earlier_logits=_take_logits(previous, task))]
        return self.solve(trainings, [task] * len(sites))

    def solve(self, trainings: Sequence[Training], tasks: Sequence[Task]) -> list[ProbeFit]:
        fitted = self.kind.fit_together(trainings)
        fits = _FitsWithLogits(
            self._answered(probes, training.design, task)
            for probes, training, task in zip(fitted, trainings, tasks, strict=True)
        )
        # Narrow sites are fitted several at a time, and their logits would outweigh their states.
        if len(fits) == 1 and self._hands_on_logits(tasks[0]):
            fits.logits = _training_logits(fitted[0], trainings[0].design)
        return fits

    def training(self, features: Features, task: Task, sharing: int = 1) -> Training:
        """`sharing` is how many sites divide the memory between them."""
        device = fitting_device(self.device, features)
        budget = self.memory or _ALWAYS_FREE
        if not self.memory and 8 * sharing * len(task.fold.train) * features.shape[1] > _ALWAYS_FREE:
            budget = max(0, free_memory(device) - self._needed(task, features.shape[1], device)) // 2
        # Where some quantities are huge too, the size of their states may be just what predicts them.
        size_may_matter = task.is_regression and huge_rows(task.gold[task.fold.train], least_features=1).any()
        design = Design(
            features, task.fold.train, device, budget // sharing, shortens_huge_rows=not size_may_matter
        )
        labels = torch.from_numpy(task.labellings[:, task.fold.train])
        return Training(
            design, labels, task.trained_classes, task.balance, partial(_dev_score, features, task, device)
        )

    def check_memory(self, task: Task, width: int) -> None:
        device = choose_device(self.device)
        needed, free = self._needed(task, width, device), free_memory(device)
        if needed > free:
            remedy = "a narrower `--hidden`" if self.kind.name == "mlp" else "fewer classes (`--where`)"
            raise LayerprobeError(
                f"Fitting {len(task.labellings)} probes ({self.kind.name}) of {task.trained_classes:,} classes on "
                f"{width:,} features needs about {size_text(needed)} of memory, and {size_text(free)} is free. "
                f"Use {remedy}, fewer `--controls`, narrower states, or another `--device`."
            )

    def _needed(self, task: Task, width: int, device: torch.device) -> int:
        rows = len(task.fold.train)
        needed = self.kind.memory(width, max(task.trained_classes, 1), len(task.labellings), rows)
        if self._hands_on_logits(task):
            needed += 4 * _LOGIT_COPIES * _logit_count(task)
        if device.type != "cpu":
            needed += 4 * _BLOCK_COPIES * min(DEVICE_BLOCK_VALUES, rows * width + _logit_count(task))
        return needed

    def _hands_on_logits(self, task: Task) -> bool:
        return self.kind.starts_from_logits and _logit_count(task) <= _MOST_LOGITS

    def _answered(self, probes: Sequence[FittedProbe], design: Design, task: Task) -> ProbeFit:
        if len(probes) != len(task.labellings):
            raise LayerprobeError(
                f"The probe {self.kind.name} returned {len(probes)} fits for {len(task.labellings)} labellings. "
                "Its fit must return one for each."
            )
        dev, test = (
            predict(probes, design.features, rows, task.labellings, task.ranked_classes, design.device)
            for rows in (task.fold.dev, task.fold.test)
        )
        steps, converged = max(probe.steps for probe in probes), all(probe.converged for probe in probes)
        return ProbeFit(task, dev, test, probes[0], steps, converged)


def _logit_count(task: Task) -> int:
    return task.trained_classes * len(task.labellings) * len(task.fold.train)


def _training_logits(probes: Sequence[FittedProbe], design: Design) -> Tensor:
    """[classes, labellings, rows], on the design's device."""
    maps = [probe.maps[0] for probe in probes if isinstance(probe, AffineProbe)]
    weights, bias = (sent(torch.stack(some, dim=1), design.device) for some in zip(*maps, strict=True))
    return design.rough_outputs(weights.flatten(0, 1)).unflatten(0, bias.shape).add_(bias[..., None])


def _take_logits(previous: Sequence[ProbeFit] | None, task: Task) -> Tensor | None:
    """Only those of this very task: another fold's logits belong to other rows."""
    if not isinstance(previous, _FitsWithLogits) or previous[0].task is not task:
        return None
    logits, previous.logits = previous.logits, None
    return logits


def _dev_score(
    features: Features, task: Task, device: torch.device, labelling: int, probe: FittedProbe
) -> float:
    alone = task.alone(labelling)
    said = predict([probe], features, task.fold.dev, alone.labellings, device=device)
    return plain_score(task.metric, alone.gold[task.fold.dev], said.predicted[0])
