"""Two Gaussian classes, on which any linear probe's true scores have a closed form."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from benchmarks.calibration.sampling import grouped_noise, noise

CHANCE = {"score": 0.5, "balanced_accuracy": 0.5, "auroc": 0.5}

_TRAINING_SETS = 100
_PENALTIES = (0.003, 0.03, 0.1, 0.3, 1.0)


@dataclass(frozen=True)
class Gaussians:
    """Class 0 and class 1 have unit variance in every direction, and means that are `distance` apart.

    The best possible accuracy on equal classes is Φ(distance / 2), and the best AUROC is Φ(distance / √2).
    """

    distance: float
    width: int = 16
    in_one_feature: bool = False  # or else spread evenly over them all

    @property
    def mean(self) -> np.ndarray:
        """Of class 1. Class 0's is its negative."""
        direction = np.eye(self.width)[0] if self.in_one_feature else np.full(self.width, self.width**-0.5)
        return self.distance / 2 * direction

    def states(self, source, labels: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        if groups is None:
            spread = noise(source, len(labels), self.width)
        else:
            spread = grouped_noise(source, groups, self.width, shared=0.5)
        return (spread + np.outer(2 * labels - 1, self.mean)).astype(np.float32)

    def truths(self, run, positives: float = 0.5) -> dict[str, float]:
        """What the run's probe scores on endless new rows, of which the share `positives` is of class 1."""
        origin_and_axes = np.eye(self.width + 1, self.width, k=-1)
        log_odds = np.diff(np.log(run.probe()(origin_and_axes).astype(float)))[:, 0]
        weights, bias = log_odds[1:] - log_odds[0], log_odds[0]
        recalls = self._recalls(weights, bias)
        tested = [int(entry.name) for entry in run.result.judged.per_class if entry.support]
        return {
            "score": recalls @ [1 - positives, positives],
            "balanced_accuracy": recalls[tested].mean(),
            "auroc": ndtr(2**0.5 * weights @ self.mean / _length(weights)),
        }

    def _recalls(self, weights: np.ndarray, bias: float) -> np.ndarray:
        return ndtr((weights @ self.mean + np.array([-bias, bias])) / _length(weights))

    def fitted_accuracy(self, source, train: int, dev: int) -> tuple[float, float]:
        """The dev and true accuracy of scikit-learn's probe on fresh rows, with its penalty chosen on dev."""
        labels = source.integers(2, size=train + dev)
        states = self.states(source, labels).astype(float)
        probes = [
            LogisticRegression(C=1 / (l2 * train)).fit(states[:train], labels[:train]) for l2 in _PENALTIES
        ]
        losses = [log_loss(labels[train:], p.predict_proba(states[train:]), labels=[0, 1]) for p in probes]
        best = probes[np.argmin(losses)]
        return best.score(states[train:], labels[train:]), self._recalls(
            best.coef_[0], best.intercept_[0]
        ).mean()


def _length(weights: np.ndarray) -> float:
    """Never zero, though a heavy penalty can leave a probe with no weights at all."""
    return max(np.linalg.norm(weights), 1e-12)


@cache
def mean_accuracy(classes: Gaussians, train: int, dev: int, blank_layers: int = 0) -> float:
    """The mean over fresh training sets, when dev chooses between these states and some layers of noise."""
    source = np.random.default_rng(0)
    accuracies = []
    for _ in range(_TRAINING_SETS):
        on_dev, accuracy = classes.fitted_accuracy(source, train, dev)
        blank_on_dev = source.binomial(dev, 0.5, blank_layers) / dev
        accuracies.append(0.5 if (blank_on_dev >= on_dev).any() else accuracy)
    return float(np.mean(accuracies))
