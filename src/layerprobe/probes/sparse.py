"""Probes on a few features, chosen on the training rows alone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerprobe.probes.kind import Training
from layerprobe.probes.means import class_sums
from layerprobe.probes.probe import AffineProbe, FittedProbe
from layerprobe.probes.ridge import cross_products


@dataclass(frozen=True, repr=False)
class SparseProbe:
    """A fitted probe, and which of a site's features it reads."""

    columns: np.ndarray  # the best first
    probe: FittedProbe

    def tensors(self) -> dict[str, Tensor] | None:
        if not isinstance(self.probe, AffineProbe):
            return None
        return self.probe.tensors() | {"columns": torch.from_numpy(self.columns.copy())}

    @classmethod
    def from_tensors(cls, named: dict[str, Tensor]) -> "SparseProbe":
        return cls(named["columns"].numpy(), AffineProbe.from_tensors(named))


def ranked_features(training: Training) -> np.ndarray:
    """[labellings, width]: for each labelling, the features by the share of their variance that it explains.

    That is the order of the F statistic, or for numbers that of the squared correlation.
    """
    explained = _between_classes(training) if training.classes else _squared_correlations(training)
    return explained.argsort(dim=1, descending=True, stable=True).numpy()


def _between_classes(training: Training) -> Tensor:
    counts = torch.stack([torch.bincount(labels, minlength=training.classes) for labels in training.labels])
    return (class_sums(training) ** 2 / counts.clamp(min=1)[..., None]).sum(1)


def _squared_correlations(training: Training) -> Tensor:
    centred = training.labels - training.labels.mean(1, keepdim=True)
    unit = centred / centred.norm(dim=1, keepdim=True).clamp(min=1e-300)
    return (cross_products(training.design, unit) ** 2).sum(1)
