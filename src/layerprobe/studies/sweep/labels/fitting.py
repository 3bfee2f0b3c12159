"""Fitting sites on one fold: the task and its controls, always under identical settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from layerprobe.devices import choose_device, free_memory
from layerprobe.errors import LayerprobeError
from layerprobe.evidence.measures import Answers
from layerprobe.evidence.predictions import predict
from layerprobe.evidence.scores import plain_score
from layerprobe.evidence.task import Task
from layerprobe.folders import size_text
from layerprobe.probes.design import Design, Features
from layerprobe.probes.kind import ProbeKind, Training
from layerprobe.probes.probe import FittedProbe


@dataclass(frozen=True, repr=False)
class ProbeFit(Answers):
    probe: FittedProbe  # that of the real labelling
    steps: int  # the most that any labelling took
    converged: bool  # every labelling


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
        return self.solve(
            [self.training(features, task, len(sites)) for features in sites], [task] * len(sites)
        )

    def solve(self, trainings: Sequence[Training], tasks: Sequence[Task]) -> list[ProbeFit]:
        fitted = self.kind.fit_together(trainings)
        return [
            self._answered(probes, training.design.features, task)
            for probes, training, task in zip(fitted, trainings, tasks, strict=True)
        ]

    def training(self, features: Features, task: Task, sharing: int = 1) -> Training:
        """`sharing` is how many sites divide the memory between them."""
        device = choose_device(self.device)
        budget = self.memory or max(0, free_memory(device) - self._needed(task, features.shape[1])) // 2
        design = Design(features, task.fold.train, device, budget // sharing)
        labels = torch.from_numpy(task.labellings[:, task.fold.train])
        return Training(
            design, labels, task.trained_classes, task.balance, partial(_dev_score, features, task)
        )

    def check_memory(self, task: Task, width: int) -> None:
        needed, free = self._needed(task, width), free_memory(choose_device(self.device))
        if needed > free:
            remedy = "a narrower --hidden" if self.kind.name == "mlp" else "fewer classes (--where)"
            raise LayerprobeError(
                f"Fitting {len(task.labellings)} probes ({self.kind.name}) of {task.trained_classes:,} classes on "
                f"{width:,} features needs about {size_text(needed)} of memory, and {size_text(free)} is free. "
                f"Use {remedy}, fewer --controls, narrower states, or another --device."
            )

    def _needed(self, task: Task, width: int) -> int:
        return self.kind.memory(
            width, max(task.trained_classes, 1), len(task.labellings), len(task.fold.train)
        )

    def _answered(self, probes: Sequence[FittedProbe], features: Features, task: Task) -> ProbeFit:
        if len(probes) != len(task.labellings):
            raise LayerprobeError(
                f"The probe {self.kind.name} returned {len(probes)} fits for {len(task.labellings)} labellings. "
                "Its fit must return one for each."
            )
        dev, test = (
            predict(probes, features, rows, task.labellings, task.ranked_classes)
            for rows in (task.fold.dev, task.fold.test)
        )
        steps, converged = max(probe.steps for probe in probes), all(probe.converged for probe in probes)
        return ProbeFit(task, dev, test, probes[0], steps, converged)


def _dev_score(features: Features, task: Task, labelling: int, probe: FittedProbe) -> float:
    alone = task.alone(labelling)
    said = predict([probe], features, task.fold.dev, alone.labellings)
    return plain_score(task.metric, alone.gold[task.fold.dev], said.predicted[0])
