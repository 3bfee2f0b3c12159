"""Ridge regression, in closed form: half the mean squared error + l2/2 |W|^2."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from layerprobe.devices import finest
from layerprobe.probes.design import Design
from layerprobe.probes.kind import ProbeKind, Training, solver_memory
from layerprobe.probes.probe import AffineProbe
from layerprobe.probes.row_span import fit_in_span


@dataclass
class RidgeProbe(ProbeKind):
    l2: float = 0.01

    name = "ridge"
    predicts_classes = False
    predicts_numbers = True
    wants_penalty_search = True

    def fit(self, training: Training) -> list[AffineProbe]:
        return fit_in_span(self._solve, [training])[0]

    def description(self) -> str:
        return "a closed-form ridge regression on features standardised with training statistics"

    def memory(self, width: int, outputs: int, labellings: int, rows: int) -> int:
        return solver_memory(width, outputs * labellings, rows)

    def _solve(self, trainings: Sequence[Training]) -> list[list[AffineProbe]]:
        """The weights are float64, so that labels may have any offset and scale."""
        (training,) = trainings
        design, values = training.design, training.labels.double()
        centres = values.mean(1)
        variances, basis = design.exact_spectrum()
        cross = cross_products(design, values - centres[:, None])
        weights = cross / design.count @ basis / (variances + self.l2) @ basis.T
        return [[AffineProbe.on(design, affine) for affine in zip(weights, centres, strict=True)]]


def cross_products(design: Design, values: Tensor) -> Tensor:
    """Float64 values [labellings, rows, outputs] times the rows: [labellings, outputs, width], on the CPU."""
    sizes = values.abs().amax(1, keepdim=True).clamp(min=1e-300)  # float32 could not hold every scale
    unit = finest(values / sizes, design.device)
    total = unit.new_zeros(len(values), values.shape[2], design.width)
    for rows, block in design.blocks():
        total += unit[:, rows].mT @ finest(block)
    return total.cpu().double() * sizes.mT
