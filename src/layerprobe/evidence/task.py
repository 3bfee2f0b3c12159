"""Targets as numbers: the real labels and each control's, as the heads that a probe is fitted to."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layerprobe.data.targets.targets import Targets
from layerprobe.evidence.bootstrap import LEAST_UNITS
from layerprobe.evidence.controls import control_labels, control_seeds
from layerprobe.seeds import stable_hash
from layerprobe.settings.sweep import ProbeSettings

_LEAST_SEEN_SHARE = 0.5


@dataclass(frozen=True, repr=False)
class Task:
    heads: np.ndarray  # [1 + controls, rows] class numbers, or [1 + controls, rows, outputs] values
    classes: tuple[str, ...]  # those in train, then those that are not; empty for regression
    trained_classes: int
    train: np.ndarray  # row numbers
    dev: np.ndarray
    test: np.ndarray
    train_groups: np.ndarray  # [train rows] sentences, if the groups are too few to cut a code's blocks by
    balance: bool = False
    control_seeds: tuple[int, ...] = ()
    seen: np.ndarray | None = None  # [test rows] True where the key occurs in train
    no_control_reason: str | None = None

    @property
    def is_regression(self) -> bool:
        return not self.classes

    @property
    def has_controls(self) -> bool:
        return len(self.heads) > 1

    @cached_property
    def majority(self) -> np.ndarray:
        """Each head's commonest training class [heads], or its mean [heads, outputs]."""
        train = self.heads[:, self.train]
        return (
            train.mean(1) if self.is_regression else np.array([np.bincount(head).argmax() for head in train])
        )

    def without_controls(self) -> "Task":
        return replace(self, heads=self.heads[:1])


def make_task(targets: Targets, settings: ProbeSettings) -> Task:
    train, dev, test = map(targets.rows_of, ("train", "dev", "test"))
    few_groups = len(np.unique(targets.groups[train])) < LEAST_UNITS
    units = targets.sentences if few_groups else targets.groups
    if settings.mdl:  # the online code sends whole groups, in a random order
        ranks = {group: stable_hash(settings.seed, "code", int(group)) for group in set(units[train])}
        train = train[np.argsort([ranks[group] for group in units[train]], kind="stable")]
    if targets.is_regression:
        trained, classes, gold = [], [], targets.labels.astype(np.float64)
    else:
        trained = sorted(set(targets.labels[train]))
        classes = trained + sorted(set(targets.labels) - set(trained))
        gold = class_numbers(targets.labels, classes)
    seen = None
    if targets.keys is not None:
        known = set(targets.keys[train])
        seen = np.array([key in known for key in targets.keys[test]])
    reason = _why_no_control(targets, seen)
    seeds = [] if reason else control_seeds(settings.seed, settings.controls)
    uniform = settings.control_labels == "uniform"
    controls = [
        control_labels(np.asarray(targets.keys), gold[train], seed, uniform=uniform) for seed in seeds
    ]
    return Task(
        heads=np.stack([gold, *controls]),
        classes=tuple(classes),
        trained_classes=len(trained),
        train=train,
        dev=dev,
        test=test,
        train_groups=units[train],
        balance=settings.balance,
        control_seeds=tuple(seeds),
        seen=seen,
        no_control_reason=reason,
    )


def class_numbers(labels: np.ndarray, classes: list[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[label] for label in labels], dtype=np.int64)


def _why_no_control(targets: Targets, seen: np.ndarray | None) -> str | None:
    if seen is None:
        if targets.unit == "array":
            return "No keys were given, so there is nothing for a control task to memorise."
        return (
            "Whole texts have no word type to memorise, and random labels would only score at chance. "
            "Name what could be memorised with --control-key."
        )
    if seen.mean() < _LEAST_SEEN_SHARE:
        return (
            f"Only {seen.mean():.0%} of test rows have a key ({targets.key_name}) that occurs in train, "
            "and a control that cannot be memorised is no control."
        )
    return None
