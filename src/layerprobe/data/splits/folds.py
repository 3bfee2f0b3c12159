"""Train, dev and test rows: one division of them, or one for each fold of a cross-validation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerprobe.data.rows.rows import Rows, SomeRows, Targets
from layerprobe.data.splits.dividing import BY_SENTENCE, linked, shared_with_train
from layerprobe.errors import LayerprobeError
from layerprobe.seeds import generator

_SMALL_ROWS, _SMALL_GROUPS = 1000, 100  # under either, one split leaves too little to test on
_USUAL_FOLDS = 5
_FEWEST_GROUPS = 3  # one each for train, dev and test
_DEV_PARTS = 5  # dev takes one of this many parts of the rows that a fold does not test
_VALUE_BINS = 5
_LARGEST_BLOCK = 1.5  # in folds; repeated texts may not tie more than this together
_MOST_TIED_IN_TEST = (
    0.25  # of the tested rows; a longer chain of copies would leave too few units to resample
)


@dataclass(frozen=True, repr=False)
class Fold:
    """Row numbers. Dev makes every choice, and test makes none."""

    train: np.ndarray
    dev: np.ndarray
    test: np.ndarray


def has_own_split(sides: Iterable[str | None]) -> bool:
    """From the side that the data gives each row, if any. A lone train file divides nothing."""
    return len({side or "train" for side in sides}) > 1


def with_folds(targets: Targets, asked: int | None) -> Targets:
    """Cross-validated in as many folds as were asked for, where 1 is one split. Unasked, only small data is."""
    groups = len(np.unique(targets.groups))
    notes = targets.notes
    if asked is None and (len(targets) < _SMALL_ROWS or groups < _SMALL_GROUPS) and groups >= _FEWEST_GROUPS:
        asked = min(_USUAL_FOLDS, groups)
        few = f"{len(targets):,} rows" if len(targets) < _SMALL_ROWS else f"{groups} groups"
        notes += (
            f"With only {few}, every row is tested in turn, in {asked} folds. For one split, add `--folds 1`.",
        )
    if asked in (None, 1):
        return targets
    warnings = tuple(warning for warning in targets.warnings if not warning.startswith(BY_SENTENCE))
    return replace(targets, folds=asked, notes=notes, warnings=warnings)


def make_folds(targets: Targets, count: int | None, seed: int) -> list[Fold]:
    """The targets' own split; or `count` folds that keep groups whole and test every row once."""
    if count is None:
        return [Fold(*map(targets.rows_of, ("train", "dev", "test")))]
    blocks = _blocks(targets, count)
    return [_with_a_choice_on_dev(fold, targets, blocks) for fold in dealt_folds(targets, count, seed)]


def dealt_folds(targets: Targets, count: int, seed: int) -> list[Fold]:
    """The folds as the blocks fall, which may leave a dev set with a single label."""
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


def _with_a_choice_on_dev(fold: Fold, targets: Targets, blocks: np.ndarray) -> Fold:
    """A dev set of one label cannot tell sites apart, so it gets a block with another, if train can spare one."""
    labels = targets.labels
    if not has_one_label(labels[fold.dev]):
        return fold
    differs = (labels[fold.train] != labels[fold.dev[0]]).reshape(len(fold.train), -1).any(1)
    in_train = blocks[fold.train]
    for block in sorted(set(in_train[differs].tolist()), key=np.bincount(in_train).__getitem__):
        kept = fold.train[in_train != block]
        can_be_spared = targets.is_regression or set(labels[kept]) == set(labels[fold.train])
        if can_be_spared and len(kept) and not has_one_label(labels[kept]):
            return Fold(kept, np.union1d(fold.dev, fold.train[in_train == block]), fold.test)
    return fold


def has_one_label(labels: np.ndarray) -> bool:
    """`labels` is [rows] classes or [rows, outputs] values, of at least one row."""
    return bool((labels == labels[0]).all())


