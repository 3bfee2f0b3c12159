"""What a probe predicts for some rows, and how those predictions score, with intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from scipy import special

from layerprobe.devices import sent
from layerprobe.evidence.bootstrap import (
    FRACTION,
    NORMAL_95,
    TRAINING_SET_VARIANCE,
    Resampler,
    Statistic,
    across_seeds,
    ratio,
)
from layerprobe.probes.design import Features
from layerprobe.probes.probe import FittedProbe
from layerprobe.results.layers import ClassScore
from layerprobe.results.result import Metric

_GRID = np.linspace(0, 1, 2001)
_FEW_GROUPS = 15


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
        truth = sent(torch.from_numpy(labellings[: len(probes), answered]), outputs.device)
        done += len(answered)
        classes, log_probabilities = outputs.shape[2], outputs.log_softmax(2)
        nats = -log_probabilities.gather(2, truth.clamp(max=classes - 1)[..., None])[..., 0]
        bits = torch.where(truth < classes, nats / np.log(2), torch.nan)
        kept = log_probabilities[:1].cpu().numpy()[:, :, ranked_classes].copy()
        predicted = outputs.argmax(2).int().cpu().numpy().astype(np.int64)  # half as much to bring over
        parts.append(Predictions(predicted, bits.cpu().numpy(), kept))
    return joined(parts)


def joined(parts: Sequence[Predictions]) -> Predictions:
    """One after another, along the rows."""
    if len(parts) == 1:
        return parts[0]
    columns = ([getattr(part, field.name) for part in parts] for field in fields(Predictions))
    arrays: list = [None if any(a is None for a in some) else np.concatenate(some, 1) for some in columns]
    return Predictions(*arrays)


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
        return self._across_folds(share(self.resampler, gold == predicted, mask), gold, mask)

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
        bounds = _mean_of_shares(recall[0, present], counts[counts > 0])
        return self._across_folds(replace(mean_recall, counting_bounds=bounds), gold, mask)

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

    def _across_folds(self, score: Statistic, gold: np.ndarray, mask: np.ndarray) -> Statistic:
        """A few groups that each have one label may each be right or wrong as a whole, though these were not."""
        if not self.resampler.is_cross_validated:
            return score
        trials = score.rows / TRAINING_SET_VARIANCE
        if score.units < _FEW_GROUPS:
            pairs = np.unique(self.resampler.units[mask] * (gold.max() + 1) + gold[mask])
            trials = min(trials, score.units) if len(pairs) == score.units else trials
        return replace(score, most_trials=trials)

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
    return replace(statistic, counting_bounds=_mean_of_shares(np.array([statistic.value]), count))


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


def independent_rows(values: np.ndarray, classes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[classes]: each one's rows, discounted by how alike `values` are among the rows that share a group."""
    rows = np.bincount(classes).astype(float)
    _, firsts, cells, sizes = np.unique(
        groups * len(rows) + classes, return_index=True, return_inverse=True, return_counts=True
    )
    pairs = np.bincount(classes[firsts], sizes * (sizes - 1.0), minlength=len(rows))
    if not pairs.any():
        return rows
    departures = values - (np.bincount(classes, values) / np.maximum(rows, 1))[classes]
    # Measured within the groups, where even a few of them give many rows to go by.
    within = ((departures - (np.bincount(cells, departures) / sizes)[cells]) ** 2).sum() / (
        len(cells) - len(sizes)
    )
    total = (departures**2).sum() / max(1, len(cells) - np.count_nonzero(rows))
    likeness = max(0.0, 1 - within / total) if total > 0 else 0.0
    return rows**2 / np.maximum(rows + likeness * pairs, 1)


def area_under_curve(area: float, positives: float, negatives: float, groups: float) -> tuple[float, float]:
    """The true AUROCs that could have given this one, with Hanley and McNeil's variance (Newcombe, 2006).

    The two counts were estimated from `groups` groups, so Student's t takes the place of the normal bound.
    """
    shape = (1 - _GRID) / (2 - _GRID) + _GRID / (1 + _GRID)
    variances = (
        _GRID * (1 - _GRID) * (1 + ((positives + negatives) / 2 - 1) * shape) / (positives * negatives)
    )
    plausible = np.append(
        _GRID[(area - _GRID) ** 2 <= special.stdtrit(groups - 1, 0.975) ** 2 * variances], area
    )
    return float(plausible.min()), float(plausible.max())


def _mean_of_shares(shares: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Wilson's bounds for each share of `counts` rows, combined for their mean (Zou and Donner, 2008)."""
    pull = NORMAL_95**2 / counts
    centres = (shares + pull / 2) / (1 + pull)
    reaches = np.sqrt(pull * shares * (1 - shares) + pull**2 / 4) / (1 + pull)
    below = np.linalg.norm(shares - centres + reaches) / len(shares)
    above = np.linalg.norm(centres + reaches - shares) / len(shares)
    return max(0.0, float(shares.mean() - below)), min(1.0, float(shares.mean() + above))
