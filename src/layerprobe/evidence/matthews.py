"""Matthews' correlation between predicted and true classes, which guessing cannot raise however skewed they are."""

import numpy as np

from layerprobe.evidence.bootstrap import Resampler, Statistic, ratio


def matthews_correlation(resampler: Resampler, gold: np.ndarray, predicted: np.ndarray) -> Statistic | None:
    """For any number of classes (Gorodkin, 2004). It is 0 where only one class is predicted, and None for numbers."""
    if gold.ndim > 1:
        return None
    classes, ones = max(gold.max(), predicted.max()) + 1, np.ones(len(gold))
    true, said = resampler.totals_by(gold, classes, ones), resampler.totals_by(predicted, classes, ones)
    rows, right = true.sum(1), resampler.totals(gold == predicted)
    spreads = (rows**2 - (true**2).sum(1)) * (rows**2 - (said**2).sum(1))
    correlations = ratio(right * rows - (true * said).sum(1), np.sqrt(spreads))
    return resampler.statistic(np.nan_to_num(correlations), bounds=(-1.0, 1.0))