def without_leaks(targets: Rows, folds: Sequence[Fold]) -> list[Fold]:
    """The rows that may count: no input, and no group that the user named, is on two sides. Train is kept whole."""
    ties = [targets.copies, targets.groups] if targets.named_groups else [targets.copies]
    clean = []
    for fold in folds:
        dev, test = (rows[~_is_tied(rows, fold.train, ties)] for rows in (fold.dev, fold.test))
        if len(dev) and len(test):
            dev, test = _kept_apart(dev, test, ties)
        if not (len(dev) and len(test)):
            raise _nothing_left(targets, fold, "dev" if len(test) else "test", is_one_split=len(folds) == 1)
        clean.append(Fold(fold.train, dev, test))
    return clean


def _is_tied(rows: np.ndarray, others: np.ndarray, ties: Sequence[np.ndarray]) -> np.ndarray:
    return np.any([np.isin(tie[rows], tie[others]) for tie in ties], axis=0)


def _kept_apart(
    dev: np.ndarray, test: np.ndarray, ties: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """What both hold counts only in test, unless it is most of dev. Then each keeps half of it."""
    in_test = _is_tied(dev, test, ties)
    if in_test.mean() > 0.5:
        blocks = linked(*(tie[np.concatenate([dev, test])] for tie in ties))
        for_dev = np.unique(blocks[: len(dev)][in_test])[1::2]
        test = test[~np.isin(blocks[len(dev) :], for_dev)]
        in_test = _is_tied(dev, test, ties)
    return dev[~in_test], test


def _nothing_left(targets: Rows, fold: Fold, side: str, *, is_one_split: bool) -> LayerprobeError:
    rows = getattr(fold, side)
    others = np.setdiff1d(np.concatenate([fold.train, fold.dev, fold.test]), rows)
    if _is_tied(rows, others, [targets.copies]).all():
        cause, remedy = "is a copy of a row on another side", "Give rows that differ"
        if targets.unit == "array" and targets.keys is None:
            remedy = "If the rows are words, whose states may repeat, name them with `--control-key`"
        if not is_one_split and targets.named_groups:
            remedy = "Leave out `--group`, so that copies can stay together"
    else:
        cause, remedy = "shares its group, or its input, with another side", "Choose another `--group`"
    anew = ", or divide the rows anew with `--folds 5` in place of this split" if is_one_split else ""
    return LayerprobeError(
        f"Every {side} row{'' if is_one_split else ' of a fold'} {cause}, so none is left to count. {remedy}{anew}."
    )


def resampled_together(targets: Rows, rows: np.ndarray) -> np.ndarray:
    """[rows] their groups. Where each row is a whole input, groups that hold the same one become one group."""
    groups = targets.groups[rows]
    if targets.unit in ("word", "span", "pair", "position"):
        return groups
    chains = linked(groups, targets.copies[rows])
    if np.bincount(chains).max() > max(_MOST_TIED_IN_TEST * len(rows), np.bincount(groups).max()):
        return groups
    return groups[np.unique(chains, return_index=True)[1]][chains]


def unrelated_blocks(targets: Targets, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers, and the block of each that these folds keep whole. A copy counts only in its first block."""
    blocks = _blocks(targets, count)
    _, firsts, copies = np.unique(targets.copies, return_index=True, return_inverse=True)
    rows = np.flatnonzero(blocks == blocks[firsts][copies])
    return rows, blocks[rows]


def split_as(targets: SomeRows, fold: Fold, count: int, seed: int) -> SomeRows:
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


def _blocks(targets: Rows, count: int) -> np.ndarray:
    """What is never parted: groups, joined by the texts that they share unless that ties too many together."""
    groups, needed = len(np.unique(targets.groups)), max(count, _FEWEST_GROUPS)
    if groups < needed:
        raise LayerprobeError(
            f"`--folds {count}` needs at least {needed} groups, and the data has {groups} ({targets.group_unit}). "
            "Use fewer folds, or name a finer `--group`."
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
