"""The words that people use for train, dev and test."""

import re
from pathlib import PurePath

from layerprobe.data.corpus import Split
from layerprobe.data.readers.table import name_key

SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trn", "tr"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "valid", "validation", "val", "va", "testa"), "dev"),
    **dict.fromkeys(("test", "testing", "tst", "te", "testb"), "test"),
}
MAYBE_SPLIT = re.compile(r"(?i)(?<![a-z])(h[eo]ld.?out|eval(uation)?|(un)?seen|fold|split)(?![a-z])")
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}
_BOOLEAN_COLUMNS: dict[str, dict[bool, Split]] = {
    **{name: {True: "test", False: "train"} for name in ("istest", "test")},
    **{name: {True: "train", False: "test"} for name in ("istrain", "train")},
}
# These are also language codes (tr_imst-ud-test.conllu), so they count only when nothing else does.
_SHORT = ("tr", "va", "te")
_GLUED = re.compile(r"(?<!con)(?<!re)(?<!s)(train)$|^(train|dev|test)(?:set|data)$")


def split_of_file(name: str) -> Split | None:
    """The split that a file's name says: the last such word in it."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", PurePath(name).name)
    words = re.findall(r"[a-z]+", spaced.lower())
    words = [(glued[1] or glued[2]) if (glued := _GLUED.search(word)) else word for word in words]
    found = [word for word in words if word in SPLITS]
    found = [word for word in found if word not in _SHORT] or found
    return SPLITS[found[-1]] if found else None


def meanings_in(column: str) -> dict[str, Split]:
    """The split that each value stands for, in lower case, in a column of this name."""
    sides = _BOOLEAN_COLUMNS.get(name_key(column))
    return SPLITS | {word: sides[truth] for word, truth in _BOOLEANS.items()} if sides else SPLITS


def mostly_splits(values: list[str]) -> bool:
    """Whether these are the values of a split column, allowing for some mistakes."""
    return 2 * sum(value.strip().lower() in SPLITS for value in values) > len(values)
