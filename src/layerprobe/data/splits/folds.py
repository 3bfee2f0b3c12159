"""Train, dev and test rows: one division of them, or one for each fold of a cross-validation."""

from dataclasses import dataclass, replace

import numpy as np

from layerprobe.data.splits.dividing import linked, shared_with_train
from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.seeds import generator

_DEV_PARTS = 5  # dev takes one of this many parts of the rows that a fold does not test
_VALUE_BINS = 5
_LARGEST_BLOCK = 1.5  # in folds; repeated texts may not tie more than this together


@dataclass(frozen=True, repr=False)
class Fold:
    """Row numbers. Dev makes every choice, and test makes none."""

    train: np.ndarray
    dev: np.ndarray
    test: np.ndarray


def make_folds(targets: Targets, count: int | None, seed: int) -> list[Fold]:
    """The targets' own split; or `count` folds that keep groups whole and test every row once."""
    if count is None:
        return [Fold(*map(targets.rows_of, ("train", "dev", "test")))]
    blocks, strata = _blocks(targets, count), _strata(targets)
    homes = deal(blocks, strata, count, generator(seed, "folds"))
    folds = []
    for number in range(count):
        rest = np.flatnonzero(homes != number)
        parts = min(_DEV_PARTS, len(np.unique(blocks[rest])))
        # The last part is dealt to last, so a class with one group left stays in train.
        is_dev = deal(blocks[rest], strata[rest], parts, generator(seed, "dev", number)) == parts - 1
        folds.append(Fold(rest[~is_dev], rest[is_dev], np.flatnonzero(homes == number)))
    return folds


def split_as(targets: Targets, fold: Fold, count: int, seed: int) -> Targets:
    """The targets with one fold's split in place of their own."""
    split = np.full(len(targets), "train", dtype=object)
    split[fold.dev], split[fold.test] = "dev", "test"
    in_train = shared_with_train(targets.sentences, split)
    return replace(
        targets,
        split=split,
        in_train=in_train,
        overlap=len(np.unique(targets.sentences[in_train & (split == "test")])),
        group_overlap=0,
        split_unit=targets.group_unit,
        split_text=(
            f"Every row was tested once, in {count} stratified folds by {targets.group_unit} (seed {seed}); "
            "each fold set a fifth of its other rows aside as dev."
        ),
    )


def deal(blocks: np.ndarray, strata: np.ndarray, count: int, source: np.random.Generator) -> np.ndarray:
    """[rows] a part from 0 to count - 1. Blocks stay whole, and each goes where its strata are scarcest.

    A saved run finds its fold again by this rule, which is why it is not left to a library that may change.
    """
    numbers = np.unique(blocks, return_inverse=True)[1]
    members = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
    order = sorted(source.permutation(len(members)).tolist(), key=lambda block: -len(members[block]))
    totals = np.bincount(strata)
    held, sizes = np.zeros((count, len(totals)), dtype=int), np.zeros(count, dtype=int)
    parts = np.zeros(len(blocks), dtype=int)
    for block in order:
        own = strata[members[block]]
        crowding = (held[:, own] / totals[own]).sum(1).round(9)
        part = np.lexsort((sizes, crowding))[0]
        parts[members[block]] = part
        np.add.at(held[part], own, 1)
        sizes[part] += len(own)
    return parts


def _blocks(targets: Targets, count: int) -> np.ndarray:
    """What is never parted: groups, joined by the texts that they share unless that ties too many together."""
    groups, needed = len(np.unique(targets.groups)), max(count, 3)
    if groups < needed:
        raise LayerprobeError(
            f"--folds {count} needs at least {needed} groups, and the data has {groups} ({targets.group_unit}). "
            "Use fewer folds, or name a finer --group."
        )
    chains = linked(targets.groups, targets.sentences)
    is_usable = (
        chains.max() + 1 >= needed and np.bincount(chains).max() <= _LARGEST_BLOCK * len(chains) / count
    )
    return chains if is_usable else targets.groups


def _strata(targets: Targets) -> np.ndarray:
    if not targets.is_regression:
        return np.unique(targets.labels, return_inverse=True)[1]
    values = targets.labels[:, 0]
    return np.searchsorted(np.quantile(values, np.arange(1, _VALUE_BINS) / _VALUE_BINS), values)
