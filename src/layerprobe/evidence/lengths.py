"""Errors by text length. A probe that takes a maximum finds more to object to in a longer text."""

from collections.abc import Sequence

import numpy as np

from layerprobe.evidence.bootstrap import LEAST_ROWS, Resampler
from layerprobe.evidence.scores import share
from layerprobe.results.tokens import LengthErrors

_MOST_RANGES = 5
_MOST_CLASSES = 6


def errors_by_length(
    resampler: Resampler, lengths: np.ndarray, gold: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> list[LengthErrors]:
    """Each array is [rows], the last two of class numbers. The ranges hold about equally many rows."""
    count = int(np.clip(len(lengths) // (2 * LEAST_ROWS), 2, _MOST_RANGES))
    starts = np.quantile(lengths, np.arange(count) / count, method="higher")
    ranges, wrong = np.searchsorted(starts, lengths, side="right"), gold != predicted
    found = []
    for inside in (ranges == number for number in np.unique(ranges)):
        present = np.unique(gold[inside]) if len(classes) <= _MOST_CLASSES else ()
        found.append(
            LengthErrors(
                shortest=lengths[inside].min(),
                longest=lengths[inside].max(),
                rows=inside.sum(),
                errors=share(resampler, wrong, inside).estimate(),
                by_class={
                    classes[c]: share(resampler, wrong, inside & (gold == c)).estimate() for c in present
                },
            )
        )
    return found
