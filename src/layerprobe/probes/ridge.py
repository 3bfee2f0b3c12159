"""Ridge regression, in closed form: half the mean squared error + l2/2 |W|^2."""

from dataclasses import dataclass

import torch

from layerprobe.probes.kind import ProbeKind, Training
from layerprobe.probes.probe import AffineProbe


@dataclass
class RidgeProbe(ProbeKind):
    l2: float = 0.01

    name = "ridge"
    predicts_classes = False
    predicts_numbers = True
    wants_penalty_search = True

    def fit(self, training: Training) -> list[AffineProbe]:
        """In float64 throughout, so that labels may have any offset and scale."""
        design, values = training.design, training.labels.double()
        centres = values.mean(1)
        centred = values - centres[:, None]
        cross = torch.zeros(*centres.shape, design.width, dtype=torch.float64)
        for rows, block in design.blocks():
            cross += centred[:, rows].mT @ block.cpu().double()
        variances, basis = design.exact_spectrum
        weights = cross / design.count @ basis / (variances + self.l2) @ basis.T
        return [AffineProbe.on(design, affine) for affine in zip(weights, centres, strict=True)]

    def description(self) -> str:
        return "a closed-form ridge regression on features standardised with training statistics"
