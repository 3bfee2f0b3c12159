"""Which of several sites is best on one fold's dev rows."""

from collections.abc import Mapping

import numpy as np

from layerprobe.evidence.measures import Answers
from layerprobe.evidence.scores import plain_score
from layerprobe.studies.sweep.experiment import Candidate

_STANDARD_ERRORS = 2.5


def best_on_dev(candidates: Mapping[Candidate, Answers]) -> Candidate:
    """By the score; or by how well each ranks the rows, where the score says too little."""
    if goes_by_ranking(candidates):
        return max(candidates, key=lambda name: candidates[name].dev_ranking)
    return max(candidates, key=lambda name: candidates[name].dev_scores[0])


def goes_by_ranking(candidates: Mapping[Candidate, Answers]) -> bool:
    """Whether no score stands out from guessing, as when a class is so rare that no probe ever names it."""
    first = next(iter(candidates.values()))
    task = first.task
    if len(candidates) == 1 or task.is_regression or first.dev.log_probabilities is None:
        return False
    gold = task.gold[task.fold.dev]
    guessing = plain_score(task.metric, gold, np.full(len(gold), np.bincount(gold).argmax()))
    class_rows = np.unique(gold, return_counts=True)[1]
    rows = len(class_rows) ** 2 / (1 / class_rows).sum() if task.balance else len(gold)
    best = max(answers.dev_scores[0] for answers in candidates.values())
    return best <= guessing + _STANDARD_ERRORS * np.sqrt(guessing * (1 - guessing) / rows)
