"""Probes that need no search: ridge regression and the difference of means."""

import torch
from torch import Tensor

from layerprobe.probes.design import Design
from layerprobe.probes.probe import FittedProbe

_LEAST_WITHIN_CLASS_VARIANCE = 1e-4  # of standardised features; flatter directions are left out


class Ridge:
    """Half the mean squared error + l2/2 |W|^2, for values [heads, rows, outputs] and any penalty."""

    def __init__(self, design: Design, values: Tensor) -> None:
        self.design = design
        self.centres = values.double().mean(1)
        centred = values - self.centres[:, None]
        cross = sum(centred[:, rows].mT @ block.cpu().double() for rows, block in design.blocks())
        self.variances, self.basis = torch.linalg.eigh(design.covariance())
        self.cross = cross / design.count @ self.basis

    def fit(self, l2: float) -> list[FittedProbe]:
        weights = self.cross / (self.variances.clamp(min=0) + l2) @ self.basis.T
        return [FittedProbe.on(self.design, affine) for affine in zip(weights, self.centres, strict=True)]


def fit_means(design: Design, labels: Tensor, classes: int, *, covariance: bool) -> list[FittedProbe]:
    """The nearest class mean, by raw distance or under the pooled within-class covariance.

    With two classes the logit is (mean1 - mean0) . (x - their midpoint).
    """
    sums = torch.zeros(len(labels), classes, design.width, dtype=torch.float64)
    for rows, block in design.blocks():
        for head, gold in enumerate(labels[:, rows]):
            sums[head].index_add_(0, gold, block.cpu().double())
    total = design.covariance() if covariance else None
    raw_variance = torch.where(design.inverse_scale > 0, design.inverse_scale.double() ** -2, 0)
    probes = []
    for gold, class_sums in zip(labels, sums, strict=True):
        counts = torch.bincount(gold, minlength=classes)
        means = class_sums / counts.clamp(min=1)[:, None]
        if total is None:
            weights = means * raw_variance
        else:
            within = total - means.T @ class_sums / design.count
            weights = means @ torch.linalg.pinv(within, atol=_LEAST_WITHIN_CLASS_VARIANCE, hermitian=True)
        bias = torch.where(counts > 0, -(weights * means).sum(1) / 2, -1e30)
        probes.append(FittedProbe.on(design, (weights, bias)))
    return probes
