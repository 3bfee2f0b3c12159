"""What is refused before a sweep's slow work, and what a reader is warned of after it."""

from collections.abc import Mapping, Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from layerprobe.data.rows.rows import Targets
from layerprobe.devices import sent
from layerprobe.errors import LayerprobeError, listing
from layerprobe.evidence.bootstrap import Resampler
from layerprobe.evidence.comparisons import Scored
from layerprobe.evidence.task import Task
from layerprobe.probes.design import LARGEST_NUMBER, Design, Features
from layerprobe.probes.probe import ProbeKind
from layerprobe.results.result import RelatedRows
from layerprobe.settings.sweep import ProbeSettings
from layerprobe.site import Site

_SMALL_TEST_ROWS = 200
_SMALL_TEST_GROUPS = 20
_SMALL_TRAIN_ROWS = 2000
_LOPSIDED = 2  # test rows for each training row

_LEAST_COMPARED_ROWS, _MOST_COMPARED_ROWS, _MOST_COMPARED_VALUES = 40, 20_000, 1 << 24
_MOST_COMPARED_CLASSES = 100
_STRETCHES = 20  # that the compared rows of a large array come in
_ASKED_ROWS = 300  # whose nearest rows are found
_FEWEST_CLUSTERS = 8  # fewer and larger ones are the shape of the classes
_FURTHER_ROWS = 10  # just beyond such a cluster
_STILL_TELLING = 0.1  # the correlation of a row's label with theirs
_IN_RUNS = 0.5  # the correlation of neighbours' labels
_LEAST_LIKENESS = 0.03  # of neighbours' states; in runs of 20 rows, that is enough for a false claim
_BEYOND_RELATIVES = 3  # times what they could explain; the label is then there, though its score may flatter
_SURE = 5  # standard errors
_LOOSELY_CLUSTERED, _CLUSTERED = 0.5, 0.75  # the correlation of a row's label with its nearest row's

_NAME_THE_GROUPS = "If they share a text, speaker or template, name it with `--group`."
RELATED_ROWS: dict[RelatedRows, str] = {
    "runs": f"Neighbouring rows share their label, and are more alike than it explains. {_NAME_THE_GROUPS}",
    "clusters": f"The rows' states lie in small clusters that share their label. {_NAME_THE_GROUPS}",
}


class Strength(IntEnum):
    NONE, SUGGESTIVE, PLAIN = range(3)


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


def check_split(targets: Targets) -> None:
    """A few documents are split by sentence. Where each has one label, a probe need only recognise them."""
    if targets.folds or (targets.split_unit, targets.group_unit) != ("sentence", "document"):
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


def related_rows(features: Features, targets: Targets, gold: np.ndarray) -> tuple[RelatedRows, Strength]:
    """The stronger of two signs that rows with one label belong together, as those of one document do.

    Both look at what is left of the states once the label's own linear part is taken out.
    """
    rows = _compared_rows(np.sort(np.unique(targets.groups, return_index=True)[1]), features.shape[1])
    if len(rows) < _LEAST_COMPARED_ROWS:
        return "runs", Strength.NONE
    labels = _label_columns(gold[rows])
    states = Design(features, rows, features.device, shortens_huge_rows=True).whole()
    fitting = labels @ np.linalg.pinv(labels.T @ labels, 1e-5)
    fitting, columns = (sent(torch.from_numpy(matrix), states.device) for matrix in (fitting, labels))
    rest = states - states.mean(0) - fitting @ (columns.T @ states)
    lengths = rest.norm(dim=1, keepdim=True)
    if lengths.median() < 1e-3:  # the states are a code for the label
        return "runs", Strength.NONE
    directions = rest / lengths.clip(1e-6)
    sign: RelatedRows = "runs"
    strength, relatives = _runs(directions, labels)
    if (
        strength == Strength.NONE and targets.keys is None
    ):  # words cluster by their keys, as the controls allow
        sign, (strength, relatives) = "clusters", _clustering(directions, labels)
    # If the label were random, each column of it would explain as much as a row and its relatives have in common.
    explained = float(((states - states.mean(0) - rest) ** 2).sum()) / max(1, np.linalg.matrix_rank(labels))
    if explained > _BEYOND_RELATIVES * (1 + relatives) * float((lengths**2).mean()):
        strength = min(strength, Strength.SUGGESTIVE)
    return sign, strength


