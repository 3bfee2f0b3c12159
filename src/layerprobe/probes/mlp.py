"""A ReLU network as a probe, trained by Adam and stopped early on dev."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from layerprobe.probes.design import Design
from layerprobe.probes.linear import class_weights
from layerprobe.probes.probe import FittedProbe

_LEARNING_RATE = 1e-3
_BATCH_ROWS = 256
_LEAST_STEPS_PER_EPOCH = 60  # a small set is passed over several times between looks at dev
_PATIENCE = 4
_MOST_EPOCHS = 100


def fit_mlp(
    design: Design,
    labels: Tensor,
    classes: int,
    dev_score: Callable[[FittedProbe], float],
    *,
    hidden: Sequence[int],
    dropout: float,
    l2: float,
    balance: bool,
    max_steps: int,
    seed: int,
) -> FittedProbe:
    """Fit one head, `labels` [rows]. Each epoch without a better dev score halves the learning rate.

    Stopping goes by the score and not the loss: a control's loss on unseen words rises as soon as it
    starts to memorise, and stopping there would inflate selectivity.
    """
    device = design.device
    order, noise = torch.Generator().manual_seed(seed), torch.Generator(device).manual_seed(seed)
    maps = [_initial_map(sizes, order, device) for sizes in pairwise([design.width, *hidden, classes])]
    groups: list[dict] = [
        {"params": [w for w, _ in maps], "weight_decay": l2},
        {"params": [b for _, b in maps]},
    ]
    optimiser = torch.optim.Adam(groups, lr=_LEARNING_RATE, fused=True)
    weights = (class_weights(labels[None], classes)[0] if balance else torch.ones(len(labels))).to(device)
    labels = labels.to(device)
    passes = -(-_LEAST_STEPS_PER_EPOCH // -(-design.count // _BATCH_ROWS))

    def step(chosen: Tensor) -> None:
        rows = design.take(chosen)
        for weight, bias in maps[:-1]:
            rows = functional.linear(rows, weight, bias).relu()
            if dropout:
                rows = (
                    rows * (torch.rand(rows.shape, generator=noise, device=device) >= dropout) / (1 - dropout)
                )
        losses = functional.cross_entropy(
            functional.linear(rows, *maps[-1]), labels[chosen], reduction="none"
        )
        optimiser.zero_grad()
        (losses * weights[chosen]).mean().backward()
        optimiser.step()

    best, best_score, stalls, epochs = maps, -torch.inf, 0, 0
    while stalls < _PATIENCE and epochs < min(max_steps, _MOST_EPOCHS):
        with torch.enable_grad():
            for _ in range(passes):
                for chosen in torch.randperm(design.count, generator=order).split(_BATCH_ROWS):
                    step(chosen)
        epochs += 1
        if (score := dev_score(FittedProbe.on(design, *maps))) > best_score:
            best, best_score = [(w.detach().clone(), b.detach().clone()) for w, b in maps], score
        else:
            stalls += 1
            for group in optimiser.param_groups:
                group["lr"] /= 2
    return FittedProbe.on(design, *best, steps=epochs, converged=stalls == _PATIENCE)


def _initial_map(
    sizes: tuple[int, int], source: torch.Generator, device: torch.device
) -> tuple[Tensor, Tensor]:
    inputs, outputs = sizes
    weights = (2 * torch.rand(outputs, inputs, generator=source) - 1) / inputs**0.5
    return weights.to(device).requires_grad_(), torch.zeros(outputs, device=device, requires_grad=True)
