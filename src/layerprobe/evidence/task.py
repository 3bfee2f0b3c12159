"""Targets as numbers: the real labelling of the rows, each control's, and one fold to fit them on.

A control task (Hewitt and Liang, 2019) has labels that can be memorised but not inferred.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from layerprobe.data.rows.rows import Targets
from layerprobe.data.splits.folds import Fold
from layerprobe.errors import LayerprobeError
from layerprobe.evidence.detection import alarm_class
from layerprobe.evidence.scores import metric_of
from layerprobe.results.provenance import MEDIA
from layerprobe.results.result import Metric
from layerprobe.seeds import stable_hash
from layerprobe.settings.sweep import ProbeSettings

_SEEDS_PER_RUN = 100
_LEAST_SEEN_SHARE = 0.5
_MOST_KEPT_SCORES = 10_000_000  # rows times classes; a site keeps the share of them that it is tested on


@dataclass(frozen=True, repr=False)
class Task:
    labellings: np.ndarray  # [1 + controls, rows] class numbers, or [1 + controls, rows, outputs] values
    classes: tuple[str, ...]  # those in train, then those that are not; empty for regression
    trained_classes: int
    fold: Fold
    balance: bool = False
    offset: int = 0  # of the word that is read
    keys: np.ndarray | None = None  # [rows] what a probe that reads there could memorise
    control_seeds: tuple[int, ...] = ()
    no_control_reason: str | None = None
    alarm_on: str | None = None  # the class that a threshold is set to catch

    @property
    def is_regression(self) -> bool:
        return not self.classes

    @property
    def metric(self) -> Metric:
        return metric_of(self.is_regression, self.balance)

    @property
    def gold(self) -> np.ndarray:
        return self.labellings[0]

    @cached_property
    def majority(self) -> np.ndarray:
        """Each labelling's commonest training class [labellings], or its mean [labellings, outputs]."""
        train = self.labellings[:, self.fold.train]
        return train.mean(1) if self.is_regression else np.array([np.bincount(one).argmax() for one in train])

    @cached_property
    def seen(self) -> np.ndarray | None:
        """[test rows] True where the key occurs in train."""
        return None if self.keys is None else _seen_in_train(self.keys, self.fold)

    @cached_property
    def ranked_classes(self) -> np.ndarray:
        """The classes whose scores are kept: all, or the commonest where rows and classes are very many."""
        if self.is_regression:
            return np.arange(0)
        counts = np.bincount(self.gold, minlength=self.trained_classes)[: self.trained_classes]
        most = max(2, _MOST_KEPT_SCORES // len(self.gold))
        return np.sort(np.argsort(-counts, kind="stable")[:most])

    def without_controls(self) -> "Task":
        return replace(self, labellings=self.labellings[:1])

    def alone(self, labelling: int) -> "Task":
        """One labelling, as if it were the real one."""
        return replace(self, labellings=self.labellings[labelling : labelling + 1])


def make_tasks(targets: Targets, folds: Sequence[Fold], settings: ProbeSettings) -> list[dict[int, Task]]:
    """For each fold, the task at each offset. All folds share their class numbers and their control labels."""
    trained_rows = np.unique(np.concatenate([fold.train for fold in folds]))
    if targets.is_regression:
        trained, classes, gold = [], [], targets.labels.astype(np.float64)
    else:
        trained = sorted(set(targets.labels[trained_rows]))
        classes = trained + sorted(set(targets.labels) - set(trained))
        gold = class_numbers(targets.labels, classes)
    keys_at = {offset: targets.keys_at(offset) for offset in targets.offsets}
    reasons = [_why_no_control(targets, keys, folds) for keys in keys_at.values()]
    reason = next(filter(None, reasons), None)
    seeds = () if reason else tuple(control_seeds(settings.seed, settings.controls))
    alarm_on = alarm_class(trained, settings.alarm_on)
    uniform = settings.control_labels == "uniform"
    tasks: list[dict[int, Task]] = [{} for _ in folds]
    for offset, keys in keys_at.items():
        controls = [
            drawn_labels(np.asarray(keys), gold[trained_rows], seed, uniform=uniform) for seed in seeds
        ]
        labellings = np.stack([gold, *controls])
        for at_offsets, fold in zip(tasks, folds, strict=True):
            at_offsets[offset] = Task(
                labellings,
                tuple(classes),
                len(trained),
                fold,
                settings.balance,
                offset,
                keys,
                seeds,
                reason,
                alarm_on,
            )
    return tasks


def class_numbers(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[label] for label in labels], dtype=np.int64)


def control_labels(
    keys: Collection[Any], labels: Collection[Any], *, seed: int = 0, uniform: bool = False
) -> np.ndarray:
    """A control label for each key: a pure function of the seed, the key and the distribution of `labels`.

    Args:
        keys: What a probe could memorise, such as each row's word.
        labels: The training labels. Pass the same ones for every split.
        seed: Each gives another control task.
        uniform: Draw every class equally often, and not as often as `labels` has it.
    """
    if not len(labels) or any(label is None for label in labels):
        raise LayerprobeError("control_labels needs training labels to draw from, with none missing.")
    names = np.array([str(key) for key in (keys.tolist() if hasattr(keys, "tolist") else keys)], dtype=object)
    return drawn_labels(names, np.asarray(labels), seed, uniform=uniform)


def control_seeds(seed: int, count: int) -> list[int]:
    """Runs with different seeds share no control."""
    return [seed * _SEEDS_PER_RUN + index for index in range(count)]


def drawn_labels(
    keys: np.ndarray, train_labels: np.ndarray, seed: int, *, uniform: bool = False
) -> np.ndarray:
    """One label for each key, drawn from the training labels ([rows], or [rows, outputs] of numbers).

    Nothing depends on the order or the split of the keys, so every split gets the same table.
    """
    distinct, counts = np.unique(train_labels, axis=0 if train_labels.ndim > 1 else None, return_counts=True)
    edges = np.cumsum(np.ones_like(counts) if uniform else counts)
    return distinct[np.searchsorted(edges / edges[-1], key_draws(keys, seed), side="right")]


def key_draws(keys: np.ndarray, seed: int) -> np.ndarray:
    """[rows] numbers in [0, 1) that depend on the seed and the row's key alone."""
    draws = {key: (stable_hash(seed, "control", str(key)) >> 10) / 2**53 for key in set(keys)}
    return np.array([draws[key] for key in keys])


def _seen_in_train(keys: np.ndarray, fold: Fold) -> np.ndarray:
    known = set(keys[fold.train])
    return np.array([key in known for key in keys[fold.test]])


def _why_no_control(targets: Targets, keys: np.ndarray | None, folds: Sequence[Fold]) -> str | None:
    if keys is None:
        if targets.unit == "array":
            return "No keys were given, so there is nothing for a control task to memorise."
        if targets.unit == "position":
            return (
                "These positions have no token ids for a control task to memorise. Name what could be memorised "
                "with `--control-key`."
            )
        noun = targets.unit if targets.unit in MEDIA else "text"
        return (
            f"Whole {noun}s give a control task nothing to memorise, and random labels would score at chance. "
            "Name what could be memorised with `--control-key`."
        )
    seen = np.concatenate([_seen_in_train(keys, fold) for fold in folds]).mean()
    if seen < _LEAST_SEEN_SHARE:
        return (
            f"Only {seen:.0%} of test rows have a key ({targets.key_name}) that occurs in train, "
            "and a control that cannot be memorised is no control."
        )
    return None
