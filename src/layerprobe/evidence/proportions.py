"""Bounds from counts alone. A bootstrap sees too little spread when a class has few rows, or few errors."""

import numpy as np

from layerprobe.evidence.bootstrap import NORMAL_95

_GRID = np.linspace(0, 1, 2001)


def mean_of_shares(shares: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Wilson's bounds for each share of `counts` rows, combined for their mean (Zou and Donner, 2008)."""
    pull = NORMAL_95**2 / counts
    centres = (shares + pull / 2) / (1 + pull)
    reaches = np.sqrt(pull * shares * (1 - shares) + pull**2 / 4) / (1 + pull)
    below = np.linalg.norm(shares - centres + reaches) / len(shares)
    above = np.linalg.norm(centres + reaches - shares) / len(shares)
    return max(0.0, float(shares.mean() - below)), min(1.0, float(shares.mean() + above))


def area_under_curve(area: float, positives: float, negatives: float) -> tuple[float, float]:
    """The true AUROCs that could have given this one, with Hanley and McNeil's variance (Newcombe, 2006)."""
    shape = (1 - _GRID) / (2 - _GRID) + _GRID / (1 + _GRID)
    variances = (
        _GRID * (1 - _GRID) * (1 + ((positives + negatives) / 2 - 1) * shape) / (positives * negatives)
    )
    plausible = np.append(_GRID[(area - _GRID) ** 2 <= NORMAL_95**2 * variances], area)
    return float(plausible.min()), float(plausible.max())
