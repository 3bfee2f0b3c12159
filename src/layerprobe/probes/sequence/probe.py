"""A fitted probe over tokens: a linear map of each token, then a rule that pools the results."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerprobe.probes.design import Features
from layerprobe.probes.probe import FittedProbe
from layerprobe.probes.running import Running
from layerprobe.probes.scaling import Scaling
from layerprobe.probes.sequence.features import TokenFeatures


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
        return self.pooling.shares(self.weights @ self.scaling(states).mT, mask)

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
        texts = TokenFeatures.of(features)
        logits = torch.empty(len(probes), len(rows), probes[0].outputs, device=device)
        for places in texts.batches(rows):
            states, mask = texts.padded(rows[places])
            standardised, mask = probes[0].scaling(states, device), mask.to(device)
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
        weights, bias = self.weights.to(tokens.device), self.bias.to(tokens.device)
        return self.pooling(weights @ tokens.mT, mask) + bias
