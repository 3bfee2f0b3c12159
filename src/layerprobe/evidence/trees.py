"""Dependency trees as matrices, control trees, and Hewitt and Manning's measures.

Every array holds sentences of one length: [sentences, words] or [sentences, words, words].
"""

import numpy as np

from layerprobe.evidence.bootstrap import ratio
from layerprobe.evidence.controls import key_draws

SPEARMAN_LENGTHS = range(5, 51)
_CONTROL_DIMENSIONS = 3


def tree_geometry(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Distances and depths, from each word's parent (-1 for the root)."""
    sentences, words = np.meshgrid(*map(np.arange, parents.shape), indexing="ij")
    above = np.zeros((*parents.shape, parents.shape[1]), dtype=np.float32)  # each word, and its ancestors
    current = words
    while (climbing := current >= 0).any():
        above[sentences[climbing], words[climbing], current[climbing]] = 1
        current = np.where(climbing, parents[sentences, current], -1)
    heights = above.sum(2)
    return heights[:, :, None] + heights[:, None, :] - 2 * above @ above.transpose(0, 2, 1), heights - 1


def spanning_parents(distances: np.ndarray, included: np.ndarray) -> np.ndarray:
    """Prim's minimum spanning tree over the included words: each one's parent, or -1."""
    sentences = np.arange(len(distances))
    parents = np.full(included.shape, -1)
    nearest = np.full(included.shape, np.inf)
    waiting, latest = included.copy(), included.argmax(1)
    for _ in range(included.shape[1] - 1):
        waiting[sentences, latest] = False
        reach = distances[sentences, latest]
        closer = waiting & (reach < nearest)
        nearest, parents = np.where(closer, reach, nearest), np.where(closer, latest[:, None], parents)
        latest = np.where(waiting, nearest, np.inf).argmin(1)
    return parents


def control_points(keys: np.ndarray, seed: int) -> np.ndarray:
    """[rows, 3]: a random point for each word type."""
    axes = range(_CONTROL_DIMENSIONS * seed, _CONTROL_DIMENSIONS * (seed + 1))
    return np.stack([key_draws(keys, axis) for axis in axes], axis=1)


def control_distances(points: np.ndarray) -> np.ndarray:
    """Distances in the minimum spanning tree of each sentence's points, which its word types alone decide."""
    gaps = np.linalg.norm(points[:, :, None] - points[:, None, :], axis=3)
    return tree_geometry(spanning_parents(gaps, np.ones(points.shape[:2], dtype=bool)))[0]


def attachment(
    predicted: np.ndarray, gold: np.ndarray, included: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Undirected gold edges found, and their number. Punctuation is left out of both trees."""
    found, truth = spanning_parents(predicted, included), spanning_parents(gold, included)
    reverse = np.take_along_axis(found, np.maximum(truth, 0), axis=1) == np.arange(truth.shape[1])
    return ((truth >= 0) & ((found == truth) | reverse)).sum(1), (truth >= 0).sum(1)


def root_found(predicted_depths: np.ndarray, depths: np.ndarray, included: np.ndarray) -> np.ndarray:
    """Whether the shallowest word that is not punctuation is the root."""
    return np.where(included, predicted_depths, np.inf).argmin(1) == depths.argmin(1)


def spearman(predicted: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """Along the last axis; 0 where either side is constant."""
    from scipy import stats  # slow to import, and a sweep never needs it

    x, y = (stats.rankdata(values, axis=-1) - (values.shape[-1] + 1) / 2 for values in (predicted, gold))
    return np.nan_to_num(ratio((x * y).sum(-1), np.sqrt((x * x).sum(-1) * (y * y).sum(-1))))


def edges_of(parents: np.ndarray) -> list[tuple[int, int]]:
    """One sentence's tree as (left, right) pairs."""
    return sorted(
        (min(word, parent), max(word, parent)) for word, parent in enumerate(parents.tolist()) if parent >= 0
    )