def _compared_rows(rows: np.ndarray, width: int) -> np.ndarray:
    """All, or some stretches of them, so that neighbours stay neighbours."""
    most = min(_MOST_COMPARED_ROWS, _MOST_COMPARED_VALUES // width)
    if len(rows) <= most:
        return rows
    return np.concatenate([part[: most // _STRETCHES] for part in np.array_split(rows, _STRETCHES)])


def _label_columns(gold: np.ndarray) -> np.ndarray:
    """Float32 [rows, columns], centred: an indicator for each common class, or each quantity in its own deviations."""
    if gold.ndim == 1:
        columns = gold[:, None] == np.argsort(-np.bincount(gold), kind="stable")[:_MOST_COMPARED_CLASSES]
        return (columns - columns.mean(0)).astype(np.float32)
    return ((gold - gold.mean(0)) / np.where(gold.std(0) > 0, gold.std(0), 1)).astype(np.float32)


def _agreement(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of two lots of centred labels."""
    return float((first * second).sum() / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12))


def _runs(directions: Tensor, labels: np.ndarray) -> tuple[Strength, float]:
    """Whether neighbours share their label and are alike, and a row's summed likeness to all its neighbours."""

    def likeness(step: int) -> np.ndarray:
        return torch.linalg.vecdot(directions[step:], directions[:-step]).cpu().numpy()

    if _agreement(labels[1:], labels[:-1]) < _IN_RUNS:
        return Strength.NONE, 0
    # Rows of one class may be alike wherever they stand, so neighbours must beat those a little further off.
    adjacent, further = likeness(1), len(directions) // _FEWEST_CLUSTERS
    lead = adjacent.mean() - max(0, likeness(further).mean())
    if lead <= max(_LEAST_LIKENESS, _SURE * adjacent.std() / np.sqrt(len(adjacent))):
        return Strength.NONE, 0
    steps = [2**power for power in range(further.bit_length())]  # each stands for those up to the next
    return Strength.PLAIN, 2 * sum(step * max(0, likeness(step).mean()) for step in steps)


def _clustering(directions: Tensor, labels: np.ndarray) -> tuple[Strength, float]:
    """Whether a row's nearest row has its label, while those a little further off tell nothing.

    Also a row's summed likeness to the rows of its cluster.
    """
    asked = np.unique(np.linspace(0, len(labels) - 1, _ASKED_ROWS).astype(int))
    distances = -directions[asked] @ directions.T
    distances.scatter_(1, sent(torch.from_numpy(asked[:, None]), distances.device), torch.inf)
    near = _agreement(labels[asked], labels[distances.argmin(1).cpu().numpy()])
    if near < max(_LOOSELY_CLUSTERED, _SURE / np.sqrt(len(asked))):
        return Strength.NONE, 0
    nearest_first = distances.argsort(1).cpu().numpy()

    def agreement_from(start: int) -> float:
        others = nearest_first[:, start : start + _FURTHER_ROWS].T
        return float(np.mean([_agreement(labels[asked], labels[rows]) for rows in others]))

    # A curved boundary fades slowly. A cluster ends soon, or else leaves the rest of its class on the far side.
    starts = len(labels) // (_FEWEST_CLUSTERS * np.array([4, 2, 1]))
    agreements = np.array([agreement_from(start) for start in starts])
    if agreements[0] > _STILL_TELLING and agreements.min() > -_STILL_TELLING / 2:
        return Strength.NONE, 0
    cluster = nearest_first[:, : starts[np.argmax(agreements <= _STILL_TELLING)] + _FURTHER_ROWS]
    relatives = -np.take_along_axis(distances.cpu().numpy(), cluster, axis=1).clip(max=0).sum(1).mean()
    return Strength.PLAIN if near >= _CLUSTERED else Strength.SUGGESTIVE, relatives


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
