"""Scoring predictions, with intervals."""

from dataclasses import dataclass, replace

import numpy as np

from layerprobe.evidence.bootstrap import FRACTION, Resampler, Statistic, across_seeds, ratio
from layerprobe.evidence.proportions import independent_rows, mean_of_shares
from layerprobe.results.layers import ClassScore
from layerprobe.results.result import Metric


def metric_of(regression: bool, balance: bool) -> Metric:
    return "r2" if regression else "balanced_accuracy" if balance else "accuracy"


def plain_score(metric: Metric, gold: np.ndarray, predicted: np.ndarray) -> float:
    """The score alone, for choices made on dev."""
    if metric == "r2":
        variance = gold.var(0)
        return float(np.mean(1 - ((gold - predicted) ** 2).mean(0) / np.where(variance > 0, variance, 1)))
    if metric == "balanced_accuracy":
        return float(np.nanmean(ratio(np.bincount(gold, gold == predicted), np.bincount(gold))))
    return float(np.mean(gold == predicted))


def best_constant(metric: Metric, gold: np.ndarray) -> np.ndarray:
    """The one guess that scores best on these rows: their commonest class [], or their mean [outputs]."""
    return np.asarray(gold.mean(0) if metric == "r2" else np.bincount(gold).argmax())


@dataclass(frozen=True)
class Scorer:
    """Gold and predicted are [rows] class numbers or [rows, outputs] values."""

    metric: Metric
    resampler: Resampler

    def score(self, gold: np.ndarray, predicted: np.ndarray, mask: np.ndarray | None = None) -> Statistic:
        mask = np.ones(len(gold), dtype=bool) if mask is None else mask
        if self.metric == "r2":
            return self._r2(gold, predicted, mask)
        if self.metric == "balanced_accuracy":
            return self.balanced_accuracy(gold, predicted, mask)
        return share(self.resampler, gold == predicted, mask)

    def control(
        self, gold: np.ndarray, predicted: np.ndarray, mask: np.ndarray | None = None
    ) -> Statistic | None:
        """The mean over the controls. Both arguments hold every labelling, the real one first."""
        controls = [self.score(*labelling, mask) for labelling in zip(gold[1:], predicted[1:], strict=False)]
        return across_seeds(controls) if controls else None

    def balanced_accuracy(
        self, gold: np.ndarray, predicted: np.ndarray, mask: np.ndarray | None = None
    ) -> Statistic:
        mask = np.ones(len(gold), dtype=bool) if mask is None else mask
        count = gold.max() + 1
        support = self.resampler.totals_by(gold, count, mask)
        recall = ratio(self.resampler.totals_by(gold, count, mask & (gold == predicted)), support)
        mean_recall = self.resampler.statistic(
            ratio(np.nansum(recall, 1), (support > 0).sum(1)), mask, FRACTION
        )
        present = support[0] > 0
        counts = independent_rows((gold == predicted)[mask], gold[mask], self.resampler.units[mask])
        return replace(mean_recall, counting_bounds=mean_of_shares(recall[0, present], counts[counts > 0]))

    def macro_f1(self, gold: np.ndarray, predicted: np.ndarray) -> Statistic:
        """Over the classes that occur in the gold labels."""
        count, ones = max(gold.max(), predicted.max()) + 1, np.ones(len(gold))
        support = self.resampler.totals_by(gold, count, ones)
        guesses = self.resampler.totals_by(predicted, count, ones)
        f1 = ratio(2 * self.resampler.totals_by(gold, count, gold == predicted), support + guesses)
        return self.resampler.statistic(np.nansum(f1, 1) / (support > 0).sum(1), bounds=FRACTION)

    def spearman(self, gold: np.ndarray, predicted: np.ndarray) -> Statistic:
        """The mean over outputs. Resamples reuse the ranks of the whole test set."""
        from scipy import stats  # slow to import, and only regression needs it

        correlations = []
        for x, y in zip(stats.rankdata(gold, axis=0).T, stats.rankdata(predicted, axis=0).T, strict=True):
            x, y = x - x.mean(), y - y.mean()
            spread = np.sqrt(np.maximum(self._co_moment(x, x) * self._co_moment(y, y), 0))
            correlations.append(np.nan_to_num(ratio(self._co_moment(x, y), spread)))
        return self.resampler.statistic(np.mean(correlations, axis=0), bounds=(-1.0, 1.0))

    def _r2(self, gold: np.ndarray, predicted: np.ndarray, mask: np.ndarray) -> Statistic:
        scores = []
        for truth, guess in zip(gold.T, predicted.T, strict=True):
            centred = truth - truth[mask][0]  # exactly zero when the rows are all alike
            errors = self.resampler.totals(mask * (truth - guess) ** 2)
            scores.append(1 - ratio(errors, self._co_moment(centred, centred, mask)))
        return self.resampler.statistic(np.mean(scores, axis=0), mask, (-np.inf, 1.0))

    def _co_moment(self, x: np.ndarray, y: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        weight = np.ones(len(x)) if mask is None else mask
        totals = self.resampler.totals
        return totals(weight * x * y) - ratio(totals(weight * x) * totals(weight * y), totals(weight))


def share(resampler: Resampler, holds: np.ndarray, mask: np.ndarray) -> Statistic:
    """Of the rows in `mask`, which must have some, the share for which `holds` is True."""
    statistic = resampler.mean(holds, mask, FRACTION)
    groups = resampler.units[mask]
    count = independent_rows(holds[mask], np.zeros_like(groups), groups)
    return replace(statistic, counting_bounds=mean_of_shares(np.array([statistic.value]), count))


def class_scores(gold: np.ndarray, predicted: np.ndarray, classes: tuple[str, ...]) -> list[ClassScore]:
    support, guesses = (np.bincount(labels, minlength=len(classes)) for labels in (gold, predicted))
    hits = np.bincount(gold[gold == predicted], minlength=len(classes))
    return [
        ClassScore(
            name=name,
            support=support[number],
            precision=hits[number] / max(1, guesses[number]),
            recall=hits[number] / max(1, support[number]),
            f1=2 * hits[number] / (support[number] + guesses[number]),
        )
        for number, name in enumerate(classes)
        if support[number] or guesses[number]
    ]


def confusions(gold: np.ndarray, predicted: np.ndarray) -> list[tuple[int, int, int]]:
    size = int(predicted.max()) + 1
    cells, counts = np.unique(gold * size + predicted, return_counts=True)
    return [
        (cell // size, cell % size, count)
        for cell, count in zip(cells.tolist(), counts.tolist(), strict=True)
    ]
