"""What fitted probes say about held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch

from layerprobe.probes.design import Features
from layerprobe.probes.probe import FittedProbe


@dataclass(frozen=True, repr=False)
class Predictions:
    predicted: np.ndarray  # [labellings, rows] class numbers, or [labellings, rows, outputs] values
    bits: np.ndarray | None = None  # [labellings, rows] -log2 p(gold); NaN for a class that train lacks
    log_probabilities: np.ndarray | None = None  # [1, rows, ranked classes] under the real labelling

    @property
    def odds(self) -> np.ndarray:
        """[rows] log odds of the second of two classes."""
        assert self.log_probabilities is not None
        return self.log_probabilities[0, :, 1] - self.log_probabilities[0, :, 0]

    @property
    def ranking_scores(self) -> np.ndarray | None:
        """[rows, ranked classes or outputs]; None for a baseline that only names a class."""
        if self.predicted.ndim == 3:
            return self.predicted[0]
        return None if self.log_probabilities is None else self.log_probabilities[0]


def joined(parts: Sequence[Predictions]) -> Predictions:
    """One after another, along the rows."""
    if len(parts) == 1:
        return parts[0]
    columns = ([getattr(part, field.name) for part in parts] for field in fields(Predictions))
    arrays: list = [None if any(a is None for a in some) else np.concatenate(some, 1) for some in columns]
    return Predictions(*arrays)


def predict(
    probes: Sequence[FittedProbe],
    features: Features,
    rows: np.ndarray,
    labellings: np.ndarray,
    ranked_classes: np.ndarray | slice = slice(2),
    device: torch.device | None = None,
) -> Predictions:
    """The probes share one scaling. `labellings` holds each one's labels for every row of `features`."""
    parts, done = [], 0
    for outputs in probes[0].outputs_of(probes, features, rows, device):
        if labellings.ndim == 3:
            parts.append(Predictions(outputs.cpu().numpy()))
            continue
        answered = rows[done : done + outputs.shape[1]]
        truth = torch.from_numpy(labellings[: len(probes), answered]).to(outputs.device)
        done += len(answered)
        classes, log_probabilities = outputs.shape[2], outputs.log_softmax(2)
        nats = -log_probabilities.gather(2, truth.clamp(max=classes - 1)[..., None])[..., 0]
        bits = torch.where(truth < classes, nats / np.log(2), torch.nan)
        kept = log_probabilities[:1].cpu().numpy()[:, :, ranked_classes].copy()
        parts.append(Predictions(outputs.argmax(2).cpu().numpy(), bits.cpu().numpy(), kept))
    return joined(parts)
