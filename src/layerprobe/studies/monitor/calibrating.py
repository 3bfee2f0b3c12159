"""The peaks of a probe's running score over whole texts, which an alarm is set on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from layerprobe.evidence.alarms import Calibration, PeakOdds, log_odds
from layerprobe.models.alignment import Encoded
from layerprobe.seeds import generator
from layerprobe.studies.inputs.preparation import Prepared
from layerprobe.studies.monitor.offline import ProbeRunner

_MOST_TEXTS = 5000  # of each split


def calibration_of_run(
    probe_runner: ProbeRunner, prepared: Prepared, classes: Sequence[str], warm_up: int
) -> Calibration:
    dev, test = (
        _peaks_of_split(probe_runner, prepared, classes, split, warm_up) for split in ("dev", "test")
    )
    return Calibration(dev, test, warm_up)


def harmless_peaks(probe_runner: ProbeRunner, passages: Sequence[Encoded], warm_up: int) -> PeakOdds:
    odds = _peak_odds(probe_runner, passages, warm_up)
    return PeakOdds(odds, np.zeros(odds.shape, dtype=bool), np.arange(len(odds)))


def _peaks_of_split(
    probe_runner: ProbeRunner, prepared: Prepared, classes: Sequence[str], split: str, warm_up: int
) -> PeakOdds:
    """Where the rows are words, a text has each class that one of its words has."""
    targets = prepared.targets
    rows = targets.rows_of(split)
    owners = targets.span_owners()[targets.spans[rows, 0], 0]
    texts, first_rows, places = np.unique(owners, return_index=True, return_inverse=True)
    holds = np.zeros((len(texts), len(classes)), dtype=bool)
    np.logical_or.at(holds, places, targets.labels[rows, None] == np.array(classes, dtype=object))
    chosen = np.sort(generator(0, "peaks").permutation(len(texts))[:_MOST_TEXTS])
    odds = _peak_odds(probe_runner, [prepared.encoding.passages[text] for text in texts[chosen]], warm_up)
    return PeakOdds(odds, holds[chosen], targets.groups[rows[first_rows[chosen]]].astype(np.int64))


def _peak_odds(probe_runner: ProbeRunner, passages: Sequence[Encoded], warm_up: int) -> np.ndarray:
    """[passages that have pieces, classes]. A text that ends within the warm-up can raise no alarm."""
    never = torch.full((1, probe_runner.reader.fitted.outputs), -torch.inf)
    peaks = [
        torch.cat([never, log_odds(logits[warm_up:]).nan_to_num(-torch.inf)]).amax(0, keepdim=True)
        for logits in probe_runner.running_outputs([_whole(passage) for passage in passages])
    ]
    return torch.cat([never[:0], *peaks]).float().numpy()


def _whole(passage: Encoded) -> Encoded:
    """A watch reads all the tokens from the first word to the last, labelled or not."""
    own = passage.own_pieces
    pieces = [list(range(own[0], own[-1] + 1))] if own else []
    return replace(passage, pieces=pieces, pooled=pieces)
