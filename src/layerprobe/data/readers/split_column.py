"""The column that says which split each row is in."""

from layerprobe.data.corpus import Split
from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.split_names import SPLITS, mostly_splits
from layerprobe.data.readers.table import Table, name_key
from layerprobe.errors import LayerprobeError

_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}
_FLAGS: dict[str, tuple[Split, Split]] = {  # a boolean column's splits for false and true
    "istest": ("train", "test"),
    "test": ("train", "test"),
    "istrain": ("test", "train"),
    "train": ("test", "train"),
}


def obvious_split_column(table: Table) -> str | None:
    """A column named like a split; with no header, any column of split names."""
    if certain := table.named(*names.SPLIT, "istest"):
        return next((column for column in certain if table.sample(column)), None)
    for column in table.named(*names.MAYBE_SPLIT) if table.has_header else table.columns:
        if len(table.columns) > 1 and not table.holds_lists(column):
            values = table.sample(column)
            if values and (name_key(column) in _FLAGS or mostly_splits(values)):
                return column
    return None


def row_splits(table: Table, option: str | None, reading_log: ReadingLog) -> list[Split | None]:
    """Each row's split, from the column that `--split` names or the obvious one."""
    if option and option.lower() == "none":
        return [None] * len(table.rows)
    column = table.find(option, "--split") if option else obvious_split_column(table)
    if column is None:
        return [None] * len(table.rows)
    meanings = dict(SPLITS)
    expected = "train, dev or test"
    if sides := _FLAGS.get(name_key(column)):
        meanings |= {word: sides[truth] for word, truth in _BOOLEANS.items()}
        expected = "true or false"
    splits: list[Split | None] = []
    for row in table.rows:
        value = str(row.cells[column]).strip()
        if value.lower() not in meanings:
            raise LayerprobeError(
                f"{row.origin}: unknown split {value[:40]!r} in column {column!r}. "
                f"Write {expected}, or give --split none to ignore the column."
            )
        splits.append(meanings[value.lower()])
    if not option:
        reading_log.note(table.name, f"the split is column {column!r} (--split none ignores it).")
    return splits
