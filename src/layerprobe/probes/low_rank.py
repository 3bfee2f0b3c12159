"""The linear probe's objective, with the weights held to a product [classes, rank] x [rank, width]."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from layerprobe.probes.kind import ProbeKind, Training, solver_memory
from layerprobe.probes.lbfgs import Slopes, minimise
from layerprobe.probes.linear import SoftmaxObjective
from layerprobe.probes.probe import AffineProbe
from layerprobe.probes.row_span import fit_in_span

_STEPS_FOR_A_START = 15


@dataclass
class LowRankProbe(ProbeKind):
    rank: int
    l2: float = 0.01
    max_steps: int = 1000

    name = "linear"
    wants_penalty_search = True

    def fit(self, training: Training) -> list[AffineProbe]:
        return fit_in_span(self._solve, [training])[0]

    def description(self) -> str:
        return f"a softmax regression of rank {self.rank} on features standardised with training statistics"

    def memory(self, width: int, outputs: int, labellings: int, rows: int) -> int:
        return solver_memory(width, outputs * labellings, rows)

    def _solve(self, trainings: Sequence[Training]) -> list[list[AffineProbe]]:
        """Not convex, so each labelling starts from the strongest directions of a rough full-rank fit."""
        (training,) = trainings
        full = SoftmaxObjective([replace(training, starts=None, earlier_logits=None)], self.l2)
        factored = _Factored(full, min(self.rank, training.classes, training.design.width))
        priors = full.starts()
        rough = minimise(full, priors, _STEPS_FOR_A_START)
        starts = [
            factored.start(prior, solution.point) for prior, solution in zip(priors, rough, strict=True)
        ]
        probes = [
            full.probe(problem, replace(solution, point=factored.product(solution.point[None])[0]))
            for problem, solution in enumerate(minimise(factored, torch.stack(starts), self.max_steps))
        ]
        return [probes]


class _Factored:
    """A point holds the left factor, the right factor and the bias, flattened."""

    def __init__(self, full: SoftmaxObjective, rank: int) -> None:
        self.full, self.rank, self.classes = full, rank, full.classes
        self.variances = full.variances[0, :-1]

    def __call__(self, problems: np.ndarray, points: Tensor) -> Slopes:
        left, right, _ = self._factors(points)
        slopes = self.full(problems, self.product(points))
        gradient = slopes.gradients.view(len(points), self.classes, -1)
        curvature = slopes.curvatures.view_as(gradient)
        gradients = (gradient[..., :-1] @ right.mT, left.mT @ gradient[..., :-1], gradient[..., -1])
        curvatures = (curvature[..., :-1] @ right.mT**2, left.mT**2 @ curvature[..., :-1], curvature[..., -1])
        return Slopes(slopes.values, _flat(*gradients), _flat(*curvatures).clamp(min=1e-9))

    def product(self, points: Tensor) -> Tensor:
        """[problems, size] as points of the full objective."""
        left, right, bias = self._factors(points)
        return torch.cat([left @ right, bias[..., None]], dim=2).flatten(1)

    def start(self, prior: Tensor, rough: Tensor) -> Tensor:
        weights, bias = rough.view(self.classes, -1)[:, :-1], prior.view(self.classes, -1)[:, -1]
        class_sizes = bias.exp().sqrt()[:, None]
        importance = class_sizes * weights * self.variances.sqrt()
        strongest = torch.linalg.svd(importance.cpu(), full_matrices=False).U[:, : self.rank]
        right = (class_sizes * strongest.to(weights.device)).T @ weights
        left = (weights * self.variances) @ right.T / (right**2 @ self.variances).clamp(min=1e-12)
        return _flat(left[None], right[None], bias[None])[0]

    def _factors(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sizes = [self.classes * self.rank, self.rank * len(self.variances), self.classes]
        left, right, bias = points.split(sizes, dim=1)
        return left.unflatten(1, (self.classes, self.rank)), right.unflatten(1, (self.rank, -1)), bias


def _flat(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.flatten(1) for tensor in tensors], dim=1)
