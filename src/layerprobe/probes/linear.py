"""Softmax regression for a task and its controls at once: mean cross-entropy + l2/2 |W|^2.

The search runs in the eigenbasis of the feature covariance, where the Hessian is nearly diagonal. A point
is [classes, width + 1], flattened, with the unpenalised bias last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerprobe.probes.design import Design
from layerprobe.probes.kind import ProbeKind, Training, class_weights
from layerprobe.probes.lbfgs import Slopes, Solution, minimise
from layerprobe.probes.probe import AffineProbe, FittedProbe

_LEAST_VARIANCE = 1e-7  # keeps the bias step of a class with no rows finite


@dataclass
class LinearProbe(ProbeKind):
    l2: float = 0.01
    max_steps: int = 1000

    name = "linear"
    wants_penalty_search = True

    def fit(self, training: Training) -> list[AffineProbe]:
        return self.fit_together([training])[0]

    def fit_together(self, trainings: Sequence[Training]) -> list[list[AffineProbe]]:
        objective = SoftmaxObjective(trainings, self.l2)
        solutions = minimise(objective, objective.starts(), self.max_steps)
        probes = [objective.probe(problem, solution) for problem, solution in enumerate(solutions)]
        each = objective.labellings
        return [probes[first : first + each] for first in range(0, len(probes), each)]

    def description(self) -> str:
        return "a softmax regression on features standardised with training statistics"


class SoftmaxObjective:
    """A problem is one labelling of one design, and they are numbered design by design."""

    def __init__(self, trainings: Sequence[Training], l2: float) -> None:
        first = trainings[0]
        self.trainings, self.classes, self.labellings = trainings, first.classes, len(first.labels)
        self.labels = torch.stack([training.labels for training in trainings]).to(first.design.device)
        self.row_weights = None
        if first.balance:
            self.row_weights = class_weights(self.labels.flatten(0, 1), self.classes).view_as(self.labels)
        variances, bases = zip(*(training.design.spectrum() for training in trainings), strict=True)
        self.bases = torch.stack(bases)  # [designs, width, width]
        self.variances = torch.nn.functional.pad(torch.stack(variances), (0, 1), value=1)
        self.penalty = torch.nn.functional.pad(torch.full_like(variances[0], l2), (0, 1))

    def starts(self) -> Tensor:
        """[problems, size]"""
        return torch.stack([self._start(problem) for problem in range(len(self.labels) * self.labellings)])

    def probe(self, problem: int, solution: Solution) -> AffineProbe:
        design, matrix = problem // self.labellings, solution.point.view(self.classes, -1)
        affine = (matrix[:, :-1] @ self.bases[design].T, matrix[:, -1])
        return AffineProbe.on(
            self.trainings[design].design, affine, steps=solution.steps, converged=solution.converged
        )

    def __call__(self, problems: np.ndarray, points: Tensor) -> Slopes:
        """One pass serves every running labelling of every running design; what is not asked for is dropped."""
        designs, design_places = np.unique(problems // self.labellings, return_inverse=True)
        labellings, labelling_places = np.unique(problems % self.labellings, return_inverse=True)
        asked = design_places * len(labellings) + labelling_places
        everything = points.new_zeros(len(designs) * len(labellings), points.shape[1])
        everything[asked] = points
        matrices = everything.view(len(designs), len(labellings) * self.classes, -1)
        losses, gradients, spreads = self._mean_loss(designs, labellings, matrices)
        pulls = self.penalty * matrices
        curvatures = spreads.clamp(min=_LEAST_VARIANCE) * self.variances[designs, None] + self.penalty
        values = losses.flatten() + (pulls * matrices).view_as(everything).sum(1).cpu().double() / 2
        return Slopes(
            values.numpy()[asked],
            (gradients + pulls).view_as(everything)[asked],
            curvatures.view_as(everything)[asked],
        )

    def _mean_loss(
        self, designs: np.ndarray, labellings: np.ndarray, matrices: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For matrices [designs, labellings * classes, width + 1]: the loss, its gradient, and mean p (1 - p)."""
        bases = self.bases if len(designs) == len(self.bases) else self.bases[designs]
        weights, bias = matrices[..., :-1] @ bases.mT, matrices[..., -1:].contiguous()
        labels = self.labels[designs][:, labellings, None]
        row_weights = None if self.row_weights is None else self.row_weights[designs][:, labellings, None]
        losses, weight_gradient = [], torch.zeros_like(weights)
        bias_gradient, spreads = torch.zeros_like(bias), torch.zeros_like(bias)
        streams = [self.trainings[design].design.blocks(bias.numel()) for design in designs]
        for side_by_side in zip(*streams, strict=True):
            rows, blocks = side_by_side[0][0], [block for _, block in side_by_side]
            stacked = blocks[0][None] if len(blocks) == 1 else torch.stack(blocks)
            # Rows run along the last axis: a softmax over a handful of classes would not vectorise.
            logits = torch.baddbmm(bias, weights, stacked.mT).view(*labels.shape[:2], self.classes, -1)
            loss, error, spread = _cross_entropy(
                logits, labels[..., rows], None if row_weights is None else row_weights[..., rows]
            )
            losses.append(loss)
            spreads += spread.view_as(bias)
            bias_gradient += error.sum(3).view_as(bias)
            weight_gradient.baddbmm_(error.flatten(1, 2), stacked)
        count = self.trainings[0].design.count
        gradient = torch.cat([weight_gradient @ bases, bias_gradient], dim=2)
        return torch.stack(losses).cpu().double().sum(0) / count, gradient / count, spreads / count

    def _start(self, problem: int) -> Tensor:
        """An earlier fit if there is one, else the class frequencies alone."""
        design, labelling = divmod(problem, self.labellings)
        earlier = self.trainings[design].starts
        if earlier and isinstance(probe := earlier[labelling], AffineProbe):
            weights, bias = (tensor.to(self.bases.device) for tensor in probe.maps[0])
            return torch.cat([weights @ self.bases[design], bias[:, None]], dim=1).flatten()
        counts = torch.bincount(self.labels[design, labelling], minlength=self.classes).float()
        shares = counts if self.row_weights is None else (counts > 0).float()
        point = self.variances.new_zeros(self.classes, len(self.penalty))
        point[:, -1] = (shares / shares.sum()).clamp(min=1e-8).log()
        return point.flatten()


def _cross_entropy(logits: Tensor, gold: Tensor, row_weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """For logits [designs, labellings, classes, rows], which it overwrites.

    Returns the summed loss [designs, labellings], its gradient in the logits' shape, and each class's summed
    p (1 - p).
    """
    logits -= logits.amax(2, keepdim=True)
    loss = -logits.gather(2, gold)
    normaliser = logits.clamp_(min=-60).exp_().sum(2, keepdim=True)  # denormals are slow
    loss += normaliser.log()
    error = logits.div_(normaliser)
    variance = torch.addcmul(error, error, error, value=-1)
    error.scatter_add_(2, gold, logits.new_full((1,), -1.0).expand_as(gold))
    if row_weights is not None:
        for term in (loss, variance, error):
            term *= row_weights
    return loss.sum((2, 3)), error, variance.sum(3)


def fit_linear(
    design: Design,
    labels: Tensor,
    classes: int,
    l2: float,
    *,
    balance: bool = False,
    max_steps: int = 1000,
    warm: Sequence[FittedProbe] | None = None,
) -> list[AffineProbe]:
    return LinearProbe(l2, max_steps).fit(Training(design, labels, classes, balance, starts=warm))
