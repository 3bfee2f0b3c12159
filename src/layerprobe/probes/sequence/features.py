"""Rows that are whole texts, each with a state for every token."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerprobe.probes.design import Features

_BATCH_VALUES = 1 << 22  # stays in cache between the two products that use it, and repays the small steps


@dataclass(frozen=True)
class TokenFeatures:
    """Ragged features. Indexed like any others, they give the mean of each text's tokens."""

    tokens: Features  # [tokens, width]
    starts: np.ndarray  # [rows] each text's first row in `tokens`
    lengths: np.ndarray  # [rows] at least 1

    @classmethod
    def of(cls, features: Features) -> "TokenFeatures":
        """Ordinary features, such as the floor's, are texts of one token each."""
        if isinstance(features, TokenFeatures):
            return features
        count = features.shape[0]
        return cls(features, np.arange(count), np.ones(count, dtype=int))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts), self.tokens.shape[1]

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        means = torch.empty(len(rows), self.shape[1])
        for places in self.batches(rows):
            states, mask = self.padded(rows[places])
            shares = mask / mask.sum(1, keepdim=True)
            means[places] = (shares[:, None] @ states.float())[:, 0]
        return means

    def batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Places in `rows`, for a bounded number of tokens at a time, in texts of similar length."""
        order = np.argsort(-self.lengths[rows], kind="stable")
        start = 0
        while start < len(order):
            longest = self.lengths[rows[order[start]]]
            size = max(1, _BATCH_VALUES // (longest * self.shape[1]))
            yield order[start : start + size]
            start += size

    def padded(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """States [rows, tokens, width] and their mask [rows, tokens]. Padding repeats a text's last token."""
        lengths = self.lengths[rows, None]
        positions = np.arange(lengths.max())
        token_rows = self.starts[rows, None] + np.minimum(positions, lengths - 1)
        states = self.tokens[token_rows.ravel()].view(*token_rows.shape, -1)
        return states, torch.from_numpy(positions < lengths)
