"""Fitting a probe over tokens: mean cross-entropy + l2/2 |W|^2, by L-BFGS from zero weights.

A point is the weights [projections, width], flattened, and then the unpenalised bias. The weights are in the
eigenbasis of the tokens' covariance, where a diagonal describes the curvature well.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerprobe.devices import eigh_on_device, sent
from layerprobe.probes.design import Design, Scaling
from layerprobe.probes.lbfgs import Slopes, minimise
from layerprobe.probes.probe import ProbeKind, Training, class_weights
from layerprobe.probes.products import PLAIN, choose_arithmetic
from layerprobe.probes.sequence.probe import Running, SequenceProbe, TokenFeatures, TokenPooling

_SAMPLE_TOKENS_PER_FEATURE = 8
_SPREAD = 0.005  # a typical p (1 - p) of a fitted probe, times the share of variance that pooling leaves
_STEPS = 60
# From here, without oneDNN, a product for each text beats one long, narrow one for all.
_TOKENS_PER_OUTPUT = 8
_LEAST_LOGIT = -60  # below the largest; anything smaller only makes denormals, which are slow

_SOFTNESS = 0.1  # in logits
_SOFT_STEPS, _HARD_STEPS = 50, 30


class Stage(NamedTuple):
    """One part of a search. The objective is not convex, so its limit on steps is part of the method."""

    pooling: TokenPooling
    steps: int


@dataclass
class SequenceKind(ProbeKind):
    l2: float = 0.01
    max_steps: int = 1000

    wants_penalty_search = True

    @property
    @abstractmethod
    def pooling(self) -> TokenPooling: ...

    @abstractmethod
    def form(self) -> str:
        """What it is, in a few words for the methods paragraph."""

    def stages(self) -> list[Stage]:
        return [Stage(self.pooling, _STEPS)]

    def description(self) -> str:
        steps = sum(min(stage.steps, self.max_steps) for stage in self.stages())
        return (
            f"{self.form()}, on token states standardised with training statistics, in at most {steps} steps"
        )

    def fit(self, training: Training) -> list[SequenceProbe]:
        texts = _TrainingTexts(training.design)
        objective = _Objective(texts, training, self.l2, self.pooling)
        points, steps = objective.starts(), np.zeros(len(training.labels), dtype=int)
        for stage in self.stages():
            objective.pooling = stage.pooling
            solutions = minimise(objective, points, min(stage.steps, self.max_steps))
            points = torch.stack([solution.point for solution in solutions])
            steps += [solution.steps for solution in solutions]
        is_cut_short = any(self.max_steps < stage.steps for stage in self.stages())
        weights, biases = (part.cpu() for part in objective.unpacked(points))
        return [
            SequenceProbe(
                texts.scaling,
                own.clone(),
                bias.clone(),
                self.pooling,
                int(taken),
                last.converged or not is_cut_short,
            )
            for own, bias, taken, last in zip(weights, biases, steps, solutions, strict=True)
        ]


@dataclass
class AttentionProbe(SequenceKind):
    name = "attention"

    @property
    def pooling(self) -> TokenPooling:
        return Attention()

    def form(self) -> str:
        return "an attention probe with one head, started from mean pooling"


@dataclass
class RollingProbe(SequenceKind):
    window: int = 16

    name = "rolling"

    @property
    def pooling(self) -> TokenPooling:
        return Rolling(self.window)

    def stages(self) -> list[Stage]:
        """At the start every window ties, and a maximum has no slope to follow. So a soft one goes first."""
        return [Stage(Rolling(self.window, _SOFTNESS), _SOFT_STEPS), Stage(self.pooling, _HARD_STEPS)]

    def form(self) -> str:
        return (
            f"a linear probe that takes each class's largest mean logit over {self.window} consecutive tokens"
        )


@dataclass(frozen=True)
class Attention(TokenPooling):
    """The last projection is the query's. Where it is zero, this is the mean."""

    further_projections = 1

    def __call__(self, projected: Tensor, mask: Tensor) -> Tensor:
        return (self.shares(projected, mask) * projected[..., :-1, :]).sum(-1)

    def shares(self, projected: Tensor, mask: Tensor) -> Tensor:
        logits = projected[..., -1, :].masked_fill(~mask, -torch.inf)
        weights = (logits - logits.detach().amax(-1, keepdim=True)).clamp(min=_LEAST_LOGIT).exp() * mask
        shares = weights / weights.sum(-1, keepdim=True)
        return shares.unsqueeze(-2).expand_as(projected[..., :-1, :])

    def running(self) -> Running:
        return _RunningAttention()


