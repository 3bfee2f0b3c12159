"""Control tasks (Hewitt and Liang, 2019): labels that can be memorised but not inferred."""

from collections.abc import Collection
from typing import Any

import numpy as np

from layerprobe.errors import LayerprobeError
from layerprobe.seeds import stable_hash

_SEEDS_PER_RUN = 100


def control_labels(
    keys: Collection[Any], labels: Collection[Any], *, seed: int = 0, uniform: bool = False
) -> np.ndarray:
    """A control label for each key: a pure function of the seed, the key and the distribution of `labels`.

    Pass the training labels, and the same ones for every split.
    """
    if not len(labels) or any(label is None for label in labels):
        raise LayerprobeError("control_labels needs training labels to draw from, with none missing.")
    names = np.array([str(key) for key in (keys.tolist() if hasattr(keys, "tolist") else keys)], dtype=object)
    return drawn_labels(names, np.asarray(labels), seed, uniform=uniform)


def control_seeds(seed: int, count: int) -> list[int]:
    """Runs with different seeds share no control."""
    return [seed * _SEEDS_PER_RUN + index for index in range(count)]


def key_draws(keys: np.ndarray, seed: int) -> np.ndarray:
    """[rows] numbers in [0, 1) that depend on the seed and the row's key alone."""
    draws = {key: (stable_hash(seed, "control", str(key)) >> 10) / 2**53 for key in set(keys)}
    return np.array([draws[key] for key in keys])


def drawn_labels(
    keys: np.ndarray, train_labels: np.ndarray, seed: int, *, uniform: bool = False
) -> np.ndarray:
    """One label for each key, drawn from the training labels ([rows], or [rows, outputs] of numbers).

    Nothing depends on the order or the split of the keys, so every split gets the same table.
    """
    distinct, counts = np.unique(train_labels, axis=0 if train_labels.ndim > 1 else None, return_counts=True)
    edges = np.cumsum(np.ones_like(counts) if uniform else counts)
    return distinct[np.searchsorted(edges / edges[-1], key_draws(keys, seed), side="right")]
