"""A fitted probe over tokens: a linear map of each token, then a rule that pools the results.

Also the ragged features that it reads, and the plain pooling rules as they run over a growing text.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerprobe.devices import sent
from layerprobe.probes.design import DEVICE_BLOCK_VALUES, Features, Scaling
from layerprobe.probes.probe import FittedProbe

_BATCH_VALUES = 1 << 22  # stays in cache between the two products that use it, and repays the small steps

Running = Callable[[Tensor, Tensor], Tensor]
"""Gets a value [texts, size] for each text, and which of them join their text [texts]. It remembers those.

It returns what is known of each text so far, which means nothing until the text has a token.
"""


class TokenPooling(ABC):
    """Turns each token's projections into a text's logits.

    `projected` is [..., texts, projections, tokens], with a projection for each class first. `mask` is
    [texts, tokens], with any padding at the end.
    """

    further_projections = 0

    @abstractmethod
    def __call__(self, projected: Tensor, mask: Tensor) -> Tensor:
        """[..., texts, classes]"""

    @abstractmethod
    def shares(self, projected: Tensor, mask: Tensor) -> Tensor:
        """[..., texts, classes, tokens] how much each token counts in each class's logit. They sum to 1."""

    @abstractmethod
    def running(self) -> Running:
        """The same, a token at a time: from [texts, projections] to [texts, classes]."""


@dataclass(frozen=True, repr=False)
class SequenceProbe(FittedProbe):
    scaling: Scaling  # of single tokens
    weights: Tensor  # [projections, width]
    bias: Tensor  # [classes]
    pooling: TokenPooling
    steps: int = 0
    converged: bool = True

    @property
    def width(self) -> int:
        return self.weights.shape[1]

    @property
    def outputs(self) -> int:
        return len(self.bias)

    def on_standardised(self, rows: Tensor) -> Tensor:
        """Each row is read as a text of one token."""
        return self._on_standardised_tokens(rows[:, None], rows.new_ones(len(rows), 1, dtype=torch.bool))

    def on_tokens(self, states: Tensor, mask: Tensor) -> Tensor:
        """Raw [texts, tokens, width], with any padding at the end, to logits [texts, classes]."""
        return self._on_standardised_tokens(self.scaling(states), mask)

    def shares(self, states: Tensor, mask: Tensor) -> Tensor:
        """For the same inputs, each token's weight in each class's logit: [texts, classes, tokens]."""
        return self.pooling.shares(sent(self.weights, states.device) @ self.scaling(states).mT, mask)

    def running(self) -> Running:
        """From one more raw state of each text [texts, width] to its logits so far."""
        pooled = self.pooling.running()
        return lambda states, joins: pooled(self.scaling(states) @ self.weights.T, joins) + self.bias

    @classmethod
    def outputs_of(
        cls,
        probes: Sequence["SequenceProbe"],
        features: Features,
        rows: np.ndarray,
        device: torch.device | None,
    ) -> Iterator[Tensor]:
        texts, device = TokenFeatures.of(features), device or features.device
        logits = torch.empty(len(probes), len(rows), probes[0].outputs, device=device)
        for places in texts.batches(rows):
            states, mask = texts.padded(rows[places])
            standardised, mask = probes[0].scaling(states, device), sent(mask, device)
            logits[:, places] = torch.stack([p._on_standardised_tokens(standardised, mask) for p in probes])
        yield logits

    def tensors(self) -> dict[str, Tensor]:
        scaling = {"mean": self.scaling.mean, "inverse_scale": self.scaling.inverse_scale}
        return scaling | {"token_weights": self.weights, "bias": self.bias}

    @classmethod
    def from_tensors(cls, named: dict[str, Tensor], pooling: TokenPooling) -> "SequenceProbe":
        return cls(
            Scaling(named["mean"], named["inverse_scale"]), named["token_weights"], named["bias"], pooling
        )

    def _on_standardised_tokens(self, tokens: Tensor, mask: Tensor) -> Tensor:
        weights, bias = sent(self.weights, tokens.device), sent(self.bias, tokens.device)
        return self.pooling(weights @ tokens.mT, mask) + bias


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

    @property
    def device(self) -> torch.device:
        return self.tokens.device

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        means = torch.empty(len(rows), self.shape[1], device=self.device)
        for places in self.batches(rows):
            states, mask = self.padded(rows[places])
            shares = mask / mask.sum(1, keepdim=True)
            means[places] = (shares[:, None] @ states.float())[:, 0]
        return means

    def batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Places in `rows`, for a bounded number of tokens at a time, in texts of similar length."""
        order = np.argsort(-self.lengths[rows], kind="stable")
        start, values = 0, _BATCH_VALUES if self.device.type == "cpu" else DEVICE_BLOCK_VALUES
        while start < len(order):
            longest = self.lengths[rows[order[start]]]
            size = max(1, values // (longest * self.shape[1]))
            yield order[start : start + size]
            start += size

    def padded(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """States [rows, tokens, width] and their mask [rows, tokens]. Padding repeats a text's last token."""
        lengths = self.lengths[rows, None]
        positions = np.arange(lengths.max())
        token_rows = self.starts[rows, None] + np.minimum(positions, lengths - 1)
        states = self.tokens[token_rows.ravel()].view(*token_rows.shape, -1)
        return states, sent(torch.from_numpy(positions < lengths), states.device)


class _RunningMean:
    def __init__(self) -> None:
        self._totals, self._counts = torch.tensor(0.0, dtype=torch.float64), torch.tensor(0)

    def __call__(self, states: Tensor, joins: Tensor) -> Tensor:
        self._totals = self._totals + torch.where(joins[:, None], states.double(), 0)
        self._counts = self._counts + joins[:, None]
        return (self._totals / self._counts.clamp(min=1)).float()


class _RunningMaximum:
    def __init__(self) -> None:
        self._largest = torch.tensor(-torch.inf)

    def __call__(self, states: Tensor, joins: Tensor) -> Tensor:
        self._largest = torch.where(joins[:, None], torch.maximum(self._largest, states), self._largest)
        return self._largest


class _RunningLast:
    def __init__(self) -> None:
        self._last = torch.tensor(0.0)

    def __call__(self, states: Tensor, joins: Tensor) -> Tensor:
        self._last = torch.where(joins[:, None], states, self._last)
        return self._last


RUNNING_RULES: dict[str, Callable[[], Running]] = {
    "mean": _RunningMean,
    "max": _RunningMaximum,
    "last": _RunningLast,
}
