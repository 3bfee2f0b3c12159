"""Pooling a text as it grows, one token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

Running = Callable[[Tensor, Tensor], Tensor]
"""Gets a value [texts, size] for each text, and which of them join their text [texts]. It remembers those.

It returns what is known of each text so far, which means nothing until the text has a token.
"""


class RunningMean:
    def __init__(self) -> None:
        self._totals, self._counts = torch.tensor(0.0, dtype=torch.float64), torch.tensor(0)

    def __call__(self, states: Tensor, joins: Tensor) -> Tensor:
        self._totals = self._totals + torch.where(joins[:, None], states.double(), 0)
        self._counts = self._counts + joins[:, None]
        return (self._totals / self._counts.clamp(min=1)).float()


class RunningMaximum:
    def __init__(self) -> None:
        self._largest = torch.tensor(-torch.inf)

    def __call__(self, states: Tensor, joins: Tensor) -> Tensor:
        self._largest = torch.where(joins[:, None], torch.maximum(self._largest, states), self._largest)
        return self._largest


class RunningLast:
    def __init__(self) -> None:
        self._last = torch.tensor(0.0)

    def __call__(self, states: Tensor, joins: Tensor) -> Tensor:
        self._last = torch.where(joins[:, None], states, self._last)
        return self._last


RUNNING_RULES: dict[str, Callable[[], Running]] = {
    "mean": RunningMean,
    "max": RunningMaximum,
    "last": RunningLast,
}
