"""Testing on word types that the probe never saw, where nothing can have been memorised."""

from dataclasses import replace

import numpy as np

from layerprobe.data.splits.folds import Fold, deal
from layerprobe.data.targets.columns import numbered
from layerprobe.evidence.bootstrap import LEAST_GROUPS, Resampler
from layerprobe.evidence.comparisons import estimate
from layerprobe.evidence.predictions import joined
from layerprobe.evidence.ranking import Ranking
from layerprobe.evidence.scores import Scorer
from layerprobe.evidence.task import Task
from layerprobe.probes.design import Features
from layerprobe.results.record import Estimate
from layerprobe.seeds import generator
from layerprobe.studies.sweep.labels.fitting import Fitter
from layerprobe.studies.sweep.labels.spelling import Spelling

_PARTS = 5
_ROWS_PER_TYPE = 3  # so that a few common words cannot decide the test


def held_out_types(
    features: Features, task: Task, fitter: Fitter, spelling: Spelling, seed: int
) -> dict[str, Estimate]:
    """Fit again without each fifth of the types, and score on that fifth's test rows. Types are resampled."""
    types = numbered(np.asarray(task.keys))
    tasks = _without_each_part(task.without_controls(), types, seed)
    rows = np.concatenate([one.fold.test for one in tasks] or [np.arange(0)])
    if len(np.unique(types[rows])) < LEAST_GROUPS:
        return {}
    said = joined([fitter.fit([features], one)[0].test for one in tasks])
    spelt = joined([spelling.answers(one).test for one in tasks])
    parts = np.repeat(np.arange(len(tasks)), [len(one.fold.test) for one in tasks])
    scorer, gold = Scorer(task.metric, Resampler(types[rows], seed)), task.gold[rows]
    score = scorer.score(gold, said.predicted[0])
    ranking = Ranking.of(gold, np.asarray(said.ranking_scores), tasks[0].ranked_classes, parts)
    measures = {
        "held_out_types": estimate(score),
        "held_out_types_ranking": ranking.estimate(types[rows], across_folds=True),
        "held_out_types_over_spelling": estimate(score - scorer.score(gold, spelt.predicted[0])),
    }
    return {name: value for name, value in measures.items() if value is not None}


def _without_each_part(task: Task, types: np.ndarray, seed: int) -> list[Task]:
    source, fold = generator(seed, "held-out types"), task.fold
    _, firsts = np.unique(types, return_index=True)
    strata = np.zeros(len(firsts), dtype=int) if task.is_regression else task.gold[firsts]
    parts = deal(np.arange(len(firsts)), strata, _PARTS, source)[types]
    tested = _a_few_of_each_type(source.permutation(fold.test), types)
    folds = [
        Fold(fold.train[parts[fold.train] != p], fold.dev, tested[parts[tested] == p]) for p in range(_PARTS)
    ]
    return [replace(task, fold=one) for one in folds if len(one.train) and len(one.test)]


def _a_few_of_each_type(rows: np.ndarray, types: np.ndarray) -> np.ndarray:
    by_type = rows[np.argsort(types[rows], kind="stable")]
    earlier_of_its_type = np.arange(len(rows)) - np.searchsorted(types[by_type], types[by_type])
    return np.sort(by_type[earlier_of_its_type < _ROWS_PER_TYPE])
