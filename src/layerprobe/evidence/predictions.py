"""What fitted probes say about held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from layerprobe.probes.design import Features, read_in_parts
from layerprobe.probes.probe import FittedProbe


@dataclass(frozen=True, repr=False)
class Predictions:
    predicted: np.ndarray  # [heads, rows] class numbers, or [heads, rows, outputs] values
    bits: np.ndarray | None = None  # [heads, rows] -log2 p(gold); NaN for a class that train lacks
    odds: np.ndarray | None = None  # [rows] the task's log odds of the second of two classes


def predict(
    probes: Sequence[FittedProbe], features: Features, rows: np.ndarray, gold: np.ndarray
) -> Predictions:
    """The probes share one scaling. `gold` holds their heads' labels for every row of `features`."""
    predicted, bits, odds = [], [], []
    done = 0
    for part in read_in_parts(features, rows):
        standardised = probes[0].standardise(part)
        outputs = torch.stack([probe.on_standardised(standardised) for probe in probes])
        if gold.ndim == 3:
            predicted.append(outputs)
            continue
        truth = torch.from_numpy(gold[: len(probes), rows[done : done + len(part)]])
        done += len(part)
        classes = outputs.shape[2]
        nats = -outputs.log_softmax(2).gather(2, truth.clamp(max=classes - 1)[..., None])[..., 0]
        predicted.append(outputs.argmax(2))
        bits.append(torch.where(truth < classes, nats / np.log(2), torch.nan))
        if classes == 2:
            odds.append(outputs[0, :, 1] - outputs[0, :, 0])
    return Predictions(
        torch.cat(predicted, 1).numpy(),
        torch.cat(bits, 1).numpy() if bits else None,
        torch.cat(odds).numpy() if odds else None,
    )
