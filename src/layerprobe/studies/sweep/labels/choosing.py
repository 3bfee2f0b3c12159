"""Which of several sites is best on one fold's dev rows."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from layerprobe.data.splits.folds import has_one_label
from layerprobe.evidence.measures import Answers
from layerprobe.evidence.scores import plain_score
from layerprobe.studies.sweep.experiment import Candidate
from layerprobe.studies.sweep.labels.penalty import dev_loss

_STANDARD_ERRORS = 2.5


def best_on_dev(candidates: Mapping[Candidate, Answers]) -> Candidate:
    """By the score; or by the loss or the ranking of the rows, where the score says too little."""
    way = way_of_choosing(candidates)
    if way == "loss":
        return min(candidates, key=lambda name: dev_loss(candidates[name].task, candidates[name].dev))
    if way == "ranking":
        return max(candidates, key=lambda name: candidates[name].dev_ranking)
    return max(candidates, key=lambda name: candidates[name].dev_scores[0])


def way_of_choosing(candidates: Mapping[Candidate, Answers]) -> Literal["score", "ranking", "loss"]:
    """By ranking if no score stands out from guessing, as when a class is so rare that no probe ever names it.

    Rows of one class have no ranking, and a blank site may get them all right. The loss still tells sites apart.
    """
    first = next(iter(candidates.values()))
    task = first.task
    if len(candidates) == 1 or task.is_regression or first.dev.log_probabilities is None:
        return "score"
    gold = task.gold[task.fold.dev]
    if has_one_label(gold):
        return "loss"
    guessing = plain_score(task.metric, gold, np.full(len(gold), np.bincount(gold).argmax()))
    class_rows = np.unique(gold, return_counts=True)[1]
    rows = len(class_rows) ** 2 / (1 / class_rows).sum() if task.balance else len(gold)
    best = max(answers.dev_scores[0] for answers in candidates.values())
    stands_out = best > guessing + _STANDARD_ERRORS * np.sqrt(guessing * (1 - guessing) / rows)
    return "score" if stands_out else "ranking"
