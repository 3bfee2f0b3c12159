"""Decide what is train, dev and test, so that nothing that belongs together is parted."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from layerprobe.data.rows.columns import numbered
from layerprobe.errors import LayerprobeError
from layerprobe.seeds import stable_hash

HELD_OUT_SHARE = 0.15
FEWEST_DOCUMENTS = 10
BY_SENTENCE = "The split is by sentence"
# A chain of documents larger than this would all go to train, and leave dev and test unlike it.
_LONGEST_DOCUMENT_CHAIN = 0.5
_LONGEST_GROUP_CHAIN = 0.8


@dataclass(frozen=True)
class Items:
    """What a split sees of each text. Integers are equal where texts belong together."""

    names: np.ndarray  # strings that depend on content alone, so that row order cannot matter
    sentences: np.ndarray  # never parted: identical texts, and minimal pairs
    groups: np.ndarray  # the --group value, else the document, else the sentence
    alike: np.ndarray  # kept together when that leaves enough groups: equal pooled turns, swapped pairs
    unit: str  # what `groups` holds
    named_groups: bool = False  # the user chose the groups, so they may never be parted
    noun: str = "text"  # or image, or clip

    def take(self, wanted: np.ndarray) -> "Items":
        arrays = {name: value[wanted] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)


@dataclass(frozen=True)
class Division:
    """A side for each item, and how it came about."""

    sides: np.ndarray  # train, dev or test; "" for an item that fits on no side
    unit: str
    text: str
    warnings: tuple[str, ...] = ()


def linked(*labellings: np.ndarray) -> np.ndarray:
    """Number the sets of items that any of the labellings joins, directly or through other items."""
    count = len(labellings[0])
    firsts = []
    for labelling in labellings:
        _, first, inverse = np.unique(labelling, return_index=True, return_inverse=True)
        firsts.append(first[inverse])
    ends = (np.tile(np.arange(count), len(firsts)), np.concatenate(firsts))
    graph = coo_array((np.ones(len(ends[0]), dtype=bool), ends), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def divide(
    items: Items, given: np.ndarray, present: Collection[str], seed: int, keep_dev: bool = False
) -> Division:
    """Complete the user's split. `given` is "" for an item with none; `present` names the data's splits."""
    unsplit = "" in present and len(present) > 1
    names = {name or "train" for name in present}
    sides = np.where(given == "", "train", given).astype(object)
    preface = "Rows with no split count as train. " if unsplit else ""
    if len(names) == 3:
        return Division(sides, "given", f"{preface}The train, dev and test sets are the data's own.")
    wanted: tuple[str, ...] = ("dev",)
    if len(names) == 1:
        sides[:], wanted = "train", ("test", "dev")
        story = "The data was split 70/15/15 into train, dev and test"
    elif "dev" not in names:
        story = "The test set is the data's own; 15% of train was set aside as dev"
    elif "train" not in names:
        sides[sides == "dev"] = "train"
        story = "The test set is the data's own; with no train set, its dev set was split 85/15 to make one"
    elif keep_dev:
        wanted = ("test",)
        story = "The dev set is the data's own; 15% of train was set aside as test"
    else:
        sides[sides == "dev"] = "test"
        story = "With no test set, the data's dev set serves as test; 15% of train was set aside as dev"
    pool = sides == "train"
    if not pool.any():
        return Division(sides, "given", story)
    carved = _carve(items.take(pool), wanted, seed)
    sides[pool] = carved.sides
    unit = carved.unit if "test" in wanted else "given"
    return Division(
        sides, unit, f"{preface}{story}, by {carved.unit}{carved.text} (seed {seed}).", carved.warnings
    )


def _carve(items: Items, wanted: tuple[str, ...], seed: int) -> Division:
    """Take 15% for each wanted side, and leave the rest as train."""
    count = len(np.unique(items.groups))
    if items.named_groups and count < len(wanted) + 1:
        values = "value" if count == 1 else "values"
        raise LayerprobeError(
            f"The grouping by {items.unit!r} has {count} different {values}, too few to give one each to "
            f"train and {' and '.join(reversed(wanted))}. Choose a finer column, or give `--dev` and `--test` files."
        )
    if items.unit == "document" and not items.named_groups and count < FEWEST_DOCUMENTS:
        return _by_sentence(items, wanted, seed, f"too few documents ({count})")
    has_repeats = len(np.unique(items.sentences)) < len(items.sentences)
    together = f", with identical {items.noun}s on one side" if has_repeats else ""
    chains = linked(items.groups, items.sentences)
    wider = linked(chains, items.alike)
    if (
        wider.max() < chains.max()
        and wider.max() + 1 >= FEWEST_DOCUMENTS
        and _largest_share(wider) <= HELD_OUT_SHARE
    ):
        chains = wider
    longest = _LONGEST_GROUP_CHAIN if items.named_groups else _LONGEST_DOCUMENT_CHAIN
    enough = chains.max() + 1 >= (len(wanted) + 1 if items.named_groups else FEWEST_DOCUMENTS)
    if chains.max() + 1 == count or (enough and _largest_share(chains) <= longest):
        sides = _deal(chains, items.names, wanted, seed)
        if chains.max() + 1 < count and (share := _largest_share(chains)) >= 2 * HELD_OUT_SHARE:
            together += (
                f"; repeats tie {share:.0%} of the {items.noun}s into one block, which is all in train"
            )
        return Division(sides, items.unit, together)
    return _break_chains(items, wanted, seed)


def _break_chains(items: Items, wanted: tuple[str, ...], seed: int) -> Division:
    """Repeated texts tie most groups together. Deal the groups anyway, then settle each repeat."""
    sides = _deal(numbered(items.groups), items.names, wanted, seed)
    home = np.full(items.sentences.max() + 1, "", dtype=object)
    for side in (*wanted, "train"):  # the last one written wins
        home[items.sentences[sides == side]] = side
    astray = sides != home[items.sentences]
    sides[astray] = "" if items.named_groups else home[items.sentences][astray]
    smallest = min((sides == side).mean() for side in wanted)
    if not items.named_groups:
        if smallest < HELD_OUT_SHARE / 2:
            return _by_sentence(items, wanted, seed, "documents that mostly repeat one another")
        moved = f", except that {astray.sum():,} repeated texts were moved to the side of their copies"
        return Division(sides, items.unit, moved)
    if not smallest:
        raise LayerprobeError(
            f"The same {items.noun}s occur under different values of `--group {items.unit}`, so no split can keep both "
            f"the groups and identical {items.noun}s apart. Choose another column, or leave out `--group`."
        )
    return Division(
        sides, items.unit, f", leaving out {astray.sum():,} {items.noun}s that have a copy on another side"
    )


def _by_sentence(items: Items, wanted: tuple[str, ...], seed: int, cause: str) -> Division:
    warning = (
        f"{BY_SENTENCE}, since the data has {cause}. "
        "Sentences of one document are on both sides, which can flatter the scores."
    )
    division = _carve(replace(items, groups=items.sentences, unit="sentence"), wanted, seed)
    # A minimal pair is a document that even this split keeps whole.
    parts_documents = len(np.unique(linked(items.groups, items.sentences))) < len(np.unique(items.sentences))
    return replace(division, warnings=(warning,) if parts_documents else ())


def _largest_share(blocks: np.ndarray) -> float:
    return float(np.bincount(blocks).max() / len(blocks))


def _deal(blocks: np.ndarray, names: np.ndarray, wanted: tuple[str, ...], seed: int) -> np.ndarray:
    """Fill each wanted side to its share with whole blocks, taken in a seeded order."""
    sizes = np.bincount(blocks).tolist()
    members: list[set[str]] = [set() for _ in sizes]
    for block, name in zip(blocks.tolist(), names, strict=True):
        members[block].add(name)
    order = sorted(
        range(len(sizes)),
        key=lambda block: (stable_hash(seed, "split", *sorted(members[block])), sizes[block]),
    )
    sides = np.full(len(sizes), "train", dtype=object)
    room = dict.fromkeys(wanted, HELD_OUT_SHARE * len(blocks))

    def give(block: int, side: str) -> None:
        sides[block] = side
        room[side] -= sizes[block]

    def free() -> list[int]:
        return [block for block in order if sides[block] == "train"]

    for side in wanted[: len(sizes) - 1]:  # one block each first, so that no side stays empty
        fitting = (block for block in free() if sizes[block] <= room[side])
        give(next(fitting, min(free(), key=sizes.__getitem__)), side)
    for side in wanted:
        for block in free():
            if sizes[block] <= room[side]:
                give(block, side)
        smallest = min(free(), key=sizes.__getitem__)
        if sizes[smallest] < 2 * room[side]:  # going over comes nearer than staying under
            give(smallest, side)
    return sides[blocks]


def shared_with_train(values: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """True where a dev or test row's integer value also occurs in train."""
    return (sides != "train") & np.isin(values, values[sides == "train"])


def count_by_side(shared: np.ndarray, counted: np.ndarray, sides: np.ndarray) -> Mapping[str, int]:
    """For test and dev, how many different values of `counted` the shared rows have."""
    return {side: len(np.unique(counted[shared & (sides == side)])) for side in ("test", "dev")}


def leak_warnings(counts: Mapping[str, int], what: str) -> list[str]:
    """Say what the user's own test and dev sets share with train."""
    found = " and ".join(f"{count:,} in {side}" for side, count in counts.items() if count)
    return [f"Some {what} are also in train: {found}. Their rows count in no score."] if found else []
