"""The linear probe's objective, with the weights held to a product [classes, rank] x [rank, width]."""

import torch
from torch import Tensor

from layerprobe.probes.design import Design
from layerprobe.probes.lbfgs import Slope, minimise
from layerprobe.probes.linear import SoftmaxObjective
from layerprobe.probes.probe import FittedProbe

_STEPS_FOR_A_START = 15


def fit_low_rank(
    design: Design, labels: Tensor, classes: int, l2: float, rank: int, *, balance: bool, max_steps: int
) -> list[FittedProbe]:
    """Not convex, so each head starts from the strongest directions of a rough full-rank fit."""
    full = SoftmaxObjective(design, labels, classes, l2, balance)
    rank = min(rank, classes, design.width)

    def factors(point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        left, right, bias = point.split([classes * rank, rank * design.width, classes])
        return left.view(classes, rank), right.view(rank, -1), bias

    def product(point: Tensor) -> Tensor:
        left, right, bias = factors(point)
        return torch.cat([left @ right, bias[:, None]], dim=1).flatten()

    def chain_rule(point: Tensor, slope: Slope) -> Slope:
        left, right, _ = factors(point)
        gradient, curvature = slope.gradient.view(classes, -1), slope.curvature.view(classes, -1)
        gradients = (gradient[:, :-1] @ right.T, left.T @ gradient[:, :-1], gradient[:, -1])
        curvatures = (curvature[:, :-1] @ right.T**2, left.T**2 @ curvature[:, :-1], curvature[:, -1])
        return Slope(slope.value, _flat(*gradients), _flat(*curvatures).clamp(min=1e-9))

    def evaluate(heads: list[int], points: list[Tensor]) -> list[Slope]:
        return list(map(chain_rule, points, full(heads, [product(point) for point in points])))

    def start(head: int, rough: Tensor) -> Tensor:
        weights = rough.view(classes, -1)[:, :-1]
        prior = full.start(head).view(classes, -1)[:, -1]
        importance = prior.exp().sqrt()[:, None] * weights * full.variances[:-1].sqrt()
        strongest = torch.linalg.svd(importance.cpu(), full_matrices=False).U[:, :rank].to(weights.device)
        right = (prior.exp().sqrt()[:, None] * strongest).T @ weights
        left = (weights * full.variances[:-1]) @ right.T / ((right**2) @ full.variances[:-1]).clamp(min=1e-12)
        return _flat(left, right, prior)

    rough = minimise(full, [full.start(head) for head in range(len(labels))], _STEPS_FOR_A_START)
    solutions = minimise(evaluate, [start(head, fit.point) for head, fit in enumerate(rough)], max_steps)
    return [full.probe(product(solution.point), solution) for solution in solutions]


def _flat(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
