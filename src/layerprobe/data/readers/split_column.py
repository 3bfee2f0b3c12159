"""The column that says which split each row is in."""

import shlex

from layerprobe.data.corpus import Split
from layerprobe.data.readers.guess.split_column import obvious_split_column, possible_split_columns
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.split_names import meanings_in
from layerprobe.data.readers.table import Table
from layerprobe.errors import LayerprobeError, listing


def row_splits(table: Table, option: str | None, reading_log: ReadingLog) -> list[Split | None]:
    """Each row's split, from the column that `--split` names or the obvious one."""
    if option and option.lower() == "none":
        return [None] * len(table.rows)
    column = table.find(option, "--split") if option else obvious_split_column(table)
    if column is None:
        _warn_of_unused_splits(table, reading_log)
        return [None] * len(table.rows)
    meanings = meanings_in(column)
    expected = "true or false" if "true" in meanings else "train, dev or test"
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


def _warn_of_unused_splits(table: Table, reading_log: ReadingLog) -> None:
    if columns := possible_split_columns(table):
        reading_log.warnings.append(
            f"{table.name} seems to have a split in {listing(map(repr, columns), 5)}, which is not used. "
            f"Give --split {shlex.quote(columns[0])} to use it, or --split none to ignore it."
        )
