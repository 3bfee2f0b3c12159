"""Attention's keys and values from one pass, so that another can leave out the tokens that it shares."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import DynamicCache


def empty_cache() -> DynamicCache:
    """It keeps every token of every block, even where a sliding window would let some go."""
    return DynamicCache()


class Prefixes:
    """The caches that equally long batches filled, as one. Only a proof shows that a model can use it."""

    def __init__(self, caches: Sequence[DynamicCache]) -> None:
        self._blocks = [  # each [rows, heads, tokens, head width]
            (torch.cat([layer.keys for layer in layers]), torch.cat([layer.values for layer in layers]))
            for layers in zip(*(cache.layers for cache in caches), strict=True)
        ]

    def cache(self, rows: Tensor, length: int, skipped_blocks: int) -> DynamicCache:
        """The first `length` tokens of these rows. A block that will not run is only asked for its length."""
        cache = empty_cache()
        for block, (keys, values) in enumerate(self._blocks):
            some = rows[:1] if block < skipped_blocks else rows
            cache.update(
                keys[some.to(keys.device), :, :length], values[some.to(keys.device), :, :length], block
            )
        return cache
