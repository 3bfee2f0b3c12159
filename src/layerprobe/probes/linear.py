"""Softmax regression for a task and its controls at once: mean cross-entropy + l2/2 |W|^2.

The search runs in the eigenbasis of the feature covariance, where the Hessian is nearly diagonal. A point
is [classes, width + 1], flattened, with the unpenalised bias last.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from layerprobe.probes.design import Design
from layerprobe.probes.lbfgs import Slope, Solution, minimise
from layerprobe.probes.probe import FittedProbe

_LEAST_VARIANCE = 1e-7  # keeps the bias step of a class with no rows finite


class SoftmaxObjective:
    """`labels` is [heads, rows]. With `balance`, each class of a head carries the same total weight."""

    def __init__(self, design: Design, labels: Tensor, classes: int, l2: float, balance: bool) -> None:
        self.design, self.classes, self.l2 = design, classes, l2
        self.labels = labels.to(design.device)
        self.weights = class_weights(self.labels, classes) if balance else None
        variances, self.basis = design.spectrum()
        self.variances = torch.cat([variances, variances.new_ones(1)])
        self.penalty = torch.cat([torch.full_like(variances, l2), variances.new_zeros(1)])

    def start(self, head: int, warm: FittedProbe | None = None) -> Tensor:
        if warm is not None:
            weights, bias = (tensor.to(self.design.device) for tensor in warm.maps[0])
            return torch.cat([weights @ self.basis, bias[:, None]], dim=1).flatten()
        counts = torch.bincount(self.labels[head], minlength=self.classes).float()
        shares = (counts > 0).float() if self.weights is not None else counts
        point = self.variances.new_zeros(self.classes, self.design.width + 1)
        point[:, -1] = (shares / shares.sum()).clamp(min=1e-8).log()
        return point.flatten()

    def __call__(self, heads: list[int], points: list[Tensor]) -> list[Slope]:
        stacked = torch.stack(points).view(len(heads) * self.classes, -1)
        weights, bias = stacked[:, :-1] @ self.basis.T, stacked[:, -1:]
        labels = self.labels[heads][:, None]
        row_weights = None if self.weights is None else self.weights[heads][:, None]
        losses, weight_gradient = [], torch.zeros_like(weights)
        bias_gradient, spread = stacked.new_zeros(2, len(stacked))
        minus_one = stacked.new_full((1, 1, 1), -1.0)
        # Rows run along the last axis: a softmax over a handful of classes would not vectorise.
        for rows, block in self.design.blocks(len(stacked)):
            gold = labels[..., rows]
            logits = torch.addmm(bias, weights, block.T).view(len(heads), self.classes, -1)
            logits -= logits.amax(1, keepdim=True)
            loss = -logits.gather(1, gold)
            normaliser = logits.clamp_(min=-60).exp_().sum(1, keepdim=True)  # denormals are slow
            loss += normaliser.log()
            error = logits.div_(normaliser)
            variance = torch.addcmul(error, error, error, value=-1)
            error.scatter_add_(1, gold, minus_one.expand_as(gold))
            if row_weights is not None:
                for term in (loss, variance, error):
                    term *= row_weights[..., rows]
            losses.append(loss.sum((1, 2)))
            spread += variance.sum(2).flatten()
            bias_gradient += error.sum(2).flatten()
            weight_gradient.addmm_(error.flatten(0, 1), block)
        count = self.design.count
        gradient = torch.cat([weight_gradient @ self.basis, bias_gradient[:, None]], dim=1) / count
        pull = self.penalty * stacked
        curvature = (spread / count).clamp(min=_LEAST_VARIANCE)[:, None] * self.variances + self.penalty
        values = torch.stack(losses).cpu().double().sum(0) / count
        values += (pull * stacked).view(len(heads), -1).sum(1).cpu().double() / 2
        gradients, curvatures = (gradient + pull).view(len(heads), -1), curvature.view(len(heads), -1)
        return list(map(Slope, values.tolist(), gradients, curvatures))

    def probe(self, point: Tensor, solution: Solution) -> FittedProbe:
        matrix = point.view(self.classes, -1)
        affine = (matrix[:, :-1] @ self.basis.T, matrix[:, -1])
        return FittedProbe.on(self.design, affine, steps=solution.steps, converged=solution.converged)


def class_weights(labels: Tensor, classes: int) -> Tensor:
    """[heads, rows] weights of mean 1 under which a head's classes count equally."""
    counts = torch.stack([torch.bincount(head, minlength=classes) for head in labels])
    return labels.shape[1] / (counts.gather(1, labels) * (counts > 0).sum(1, keepdim=True))


def fit_linear(
    design: Design,
    labels: Tensor,
    classes: int,
    l2: float,
    *,
    balance: bool = False,
    max_steps: int = 1000,
    warm: Sequence[FittedProbe] | None = None,
) -> list[FittedProbe]:
    """One probe for each head of `labels` [heads, rows]. `warm` probes must share the design's scaling."""
    objective = SoftmaxObjective(design, labels, classes, l2, balance)
    starts = [objective.start(head, warm[head] if warm else None) for head in range(len(labels))]
    return [objective.probe(solution.point, solution) for solution in minimise(objective, starts, max_steps)]
