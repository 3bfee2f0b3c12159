"""How well a probe detects a class: the one rule for an alarm's class and threshold, AUROC, calibration, and
errors by length.

A row's `odds` is the probe's log odds of the second class.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from layerprobe.errors import LayerprobeError, listing
from layerprobe.evidence.bootstrap import FRACTION, LEAST_ROWS, Resampler, Statistic, ratio
from layerprobe.evidence.scores import area_under_curve, independent_rows, share
from layerprobe.results.layers import Detection, LengthErrors

FALSE_ALARMS = 0.01
_MARGIN = 1e-3  # texts that begin alike may share their score, and rounding must not tip them all over
_LOWEST = -1e30  # stands for the score of a text that can raise no alarm
_EVIDENT = (("false", "true"), ("0", "1"), ("0.0", "1.0"), ("no", "yes"))
_CALIBRATION_BINS = 10
_HISTOGRAM_BINS = 20

_MOST_RANGES = 5
_MOST_CLASSES = 6


def alarm_class(classes: Sequence[str], named: object = None) -> str | None:
    """The class that raises the alarm: the one that is named, or else one that is beyond doubt."""
    if named is None:
        by_word = {name.lower(): name for name in classes} if len(classes) == 2 else {}
        return next((by_word[yes] for no, yes in _EVIDENT if {no, yes} == set(by_word)), None)
    if not classes:
        raise LayerprobeError("An alarm is raised for a class, and this probe predicts numbers.")
    spelt = str(named).lower() if isinstance(named, bool) and str(named) not in classes else str(named)
    if spelt not in classes:
        raise LayerprobeError(f"There is no class {named!r}. The probe knows: {listing(classes)}.")
    return spelt


def harmless_needed(false_alarms: float) -> int:
    """The fewest harmless rows that a threshold for this rate can be set on."""
    return math.ceil(1 / false_alarms - 1 - 1e-9)


def alarm_threshold(
    dev_gold: np.ndarray, dev_odds: np.ndarray, false_alarms: float = FALSE_ALARMS
) -> float | None:
    """In log odds, from the harmless rows, whose gold is 0. None when they are too few.

    A new harmless row is the k-th highest of n + 1, or higher, with chance k / (n + 1).
    """
    harmless = dev_odds[dev_gold == 0]
    rank = math.floor(false_alarms * (len(harmless) + 1) + 1e-9)
    if not 1 <= rank <= len(harmless):
        return None
    return max(float(np.sort(harmless)[-rank]), _LOWEST) + _MARGIN


def auroc(
    resampler: Resampler, gold: np.ndarray, odds: np.ndarray, folds: np.ndarray | None = None
) -> Statistic | None:
    """Ties count a half. None unless both classes occur.

    Only rows of one fold are compared, since each fold's probe has a scale of its own.
    """
    won, pairs = np.zeros((2, len(resampler.weights)))
    for fold in [None] if folds is None else np.unique(folds):
        rows = np.arange(len(gold)) if folds is None else np.flatnonzero(folds == fold)
        won_here, pairs_here = _pairs_won(resampler, gold, odds, rows[np.argsort(odds[rows])])
        won, pairs = won + won_here, pairs + pairs_here
    if not pairs[0]:
        return None
    area = resampler.statistic(ratio(won, pairs), bounds=FRACTION)
    negatives, positives = independent_rows(np.searchsorted(np.sort(odds), odds), gold, resampler.units)[:2]
    return replace(area, counting_bounds=area_under_curve(area.value, positives, negatives, area.equal_units))


def _pairs_won(resampler: Resampler, gold: np.ndarray, odds: np.ndarray, order: np.ndarray) -> np.ndarray:
    """[2, draws]: among these rows, in rising order, the pairs that the positive wins, and all the pairs."""
    tie_starts = np.flatnonzero(np.diff(odds[order], prepend=-np.inf) > 0)
    counts = []
    for weights in resampler.row_weights(order):
        negative, positive = (
            np.add.reduceat(weights * (gold[order] == c), tie_starts, axis=1) for c in (0, 1)
        )
        beaten = negative.cumsum(1) - negative / 2
        counts.append([(positive * beaten).sum(1), positive.sum(1) * negative.sum(1)])
    return np.concatenate(counts, axis=1)


def facing(gold: np.ndarray, odds: np.ndarray, column: int) -> tuple[np.ndarray, np.ndarray]:
    """The same rows, as if the class with this number were the second of the two."""
    return (gold, odds) if column else (np.where(gold < 2, 1 - gold, gold), -odds)


def detection_set_on_dev(
    resampler: Resampler,
    tested: tuple[np.ndarray, np.ndarray],
    dev: Sequence[tuple[np.ndarray, np.ndarray]],
    classes: Sequence[str],
    on: str | None,
    folds: np.ndarray,
    saved_fold: int,
) -> Detection:
    """`tested`, and each fold's entry in `dev`, hold gold and odds. `folds` [tested rows] names each row's fold.

    Each fold's dev rows set its own threshold. The one that is recorded goes with the saved probe.
    """
    column = 1 if on is None else classes.index(on)
    gold, odds = facing(*tested, column)
    names = classes[1 - column], classes[column]
    thresholds = [alarm_threshold(*facing(*own, column)) for own in dev]
    if None in thresholds:
        needed = harmless_needed(FALSE_ALARMS)
        note = f"Dev has under {needed} negative rows, too few to set a 1% false-positive rate."
    elif on is None:
        note = "No threshold is set, since either class could be the one to catch. Name it with `--alarm-on`."
    else:
        alarms = odds > np.array(thresholds)[folds]
        return detection(resampler, gold, odds, thresholds[saved_fold], names, alarms)
    return detection(resampler, gold, odds, None, names).model_copy(update={"note": note})


def detection(
    resampler: Resampler,
    gold: np.ndarray,
    odds: np.ndarray,
    threshold: float | None,
    classes: tuple[str, ...],
    alarms: np.ndarray | None = None,
) -> Detection:
    """`alarms` [rows] says which rows were flagged, where that is not simply those above `threshold`."""
    probability, positive = expit(odds.astype(float)), gold == 1
    if alarms is None and threshold is not None:
        alarms = odds > threshold
    rates = [
        share(resampler, alarms, gold == c).estimate() if alarms is not None and (gold == c).any() else None
        for c in (0, 1)
    ]
    bins = np.minimum((probability * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    gaps = np.abs(resampler.totals_by(bins, _CALIBRATION_BINS, probability - positive)).sum(1)
    error = resampler.statistic(gaps / resampler.totals(np.ones(len(gold))), bounds=FRACTION)
    return Detection(
        positive=classes[1],
        threshold=threshold,
        recall_at_1_fpr=rates[1],
        false_positive_rate=rates[0],
        calibration_error=error.estimate(),
        calibration=[
            (probability[rows].mean(), share(resampler, positive, rows).estimate(), rows.sum())
            for rows in (bins == filled for filled in np.unique(bins))
        ],
        histograms={
            classes[c]: np.histogram(probability[gold == c], _HISTOGRAM_BINS, FRACTION)[0].tolist()
            for c in (0, 1)
        },
    )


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
