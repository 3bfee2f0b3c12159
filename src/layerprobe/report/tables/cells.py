"""A table as rows of typed cells."""

from collections.abc import Iterable

from layerprobe.report import wording
from layerprobe.results.record import Estimate

TableValue = str | bool | int | float | Estimate | None
Row = dict[str, TableValue]  # heading -> cell; the rows of a table share their headings


def cell_text(cell: TableValue) -> str:
    """A cell without its interval."""
    match cell:
        case None:
            return "–"
        case bool():
            return "yes" if cell else "no"
        case int():
            return f"{cell:,}"
        case float():
            return wording.number(cell)
        case Estimate():
            return wording.number(cell.value)
    return cell


def filled(rows: Iterable[Row]) -> list[Row]:
    """The rows, less the columns that are empty throughout."""
    table = list(rows)
    used = {heading for row in table for heading, cell in row.items() if cell is not None}
    return [{heading: cell for heading, cell in row.items() if heading in used} for row in table]


def textual(rows: list[Row]) -> set[str]:
    """The headings of the columns that hold words, which are set flush left."""
    return {name for row in rows for name, cell in row.items() if _is_words(cell)}


def _is_words(cell: TableValue) -> bool:
    return isinstance(cell, str) and not cell.endswith("%") and not cell.startswith("< ")
