"""Which split each text is in: the words that people use for them, in a column or in the name of a file."""

import re
import shlex
from dataclasses import replace
from pathlib import PurePath

from layerprobe.data.corpus import Split, Text
from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.column_names import name_key
from layerprobe.data.readers.table import ReadingLog, Table
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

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

HELD_OUT: tuple[Split, ...] = ("dev", "test")


def split_of_file(name: str) -> Split | None:
    """The split that a file's name says: the last such word in it."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", PurePath(name).name)
    words = re.findall(r"[a-z]+", spaced.lower())
    words = [(glued[1] or glued[2]) if (glued := _GLUED.search(word)) else word for word in words]
    found = [word for word in words if word in SPLITS]
    found = [word for word in found if word not in _SHORT] or found
    return SPLITS[found[-1]] if found else None


def _meanings_in(column: str) -> dict[str, Split]:
    """The split that each value stands for, in lower case, in a column of this name."""
    sides = _BOOLEAN_COLUMNS.get(name_key(column))
    return SPLITS | {word: sides[truth] for word, truth in _BOOLEANS.items()} if sides else SPLITS


def _mostly_splits(values: list[str]) -> bool:
    """Whether these are the values of a split column, allowing for some mistakes."""
    return 2 * sum(value.strip().lower() in SPLITS for value in values) > len(values)


def row_splits(table: Table, option: str | None, reading_log: ReadingLog) -> list[Split | None]:
    """Each row's split, from the column that `--split` names or the obvious one."""
    if option and option.lower() == "none":
        return [None] * len(table.rows)
    column = table.find(option, "`--split`") if option else obvious_split_column(table)
    if column is None:
        return [None] * len(table.rows)
    meanings = _meanings_in(column)
    expected = "true or false" if "true" in meanings else "train, dev or test"
    splits: list[Split | None] = []
    for row in table.rows:
        value = str(row.cells[column]).strip()
        if value.lower() not in meanings:
            raise LayerprobeError(
                f"{row.origin}: unknown split {value[:40]!r} in column {column!r}. "
                f"Write {expected}, or give `--split none` to ignore the column."
            )
        splits.append(meanings[value.lower()])
    if not option:
        reading_log.note(table.name, f"the split is column {column!r} (`--split none` ignores it).")
    return splits


def refuse_unused_splits(texts: list[Text], name: str) -> None:
    """A random split would undo one that the data's author made on purpose."""
    for column in dict.fromkeys(column for text in texts for column in text.columns):
        meanings = _meanings_in(column)
        splits = [meanings.get(cell.lower()) for text in texts if (cell := text.columns.get(column))]
        if 2 * splits.count(None) < len(splits) and len(set(splits) - {None}) > 1:
            raise LayerprobeError(
                f"{name} seems to have a split in {column!r}. "
                f"Give `--split {shlex.quote(column)}` to use it, or `--split none` to ignore it."
            )


def obvious_split_column(table: Table) -> str | None:
    """A column named like a split; with no header, any column of split names."""
    if certain := table.named(*names.SPLIT, "istest"):
        return next((column for column in certain if table.sample(column)), None)
    for column in table.named(*names.MAYBE_SPLIT) if table.has_header else table.columns:
        if len(table.columns) > 1 and not table.holds_lists(column):
            values = table.sample(column)
            if values and (name_key(column) == "istrain" or _mostly_splits(values)):
                return column
    return None


def settings_for(split: Split | None, settings: ReadSettings) -> ReadSettings:
    """The column that --split names need not be in a part whose split is settled."""
    return settings.model_copy(update={"split": "none"}) if settings.split and split in HELD_OUT else settings


def in_split(texts: list[Text], split: Split | None, reading_log: ReadingLog) -> list[Text]:
    """The texts of a part named for `split`. Only in train does a split column outrank that name."""
    if split not in HELD_OUT:
        return [text if text.split or not split else replace(text, split=split) for text in texts]
    if others := [text for text in texts if text.split not in (None, split)]:
        reading_log.warnings.append(
            f"All of the {split} data is the {split} set, though its split column marks "
            f"{len(others):,} texts otherwise (first at {others[0].origin})."
        )
    return [replace(text, split=split) for text in texts]
