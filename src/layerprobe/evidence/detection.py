"""Two-class measures. A row's `odds` is the probe's log odds of the second class."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from layerprobe.evidence.bootstrap import FRACTION, Resampler, Statistic, ratio
from layerprobe.evidence.proportions import area_under_curve, independent_rows
from layerprobe.evidence.scores import share
from layerprobe.results.layers import Detection

_FALSE_POSITIVE_RATE = 0.01
_LEAST_DEV_NEGATIVES = 100
_CALIBRATION_BINS = 10
_HISTOGRAM_BINS = 20


def alarm_threshold(dev_gold: np.ndarray, dev_odds: np.ndarray) -> float | None:
    """The lowest log odds that at most 1% of dev negatives exceed; None when they are too few to tell."""
    negatives = np.sort(dev_odds[dev_gold == 0])
    if len(negatives) < _LEAST_DEV_NEGATIVES:
        return None
    return float(negatives[-1 - int(_FALSE_POSITIVE_RATE * len(negatives))])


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
    too_few = f"Dev has under {_LEAST_DEV_NEGATIVES} negative rows, too few to set a 1% false-positive rate."
    return Detection(
        positive=classes[1],
        threshold=threshold,
        recall_at_1_fpr=rates[1],
        false_positive_rate=rates[0],
        note=too_few if threshold is None else None,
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
