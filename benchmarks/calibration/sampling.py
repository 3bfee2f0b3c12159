"""The draws that several worlds share."""

import numpy as np


def split_of(train: int, dev: int, test: int) -> np.ndarray:
    return np.repeat(["train", "dev", "test"], [train, dev, test])


def zipf(count: int, offset: int = 1) -> np.ndarray:
    """Shares that fall with rank. A larger offset flattens the top."""
    weights = 1 / np.arange(offset, count + offset)
    return weights / weights.sum()


def noise(source: np.random.Generator, rows: int, width: int) -> np.ndarray:
    return source.standard_normal((rows, width), dtype=np.float32)


def grouped_noise(source: np.random.Generator, groups: np.ndarray, width: int, shared: float) -> np.ndarray:
    """[rows, width] of variance 1, of which the part `shared` is the identity of the row's group."""
    identity = noise(source, groups.max() + 1, width)[groups]
    return shared**0.5 * identity + (1 - shared) ** 0.5 * noise(source, len(groups), width)
