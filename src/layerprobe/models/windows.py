"""Reading a text that is longer than the model allows, through overlapping windows."""

import numpy as np

from layerprobe.models.alignment import Encoded


def windows_of(passage: Encoded, limit: int | None, causal: bool) -> tuple[list[list[int]], np.ndarray]:
    """The sequences to run, and [tokens, 2]: the window and position that give each token its state.

    Windows overlap by half. A token takes its state from the one where it has the most context: to its
    left in a causal model, and on its shorter side otherwise. Special tokens come from the first window.
    """
    ids, lead, trail = passage.ids, passage.lead, passage.trail
    sources = np.stack([np.zeros(len(ids), dtype=int), np.arange(len(ids))], axis=1)
    if limit is None or len(ids) <= limit:
        return [ids], sources
    end = len(ids) - trail
    size = limit - lead - trail
    starts = [*range(lead, end - size, max(1, size // 2)), end - size]
    inside = np.arange(size)
    context = inside if causal else np.minimum(inside, size - 1 - inside)
    best = np.full(len(ids), -1)
    for window, start in enumerate(starts):
        better = inside[context > best[start : start + size]]
        best[start + better] = context[better]
        sources[start + better, 0], sources[start + better, 1] = window, lead + better
    sources[end:, 1] = np.arange(limit - trail, limit)
    return [ids[:lead] + ids[start : start + size] + ids[end:] for start in starts], sources
