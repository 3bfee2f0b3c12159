"""Refuse targets from which nothing could be learnt or measured."""

import numpy as np

from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError, listing

FEWEST_TRAINING_ROWS = 10
_NEARLY_UNIQUE = 0.8


def check_targets(targets: Targets) -> None:
    """Raise unless there are enough rows, and a label that varies and repeats."""
    counts = {side: len(targets.rows_of(side)) for side in ("train", "dev", "test")}
    if counts["train"] < FEWEST_TRAINING_ROWS or not all(counts.values()):
        left_out = listing(f"{count:,} ({reason})" for reason, count in targets.dropped.items())
        raise LayerprobeError(
            f"Too few rows: {listing(f'{count:,} in {side}' for side, count in counts.items())}. "
            "A probe needs "
            f"at least {FEWEST_TRAINING_ROWS} to train on, and some in dev and in test."
            + (f" Left out: {left_out}." if left_out else "")
            + " Give more labelled data, or loosen any `--where`, `--limit` or `--group`."
        )
    if targets.is_regression:
        _check_variation(targets)
        return
    classes = set(targets.labels[targets.rows_of("train")])
    if len(classes) == 1:
        others = sorted(set(targets.labels) - classes)
        fix = (
            f"Put some rows of {listing(map(repr, others), 5)} in train"
            if others
            else "Choose another `--label`"
        )
        raise LayerprobeError(
            f"{targets.label!r} has only one class in train, {classes.pop()!r}, "
            "and a probe needs two or more. "
            f"{fix}, or loosen any `--where` or `--limit`."
        )
    if len(classes) > _NEARLY_UNIQUE * counts["train"]:
        raise LayerprobeError(
            f"{targets.label!r} has {len(classes):,} different values in {counts['train']:,} training "
            "rows, so it "
            "names rows rather than classes. Choose another `--label`, or add `--regression` if it is a quantity."
        )
    if targets.split_unit == "given":
        _check_shared_classes(targets, classes)


def _check_shared_classes(targets: Targets, trained: set[str]) -> None:
    """Files from different hands may name their classes differently, and a test set may withhold them."""
    for side in ("dev", "test"):
        own = set(targets.labels[targets.rows_of(side)])
        if not own & trained:
            raise LayerprobeError(
                f"No label of {side} ({listing(map(repr, sorted(own)), 5)}) occurs in train "
                f"({listing(map(repr, sorted(trained)), 5)}), so every answer would count as wrong. "
                f"Name the classes alike in both, or leave that {side} set out."
            )


def _check_variation(targets: Targets) -> None:
    for side in ("train", "dev", "test"):  # R² divides by the variance of the rows that it scores
        values = targets.labels[targets.rows_of(side)]
        constant = np.flatnonzero(np.ptp(values, axis=0) == 0)
        if len(constant):
            output = constant[0]
            raise LayerprobeError(
                f"{targets.outputs[output]!r} is constant in {side}: every row has {values[0, output]:g}. "
                "A regression needs values that vary. Choose another `--label`, or give more data."
            )
