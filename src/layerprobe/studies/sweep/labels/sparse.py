"""Probes on the k best features, beside probes on k random ones and controls that choose their own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerprobe.data.targets.targets import Targets
from layerprobe.evidence.bootstrap import across_seeds
from layerprobe.evidence.comparisons import estimate
from layerprobe.evidence.measures import Answers, Measurer
from layerprobe.evidence.predictions import Predictions
from layerprobe.evidence.task import Task
from layerprobe.probes.design import ArrayFeatures, Features, SomeColumns
from layerprobe.probes.sparse import SparseProbe, ranked_features
from layerprobe.results.layers import Activation, FeatureExamples, SparseResult
from layerprobe.seeds import generator
from layerprobe.studies.sweep.labels.fitting import Fitter
from layerprobe.studies.sweep.labels.test_rows import label_name, row_in_context

_RANDOM_DRAWS = 5
_STRONGEST_ROWS = 5
_MOST_FEATURES_SHOWN = 16


@dataclass(frozen=True, repr=False)
class SparseFit:
    probe: SparseProbe
    answers: Answers  # under every labelling, each on its own features
    random: list[Answers]
    converged: bool


@dataclass(frozen=True, repr=False)
class SparseFits:
    """One site on one fold."""

    by_size: dict[int, SparseFit]
    strongest: dict[int, list[tuple[int, float]]]  # feature -> its strongest test rows, with their values


def fit_sparse(features: Features, task: Task, fitter: Fitter, sizes: Sequence[int], seed: int) -> SparseFits:
    ranked = ranked_features(fitter.training(features, task))[:, : max(sizes)]
    source = generator(seed, "random features")
    drawn = [source.choice(features.shape[1], max(sizes), replace=False) for _ in range(_RANDOM_DRAWS)]
    choices = np.vstack([ranked, drawn])
    tasks = [task.alone(labelling) for labelling in range(len(ranked))] + [task.alone(0)] * _RANDOM_DRAWS
    # One read of the store serves every size and every choice.
    columns, places = np.unique(choices, return_inverse=True)
    few = SomeColumns(features, columns)[np.arange(features.shape[0])]
    by_size = {}
    for size in sizes:
        narrow = [ArrayFeatures(few[:, own[:size]]) for own in places.reshape(choices.shape)]
        fits = fitter.solve(list(map(fitter.training, narrow, tasks)), tasks)
        chosen = fits[: len(ranked)]
        dev = Predictions(np.concatenate([fit.dev.predicted for fit in chosen]))
        test = Predictions(np.concatenate([fit.test.predicted for fit in chosen]))
        by_size[size] = SparseFit(
            SparseProbe(ranked[0, :size], fits[0].probe),
            Answers(task, dev, test),
            [
                Answers(fit.task, Predictions(fit.dev.predicted), Predictions(fit.test.predicted))
                for fit in fits[len(ranked) :]
            ],
            all(fit.converged for fit in fits),
        )
    strongest = {
        int(feature): _strongest_rows(few[:, np.searchsorted(columns, feature)].numpy(), task.fold.test)
        for feature in ranked[0, :_MOST_FEATURES_SHOWN]
    }
    return SparseFits(by_size, strongest)


def sparse_results(folds: Sequence[SparseFits], measurer: Measurer, saved_fold: int) -> list[SparseResult]:
    """Each fold chooses its own features. Those that are named are the saved probe's."""
    results = []
    for size, saved in folds[saved_fold].by_size.items():
        fits = [fold.by_size[size] for fold in folds]
        scored = measurer.scored([fit.answers for fit in fits])
        draws = [measurer.scored(draw).score for draw in zip(*(fit.random for fit in fits), strict=True)]
        results.append(
            SparseResult(
                k=size,
                score=scored.score.estimate(),
                control=estimate(scored.control),
                random=across_seeds(draws).estimate(),
                features=saved.probe.columns.tolist(),
                dev_score=scored.dev_score,
            )
        )
    return results


def feature_examples(fits: SparseFits, targets: Targets, task: Task) -> list[FeatureExamples]:
    owners = targets.span_owners()

    def activation(row: int, value: float) -> Activation:
        text, start, end = row_in_context(targets, owners, row, task.offset)
        return Activation(
            value=value, text=text, start=start, end=end, label=label_name(task, task.gold[row])
        )

    return [
        FeatureExamples(feature=feature, strongest=[activation(row, value) for row, value in rows])
        for feature, rows in fits.strongest.items()
    ]


def _strongest_rows(values: np.ndarray, rows: np.ndarray) -> list[tuple[int, float]]:
    """At whichever end lies further from the median, since a neuron may speak by falling."""
    rising = rows[np.argsort(values[rows], kind="stable")]
    ends = rising[::-1][:_STRONGEST_ROWS], rising[:_STRONGEST_ROWS]
    strongest = max(ends, key=lambda end: abs(values[end].mean() - np.median(values[rows])))
    return list(zip(strongest.tolist(), values[strongest].tolist(), strict=True))
