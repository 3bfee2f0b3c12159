"""A ReLU network as a probe, trained by Adam and stopped early on dev."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import torch
from torch import Tensor
from torch.nn import functional

from layerprobe.devices import sent
from layerprobe.probes.probe import AffineProbe, ProbeKind, Training, class_weights

_LEARNING_RATE = 1e-3
_BATCH_ROWS = 256
_LEAST_STEPS_PER_EPOCH = 60  # a small set is passed over several times between looks at dev
_PATIENCE = 4
_MOST_EPOCHS = 100
_TRAINING_COPIES = 5  # of the weights: themselves, their gradients, Adam's two moments and the best so far
_ROWS_SCORED_AT_ONCE = 8192


@dataclass
class MlpProbe(ProbeKind):
    hidden: tuple[int, ...] = (1000,)
    dropout: float = 0.0
    l2: float = 0.0
    max_epochs: int = _MOST_EPOCHS
    seed: int = 0

    name = "mlp"

    def fit(self, training: Training) -> list[AffineProbe]:
        return [self._fit_one(training, labelling) for labelling in range(len(training.labels))]

    def description(self) -> str:
        shape = f"hidden width {' and '.join(map(str, self.hidden))}, dropout {self.dropout:g}"
        return f"an MLP ({shape}), stopped early on the development score"

    def memory(self, width: int, outputs: int, labellings: int, rows: int) -> int:
        weights = sum(before * after for before, after in pairwise([width, *self.hidden, outputs]))
        return 4 * (weights * (_TRAINING_COPIES + labellings) + 2 * _ROWS_SCORED_AT_ONCE * sum(self.hidden))

    def _fit_one(self, training: Training, labelling: int) -> AffineProbe:
        """Each epoch without a better dev score halves the learning rate.

        Stopping goes by the score and not the loss: a control's loss on unseen words rises as soon as it
        starts to memorise, and stopping there would inflate selectivity.
        """
        assert training.dev_score is not None
        network = _Network(self, training, labelling)
        best, best_score, stalls, epochs = network.snapshot(), -torch.inf, 0, 0
        while stalls < _PATIENCE and epochs < min(self.max_epochs, _MOST_EPOCHS):
            network.train_one_epoch()
            epochs += 1
            latest = network.snapshot()
            if (score := training.dev_score(labelling, latest)) > best_score:
                best, best_score = latest, score
            else:
                stalls += 1
                network.halve_learning_rate()
        return AffineProbe(best.scaling, best.maps, steps=epochs, converged=stalls == _PATIENCE)


class _Network:
    def __init__(self, probe: MlpProbe, training: Training, labelling: int) -> None:
        self.design, self.dropout, device = training.design, probe.dropout, training.design.device
        self.order = torch.Generator().manual_seed(probe.seed)
        self.noise = torch.Generator(device).manual_seed(probe.seed)
        sizes = pairwise([self.design.width, *probe.hidden, training.classes])
        self.maps = [self._initial_map(inputs, outputs) for inputs, outputs in sizes]
        groups: list[dict] = [
            {"params": [weights for weights, _ in self.maps], "weight_decay": probe.l2},
            {"params": [bias for _, bias in self.maps]},
        ]
        self.optimiser = torch.optim.Adam(groups, lr=_LEARNING_RATE, fused=True)
        labels = training.labels[labelling]
        weights = (
            class_weights(labels[None], training.classes)[0] if training.balance else torch.ones(len(labels))
        )
        self.labels, self.row_weights = labels.to(device), weights.to(device)

    def snapshot(self) -> AffineProbe:
        return AffineProbe.on(self.design, *self.maps)

    @torch.enable_grad()
    def train_one_epoch(self) -> None:
        steps_per_pass = ceil(self.design.count / _BATCH_ROWS)
        for _ in range(ceil(_LEAST_STEPS_PER_EPOCH / steps_per_pass)):
            for chosen in torch.randperm(self.design.count, generator=self.order).split(_BATCH_ROWS):
                logits = self._logits(self.design.take(chosen))
                places = sent(chosen, logits.device)
                losses = functional.cross_entropy(logits, self.labels[places], reduction="none")
                self.optimiser.zero_grad()
                (losses * self.row_weights[places]).mean().backward()
                self.optimiser.step()

    def halve_learning_rate(self) -> None:
        for group in self.optimiser.param_groups:
            group["lr"] /= 2

    def _logits(self, rows: Tensor) -> Tensor:
        for weights, bias in self.maps[:-1]:
            rows = functional.linear(rows, weights, bias).relu()
            if self.dropout:
                kept = torch.rand(rows.shape, generator=self.noise, device=rows.device) >= self.dropout
                rows = rows * kept / (1 - self.dropout)
        return functional.linear(rows, *self.maps[-1])

    def _initial_map(self, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
        weights = (2 * torch.rand(outputs, inputs, generator=self.order) - 1) / inputs**0.5
        bias = torch.zeros(outputs, device=self.design.device, requires_grad=True)
        return weights.to(self.design.device).requires_grad_(), bias
