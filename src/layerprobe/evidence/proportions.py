"""Bounds from counts alone. A bootstrap sees too little spread when a class has few rows, or few errors."""

import numpy as np
from scipy import special

from layerprobe.evidence.bootstrap import NORMAL_95

_GRID = np.linspace(0, 1, 2001)


def independent_rows(values: np.ndarray, classes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[classes]: each one's rows, discounted by how alike `values` are among the rows that share a group."""
    rows = np.bincount(classes).astype(float)
    _, firsts, cells, sizes = np.unique(
        groups * len(rows) + classes, return_index=True, return_inverse=True, return_counts=True
    )
    pairs = np.bincount(classes[firsts], sizes * (sizes - 1.0), minlength=len(rows))
    if not pairs.any():
        return rows
    departures = values - (np.bincount(classes, values) / np.maximum(rows, 1))[classes]
    # Measured within the groups, where even a few of them give many rows to go by.
    within = ((departures - (np.bincount(cells, departures) / sizes)[cells]) ** 2).sum() / (
        len(cells) - len(sizes)
    )
    total = (departures**2).sum() / max(1, len(cells) - np.count_nonzero(rows))
    likeness = max(0.0, 1 - within / total) if total > 0 else 0.0
    return rows**2 / np.maximum(rows + likeness * pairs, 1)


def mean_of_shares(shares: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Wilson's bounds for each share of `counts` rows, combined for their mean (Zou and Donner, 2008)."""
    pull = NORMAL_95**2 / counts
    centres = (shares + pull / 2) / (1 + pull)
    reaches = np.sqrt(pull * shares * (1 - shares) + pull**2 / 4) / (1 + pull)
    below = np.linalg.norm(shares - centres + reaches) / len(shares)
    above = np.linalg.norm(centres + reaches - shares) / len(shares)
    return max(0.0, float(shares.mean() - below)), min(1.0, float(shares.mean() + above))


def area_under_curve(area: float, positives: float, negatives: float, groups: float) -> tuple[float, float]:
    """The true AUROCs that could have given this one, with Hanley and McNeil's variance (Newcombe, 2006).

    The two counts were estimated from `groups` groups, so Student's t takes the place of the normal bound.
    """
    shape = (1 - _GRID) / (2 - _GRID) + _GRID / (1 + _GRID)
    variances = (
        _GRID * (1 - _GRID) * (1 + ((positives + negatives) / 2 - 1) * shape) / (positives * negatives)
    )
    plausible = np.append(
        _GRID[(area - _GRID) ** 2 <= special.stdtrit(groups - 1, 0.975) ** 2 * variances], area
    )
    return float(plausible.min()), float(plausible.max())
