"""Directions that tell bases from sources, fitted on states [sides, regions, heads, width]."""

from collections.abc import Callable

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import normalize

from layerprobe.seeds import generator

PROBE_L2 = 0.01

Fit = Callable[[Tensor, Tensor], Tensor]
"""Gets the bases' and the sources' states, each [pairs, width]; returns a vector [width] of any length."""


def mean_difference(bases: Tensor, sources: Tensor) -> Tensor:
    return (sources - bases).mean(0)


def probe_weights(bases: Tensor, sources: Tensor) -> Tensor:
    """All features share one scale. Standardising each would turn the direction toward the quietest."""
    rows = torch.cat([bases, sources]).double()
    rows -= rows.mean(0)
    rows /= rows.square().mean().sqrt()
    probe = LogisticRegression(C=1 / (PROBE_L2 * len(rows)), max_iter=1000)
    return torch.from_numpy(probe.fit(rows.numpy(), np.repeat([0, 1], len(bases))).coef_[0]).float()


FITS: dict[str, Fit] = {"mean": mean_difference, "probe": probe_weights}


def fitted_directions(fit: Fit, states: Tensor, present: np.ndarray, training: np.ndarray) -> Tensor:
    """Unit vectors [rounds, regions, heads, width], or zero where no training pair shows a difference.

    `present` is [pairs, regions], and `training` [rounds, pairs].
    """
    directions = torch.zeros(len(training), *states.shape[1:])
    for round_, region, head in np.ndindex(*directions.shape[:3]):
        used = torch.from_numpy(training[round_] & present[:, region])
        bases, sources = states[0::2, region, head][used], states[1::2, region, head][used]
        if not torch.equal(bases, sources):
            directions[round_, region, head] = fit(bases, sources)
    return normalize(directions, dim=-1)


def random_directions(shape: tuple[int, ...], *identity: str | int) -> Tensor:
    """Unit vectors along the last axis."""
    return normalize(torch.from_numpy(generator(*identity).standard_normal(shape, dtype=np.float32)), dim=-1)


def along(directions: Tensor, differences: Tensor) -> Tensor:
    """The part of each difference that lies along its unit direction."""
    return directions * (directions * differences).sum(-1, keepdim=True)
