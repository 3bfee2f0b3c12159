"""What is refused before a sweep's slow work, and what a reader is warned of after it."""

from collections.abc import Mapping, Sequence

import numpy as np

from layerprobe.data.rows.rows import Targets
from layerprobe.errors import LayerprobeError, listing
from layerprobe.evidence.bootstrap import Resampler
from layerprobe.evidence.comparisons import Scored
from layerprobe.evidence.task import Task
from layerprobe.probes.design import LARGEST_NUMBER
from layerprobe.probes.probe import ProbeKind
from layerprobe.settings.sweep import ProbeSettings
from layerprobe.site import Site

_SMALL_TEST_ROWS = 200
_SMALL_TEST_GROUPS = 20
_SMALL_TRAIN_ROWS = 2000
_LOPSIDED = 2  # test rows for each training row


def check_labels(targets: Targets, kind: ProbeKind, settings: ProbeSettings) -> None:
    if not targets.is_regression:
        if not kind.predicts_classes:
            raise LayerprobeError(
                f"{targets.label} has classes, which the probe {kind.name} does not predict. Choose a classifier, "
                "or add `--regression` if it is a quantity."
            )
        return
    for_classes = {
        f"`--probe {kind.name}`": not kind.predicts_numbers,
        "`--rank`": settings.rank,
        "`--balance`": settings.balance,
        "`--mdl`": settings.mdl,
        "`--conditional`": settings.conditional,
        "`--capacity`": settings.capacity,
    }
    if asked := [name for name, given in for_classes.items() if given]:
        raise LayerprobeError(
            f"{targets.label} is a number, fitted by ridge regression. Drop {listing(asked)}."
        )
    if (
        np.abs(targets.labels).max() > LARGEST_NUMBER
        or np.ptp(targets.labels, axis=0).min() < 1 / LARGEST_NUMBER
    ):
        raise LayerprobeError(
            f"The values of {targets.label} are too large or too close to be squared: keep their size and spread "
            "between 1e-150 and 1e150. Rescale them, which changes no score."
        )


def check_split(targets: Targets, settings: ProbeSettings) -> None:
    """A few documents are split by sentence. Where each has one label, a probe need only recognise them."""
    if settings.folds or (targets.split_unit, targets.group_unit) != ("sentence", "document"):
        return
    _, firsts, documents = np.unique(targets.groups, return_index=True, return_inverse=True)
    is_parted = (targets.split != targets.split[firsts][documents]).any()
    if is_parted and (targets.labels == targets.labels[firsts][documents]).all():
        count = len(firsts)
        remedy = f"Keep them whole with `--folds {min(count, 5)}`" if count >= 3 else "Add more documents"
        raise LayerprobeError(
            f"Each of the {count:,} documents has one value of {targets.label}, and they cannot be kept whole in "
            f"one split, so a probe could score by recognising them. {remedy}, or name independent units with "
            "`--group`."
        )


def check_sites(widths: Mapping[Site, int], settings: ProbeSettings) -> None:
    layers = sorted({site.layer for site in widths})
    if settings.capacity_layer not in (None, *layers):
        raise LayerprobeError(f"`--capacity-layer` must be one of the swept layers: {listing(layers)}.")
    narrowest = min(widths, key=widths.__getitem__)
    if settings.sparse and max(settings.sparse) > widths[narrowest]:
        raise LayerprobeError(
            f"`--sparse` asks for {max(settings.sparse):,} features, and {narrowest.label} has only "
            f"{widths[narrowest]:,}. Ask for fewer."
        )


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
