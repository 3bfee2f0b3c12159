"""What is read from a model's logits in a trial."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

LOSS, ACCURACY, KL = range(3)


class Measure(ABC):
    """Trials run one batch at a time: unedited first, and then under each intervention."""

    predictions: np.ndarray  # [n] the numbers of the current batch's predictions

    def begin_batch(self, unedited: Tensor, predictions: np.ndarray) -> None:
        """Shown a batch's unedited logits [n, vocabulary] before any are measured."""
        self.predictions = predictions

    @abstractmethod
    def __call__(self, logits: Tensor) -> Tensor:
        """[n, vocabulary], which it may overwrite, to [n, columns]."""


class PredictionQuality(Measure):
    """The columns LOSS, top-1 ACCURACY, and KL from the unedited model.

    Where several answers tie for the top, accuracy is the chance that a draw among them is right.
    """

    def __init__(self, gold: np.ndarray | None = None) -> None:
        """Without `gold` [predictions], the model's own unedited answers are the truth."""
        self._gold = gold

    def begin_batch(self, unedited: Tensor, predictions: np.ndarray) -> None:
        gold = unedited.argmax(1) if self._gold is None else torch.from_numpy(self._gold[predictions])
        before = unedited.log_softmax(1)
        self._truth, self._chances = gold.to(unedited.device), before.exp()
        self._entropy = -torch.linalg.vecdot(self._chances, before)

    def __call__(self, logits: Tensor) -> Tensor:
        after = torch.log_softmax(logits, 1, out=logits)  # fresh memory this large is slow to come by
        loss = -after.gather(1, self._truth[:, None])[:, 0]
        cross_entropy = -(self._chances[:, None] @ after[:, :, None]).flatten()
        divergence = (cross_entropy - self._entropy).clamp(min=0)
        at_top = after.ge_(after.amax(1, keepdim=True))
        accuracy = at_top.gather(1, self._truth[:, None])[:, 0] / at_top.sum(1)
        return torch.stack([loss, accuracy, divergence], dim=1)


class TokenChances(Measure):
    """The log probabilities of given tokens [predictions, columns]."""

    def __init__(self, tokens: Tensor) -> None:
        self._tokens = tokens

    def __call__(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1).gather(1, self._tokens[self.predictions].to(logits.device))


class WeightedChances(Measure):
    """One column: all the log probabilities, summed with weights [vocabulary]."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights

    def __call__(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1) @ self._weights.to(logits.device)[:, None]
