"""What a reader should be warned of before quoting a sweep."""

from collections.abc import Sequence

import numpy as np

from layerprobe.errors import listing
from layerprobe.evidence.bootstrap import Resampler
from layerprobe.evidence.comparisons import Scored
from layerprobe.evidence.task import Task

_SMALL_TEST_ROWS = 200
_SMALL_TEST_GROUPS = 20
_SMALL_TRAIN_ROWS = 2000
_LOPSIDED = 2  # test rows for each training row


def on_sizes(task: Task, resampler: Resampler) -> list[str]:
    """The cases in which one split says too little, and cross-validation would say more."""
    if resampler.is_cross_validated:
        return []
    train, test = len(task.fold.train), len(task.fold.test)
    if test < _SMALL_TEST_ROWS or resampler.count < _SMALL_TEST_GROUPS:
        groups = f" in {resampler.count:,} groups ({resampler.unit_name})" if resampler.count < test else ""
        return [
            f"The test set is small, with {test:,} rows{groups}, so another seed may give another verdict. "
            "Test every row with `--folds 5`."
        ]
    if train < _SMALL_TRAIN_ROWS and test >= _LOPSIDED * train:
        return [
            f"Train has only {train:,} rows against {test:,} in test. The intervals hold for this training set, "
            "and another would move the score by more than they show. With `--folds 5` they include that spread."
        ]
    return []


def on_classes(task: Task) -> list[str]:
    return [
        f"These classes occur in {split} but not in train, and count as wrong: {listing(unseen)}."
        for split, rows in (("dev", task.fold.dev), ("test", task.fold.test))
        if (unseen := unseen_classes(task, rows))
    ]


def unseen_classes(task: Task, rows: np.ndarray) -> list[str]:
    if task.is_regression:
        return []
    return [task.classes[number] for number in np.setdiff1d(task.gold[rows], task.gold[task.fold.train])]


def on_convergence(unconverged: Sequence[str], is_built_in: bool) -> list[str]:
    if not unconverged:
        return []
    remedy = "raise `--max-steps` or `--l2`" if is_built_in else "allow the probe more iterations"
    return [
        f"Some probes did not converge ({listing(dict.fromkeys(unconverged), 6)}). An unconverged control "
        f"inflates selectivity: {remedy}."
    ]


def on_prompts(prompt: Scored, trivial: Scored) -> list[str]:
    if not (prompt.score - trivial.score).estimate().above_zero:
        return []
    return [
        "The prompt alone predicts the label: a bag of the words outside the pooled turn scores "
        f"{prompt.score.value:.3f}. The probe may only be reading the prompt through attention."
    ]