class _RunningAttention:
    def __init__(self) -> None:
        self._log_total = torch.tensor(-torch.inf, dtype=torch.float64)
        self._mean = torch.tensor(0.0, dtype=torch.float64)

    def __call__(self, projected: Tensor, joins: Tensor) -> Tensor:
        values, logit, joins = projected[:, :-1].double(), projected[:, -1:].double(), joins[:, None]
        self._log_total = torch.where(joins, torch.logaddexp(self._log_total, logit), self._log_total)
        moved = self._mean + (logit - self._log_total).exp() * (values - self._mean)
        self._mean = torch.where(joins, moved, self._mean)
        return self._mean.float()


@dataclass(frozen=True)
class Rolling(TokenPooling):
    """A text shorter than the window is one window."""

    window: int
    softness: float = 0.0  # above 0, windows are averaged under a softmax of this temperature

    def __call__(self, projected: Tensor, mask: Tensor) -> Tensor:
        means, is_window = self._window_means(projected, mask)
        candidates = means.masked_fill(~is_window, -torch.inf)
        if not self.softness:
            return candidates.amax(-1)
        return self.softness * ((candidates / self.softness).logsumexp(-1) - is_window.sum(-1).log())

    def shares(self, projected: Tensor, mask: Tensor) -> Tensor:
        means, is_window = self._window_means(projected, mask)
        first = means.masked_fill(~is_window, -torch.inf).argmax(-1, keepdim=True)
        into_window = torch.arange(mask.shape[1], device=mask.device) - first
        inside = (into_window >= 0) & (into_window < self.window) & mask[:, None]
        return inside / inside.sum(-1, keepdim=True)

    def running(self) -> Running:
        return _RunningWindow(self.window)

    def _window_means(self, projected: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mean from each start [..., texts, classes, starts], and which starts fit [texts, 1, starts]."""
        window, lengths = min(self.window, mask.shape[1]), mask.sum(1)[:, None, None]
        sizes = lengths.clamp(max=window)
        sums = projected.masked_fill(~mask[:, None], 0).unfold(-1, window, 1).sum(-1)
        return sums / sizes, torch.arange(sums.shape[-1], device=mask.device) <= lengths - sizes


class _RunningWindow:
    def __init__(self, window: int) -> None:
        self._window = window
        self._counts, self._best = torch.tensor(0), torch.tensor(0.0)
        self._recent: Tensor | None = None  # [texts, classes, tokens], up to a window of them

    def __call__(self, projected: Tensor, joins: Tensor) -> Tensor:
        if self._recent is None:
            self._recent = projected.new_zeros(*projected.shape, self._window)
        moved_on = torch.cat([self._recent[..., 1:], projected[..., None]], dim=-1)
        self._recent = torch.where(joins[:, None, None], moved_on, self._recent)
        self._counts = self._counts + joins[:, None]
        mean = self._recent.sum(-1) / self._counts.clamp(1, self._window)
        self._best = torch.where(self._counts <= self._window, mean, torch.maximum(self._best, mean))
        return self._best


class _TrainingTexts:
    """The training texts' standardised tokens, in padded batches.

    As many batches as fit in the design's budget stay on the device, and the rest are read again for each
    pass. The batches are the same either way, so the budget changes the time and never the answer.
    """

    def __init__(self, design: Design) -> None:
        self._features, self._rows = TokenFeatures.of(design.features), design.rows[: design.count]
        self.device, self.width = design.device, design.width
        self.tokens = int(self._features.lengths[self._rows].sum())
        self._places = list(self._features.batches(self._rows))
        self._resident: list[tuple[Tensor, Tensor]] = []
        self._sample: list[Tensor] = []
        self.scaling = Scaling.of(self._keeping_raw_batches(design.memory))
        for number, (states, mask) in enumerate(self._resident):
            self._resident[number] = self._standardised(states, mask)

    def __iter__(self) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Places among the training rows, their states [texts, tokens, width] and the mask [texts, tokens]."""
        for number, places in enumerate(self._places):
            if number < len(self._resident):
                yield places, *self._resident[number]
            else:
                yield places, *self._standardised(*self._features.padded(self._rows[places]))

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """Approximate eigenvalues [width] and eigenvectors (columns) of the tokens' covariance."""
        sample = self.scaling(torch.cat(self._sample), self.device)
        values, vectors = eigh_on_device(sample.T @ sample / len(sample))
        return values.clamp(min=0), vectors

    def _keeping_raw_batches(self, memory: int | None) -> Iterator[Tensor]:
        """Every training token, a text at a time. The batches that fit, and a sample, are kept as they pass."""
        stride, used = max(1, self.tokens // (_SAMPLE_TOKENS_PER_FEATURE * self.width)), 0
        for places in self._places:
            states, mask = self._features.padded(self._rows[places])
            # A mask on a device would make the host wait for the number of tokens.
            real = np.flatnonzero(
                np.arange(states.shape[1]) < self._features.lengths[self._rows[places], None]
            )
            tokens = states.flatten(0, 1).index_select(0, sent(torch.from_numpy(real), states.device))
            self._sample.append(tokens[::stride].clone())
            yield from tokens.split(256) if tokens.is_cpu else [tokens]
            used += states.nbytes
            if memory is None or used <= memory:
                self._resident.append((sent(states, self.device), mask))

    def _standardised(self, states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return self.scaling(states, self.device), sent(mask, self.device)


class _Objective:
    """A problem is one labelling, and one pass over the tokens serves them all."""

    def __init__(self, texts: _TrainingTexts, training: Training, l2: float, pooling: TokenPooling) -> None:
        self.texts, self.l2, self.pooling, self.classes = texts, l2, pooling, training.classes
        self.labels = training.labels.to(texts.device)
        labels = training.labels
        weights = class_weights(labels, self.classes) if training.balance else torch.ones_like(labels)
        self.row_weights = (weights / labels.shape[1]).to(texts.device)
        variances, self.basis = texts.spectrum()
        of_weights = (_SPREAD * variances + l2).repeat(self.classes + pooling.further_projections)
        self.curvatures = torch.cat([of_weights, of_weights.new_full((self.classes,), 0.1)])
        self.product = choose_arithmetic(texts.device, texts.tokens * len(of_weights))[0].product

    def starts(self) -> Tensor:
        """[labellings, size] the class frequencies alone."""
        points = self.curvatures.new_zeros(len(self.labels), len(self.curvatures))
        shares = points.new_zeros(len(points), self.classes).scatter_add_(1, self.labels, self.row_weights)
        points[:, -self.classes :] = shares.clamp(min=1e-8).log()
        return points

    def unpacked(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [problems, projections, width] for standardised tokens, and the bias [problems, classes]."""
        rotated = points[:, : -self.classes].unflatten(1, (-1, self.texts.width))
        return rotated @ self.basis.T, points[:, -self.classes :]

    def __call__(self, problems: np.ndarray, points: Tensor) -> Slopes:
        weights, bias = self.unpacked(points)
        running = sent(torch.from_numpy(problems), points.device)
        labels, row_weights = self.labels[running], self.row_weights[running]
        losses, weight_gradient, bias_gradient = [], torch.zeros_like(weights), torch.zeros_like(bias)
        for places, states, mask in self.texts:
            by_token = self.product(states.flatten(0, 1)[None], weights.flatten(0, 1).T[None])[0]
            projected = by_token.T.reshape(*weights.shape[:2], *mask.shape).contiguous()
            own = sent(torch.from_numpy(places), points.device)
            loss, of_projected, of_bias = self._loss(
                projected, bias, mask, labels[:, own], row_weights[:, own]
            )
            losses.append(loss)
            weight_gradient += self._weighted_sums(of_projected.flatten(0, 1), states).view_as(weights)
            bias_gradient += of_bias
        weight_gradient = (weight_gradient + self.l2 * weights) @ self.basis
        values = torch.stack([*losses, self.l2 / 2 * weights.square().sum((1, 2))]).cpu().double().sum(0)
        gradients = torch.cat([weight_gradient.flatten(1), bias_gradient], dim=1)
        return Slopes(values.numpy(), gradients, self.curvatures.expand_as(points))

    def _weighted_sums(self, factors: Tensor, states: Tensor) -> Tensor:
        """[outputs, width] from factors [outputs, texts, tokens] and states [texts, tokens, width]."""
        if self.product is PLAIN.product and states.shape[1] >= _TOKENS_PER_OUTPUT * len(factors):
            return torch.bmm(factors.transpose(0, 1), states).sum(0)
        return self.product(factors.flatten(1)[None], states.flatten(0, 1)[None])[0]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _loss(
        self, projected: Tensor, bias: Tensor, mask: Tensor, gold: Tensor, row_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For projections [problems, projections, texts, tokens]: the loss, and its gradient in them and the bias."""
        projected, bias = projected.clone().requires_grad_(), bias.clone().requires_grad_()
        logits = self.pooling(projected.transpose(1, 2), mask.clone()) + bias[:, None]
        nats = -logits.log_softmax(2).gather(2, gold.clone()[..., None])[..., 0]
        loss = (nats * row_weights.clone()).sum(1)
        of_projected, of_bias = torch.autograd.grad(loss.sum(), (projected, bias))
        return loss.detach(), of_projected, of_bias
