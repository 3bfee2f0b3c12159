"""What a kind of probe must do. Controls, baselines, intervals, saving and the report then follow."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from layerprobe.probes.design import Design
from layerprobe.probes.probe import FittedProbe

_SOLVER_COPIES = 40  # of the weights: the L-BFGS history, gradients and trial points
_COVARIANCE_BYTES_PER_ENTRY = 32  # the matrix, its eigenvectors and their workspace
_SPAN_BYTES_PER_ENTRY = 16  # the rows in the span's basis, and the way back
_WIDE_COPIES = 4  # of the weights, on the way back


@dataclass(frozen=True, repr=False)
class Training:
    """The training rows of one site under several labellings: the real one first, then each control's."""

    design: Design
    labels: Tensor  # [labellings, rows] class numbers, or [labellings, rows, outputs] float64 values
    classes: int = 0  # 0 when the labels are values
    balance: bool = False  # whether each class should carry the same total weight
    dev_score: Callable[[int, FittedProbe], float] | None = None  # of a probe, under one labelling
    starts: Sequence[FittedProbe] | None = None  # earlier fits on this design, which a search may start from
    earlier_logits: Tensor | None = None  # [classes, labellings, rows] of a fit at another site, likewise

    @property
    def rows(self) -> Tensor:
        """All the standardised rows at once, float32 [rows, width] on the CPU."""
        return torch.cat([part.cpu() for part in self.design.parts()])


class ProbeKind(ABC):
    """A probe, configured in its constructor and not yet fitted."""

    name: str
    predicts_classes: bool = True
    predicts_numbers: bool = False
    l2: float | None = None  # its weight penalty, if it has one
    wants_penalty_search: bool = False  # whether `l2="auto"` should choose that penalty on dev
    starts_from_logits: bool = False  # whether it reads `Training.earlier_logits`; its probes must be linear

    @abstractmethod
    def fit(self, training: Training) -> Sequence[FittedProbe]:
        """One probe for each labelling, all under the same settings."""

    @abstractmethod
    def description(self) -> str:
        """Completes "At each layer we fitted ..." in the methods paragraph."""

    def fit_together(self, trainings: Sequence[Training]) -> Sequence[Sequence[FittedProbe]]:
        """Several narrow designs with the same rows and width. Override it if they can share work."""
        return [self.fit(training) for training in trainings]

    def with_penalty(self, l2: float) -> Self:
        changed = copy.copy(self)
        changed.l2 = l2
        return changed

    def memory(self, width: int, outputs: int, labellings: int, rows: int) -> int:
        """About how many bytes fitting needs besides the rows themselves."""
        return solver_memory(width, outputs * labellings, rows=width)


def solver_memory(width: int, outputs: int, rows: int) -> int:
    """Bytes for a linear fit. With fewer rows than features it works in their span, and holds them all."""
    solved = min(width, rows)
    needed = 4 * _SOLVER_COPIES * outputs * solved + _COVARIANCE_BYTES_PER_ENTRY * solved**2
    if rows < width:
        needed += 4 * width * (rows + _WIDE_COPIES * outputs) + _SPAN_BYTES_PER_ENTRY * rows**2
    return needed


def class_weights(labels: Tensor, classes: int) -> Tensor:
    """For labels [labellings, rows], weights of mean 1 under which each labelling's classes count equally."""
    counts = torch.stack([torch.bincount(labelling, minlength=classes) for labelling in labels])
    return labels.shape[1] / (counts.gather(1, labels) * (counts > 0).sum(1, keepdim=True))
