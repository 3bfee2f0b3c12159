"""The nearest class mean, by raw distance or under the pooled within-class covariance."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from layerprobe.devices import finest
from layerprobe.probes.design import Design
from layerprobe.probes.kind import ProbeKind, Training, solver_memory
from layerprobe.probes.probe import NEVER, AffineProbe
from layerprobe.probes.row_span import fit_in_span

_LEAST_WITHIN_CLASS_VARIANCE = 1e-4  # of standardised features; flatter directions are left out
_LARGEST_RAW_VARIANCE = 1e12
_MEAN_COPIES = 4


@dataclass
class MeanProbe(ProbeKind):
    covariance: bool = False

    name = "mean"

    def fit(self, training: Training) -> list[AffineProbe]:
        """With two classes the logit is (mean1 - mean0) . (x - their midpoint)."""
        return (fit_in_span(self._solve, [training]) if self.covariance else self._solve([training]))[0]

    def description(self) -> str:
        return f"the {'covariance-corrected ' if self.covariance else ''}difference of class means"

    def memory(self, width: int, outputs: int, labellings: int, rows: int) -> int:
        if self.covariance:
            return solver_memory(width, outputs * labellings, rows)
        return 8 * _MEAN_COPIES * width * outputs * labellings

    def _solve(self, trainings: Sequence[Training]) -> list[list[AffineProbe]]:
        (training,) = trainings
        design = training.design
        total = design.covariance() if self.covariance else None
        probes = []
        for gold, sums in zip(training.labels, class_sums(training), strict=True):
            counts = torch.bincount(gold, minlength=training.classes)
            means = sums / counts.clamp(min=1)[:, None]
            if total is None:
                weights = means * _raw_variances(design)
            else:
                within = total - means.T @ sums / design.count
                weights = means @ torch.linalg.pinv(within, atol=_LEAST_WITHIN_CLASS_VARIANCE, hermitian=True)
            bias = torch.where(counts > 0, -(weights * means).sum(1) / 2, NEVER)
            probes.append(AffineProbe.on(design, (weights.float(), bias)))
        return [probes]


def class_sums(training: Training) -> Tensor:
    """Float64 [labellings, classes, width]: the standardised rows of each class, summed."""
    design = training.design
    labels = training.labels.to(design.device)
    sums = finest(torch.zeros(len(labels), training.classes, design.width), design.device)
    for rows, block in design.blocks():
        exact = finest(block)
        for labelling, gold in enumerate(labels[:, rows]):
            sums[labelling].index_add_(0, gold, exact)
    return sums.cpu().double()


def _raw_variances(design: Design) -> Tensor:
    """A common factor changes no prediction, so variances that float32 logits could not hold are rescaled."""
    inverse_scale = design.scaling.inverse_scale.double()
    variances = torch.where(inverse_scale > 0, inverse_scale**-2, 0)
    largest = float(variances.max())
    is_tame = largest == 0 or 1 / _LARGEST_RAW_VARIANCE < largest < _LARGEST_RAW_VARIANCE
    return variances if is_tame else variances / largest
