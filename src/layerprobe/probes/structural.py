"""Hewitt and Manning's probes: a projection under which squared lengths are tree distances, or depths."""

from collections.abc import Sequence

import torch
from torch import Tensor

from layerprobe.devices import sent
from layerprobe.probes.design import Design
from layerprobe.probes.probe import AffineProbe

_SENTENCES_PER_STEP = 20
_LEARNING_RATE = 1e-3
_INITIAL_RANGE = 0.05
_DEFAULT_STEPS = 4000
_MOST_EPOCHS = 40
_INPUT_NORM = 8.0  # standardised states are shrunk to this length, at which Adam's steps are fine enough


def default_epochs(sentences: int) -> int:
    return min(_MOST_EPOCHS, max(1, round(_DEFAULT_STEPS * _SENTENCES_PER_STEP / sentences)))


def squared_distances(projected: Tensor) -> Tensor:
    """[sentences, words, rank] to [sentences, words, words], by the Gram matrix."""
    gram = projected @ projected.mT
    lengths = gram.diagonal(dim1=1, dim2=2)
    return lengths[:, :, None] + lengths[:, None, :] - 2 * gram


def fit_structural(
    design: Design, places: Sequence[Tensor], gold: Sequence[Tensor], rank: int, epochs: int, seed: int
) -> AffineProbe:
    """Adam on the absolute error, with a learning rate that falls linearly to zero.

    Sentences come grouped by length, so nothing is padded: `places[i]` is [sentences, words] rows of the
    design, and `gold[i]` is either distances [sentences, words, words] or depths [sentences, words].
    """
    source, shrink = torch.Generator().manual_seed(seed), _INPUT_NORM / design.width**0.5
    weights = ((2 * torch.rand(rank, design.width, generator=source) - 1) * _INITIAL_RANGE).to(design.device)
    optimiser = torch.optim.Adam([weights], lr=_LEARNING_RATE, fused=True)
    steps = [batch for _ in range(epochs) for batch in _epoch(places, source)]
    for step, (length, chosen) in enumerate(steps):
        rows, truth = design.take(places[length][chosen].flatten()), sent(gold[length][chosen], design.device)
        projected = (rows @ weights.T).mul_(shrink).view(len(chosen), -1, rank)
        if truth.ndim == 3:
            signs = (squared_distances(projected) - truth).sign_()
            pull = 4 * (signs.sum(2, keepdim=True) * projected - signs @ projected)
        else:
            pull = 2 * (projected.square().sum(2) - truth).sign_()[..., None] * projected
        weights.grad = pull.flatten(0, 1).T @ rows * (shrink / truth[0].numel() / _SENTENCES_PER_STEP)
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / len(steps))
        optimiser.step()
    return AffineProbe.on(design, (weights * shrink, torch.zeros(rank)), steps=epochs)


def _epoch(places: Sequence[Tensor], source: torch.Generator) -> list[tuple[int, Tensor]]:
    batches = [
        (length, chosen)
        for length, sentences in enumerate(places)
        for chosen in torch.randperm(len(sentences), generator=source).split(_SENTENCES_PER_STEP)
    ]
    return [batches[index] for index in torch.randperm(len(batches), generator=source)]
