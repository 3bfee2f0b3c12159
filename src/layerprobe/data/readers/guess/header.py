"""Where a grid of cells begins, and whether its first row names the columns."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from statistics import median
from typing import Any

from layerprobe.data.readers.column_names import KNOWN
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import is_number, name_key
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

Record = tuple[int, list[str]]  # a line number and its cells

MOST_TITLE_ROWS = 20
_SAMPLE_ROWS = 5000
_MISSING_NUMBERS = ("na", "nan", "none", "null", "inf", "infinity")


def usual_width(records: list[Record]) -> int:
    """The commonest number of cells; the larger on a tie."""
    widths = Counter(len(cells) for _, cells in records)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def known_names(cells: list[str], settings: ReadSettings) -> int:
    """How many cells are familiar column names, or ones that the options mention."""
    mentioned = [*settings.text, settings.split, settings.system, settings.user, settings.assistant]
    keys = KNOWN | {name_key(name) for name in mentioned if name and not name.isdigit()}
    return sum(name_key(cell) in keys and not cell.rstrip().endswith((".", "!", "?")) for cell in cells)


def find_start(
    records: list[Record], name: str, settings: ReadSettings, reading_log: ReadingLog
) -> tuple[int, bool]:
    """The index of the first record after any titles, and whether it is a header."""
    top = [cells for _, cells in records[:MOST_TITLE_ROWS]]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in top]
    width = usual_width(records)
    # A title fills one cell, or fewer than the rows below. An index column's header is empty.
    full = max(2, median(filled) - 1) if width > 1 else 1
    start = next((at for at, cells in enumerate(top) if filled[at] >= full and len(cells) >= width), 0)
    if settings.header is not False:
        named = [at for at, cells in enumerate(top) if known_names(cells, settings) >= 2]
        named = [at for at in named if not any(map(is_number, top[at]))]
        if named and (
            named[0] < start or not _fits_below(top[0], [cells for _, cells in records[named[0] + 1 :]])
        ):
            return named[0], True
        # Notes above a table usually end with an empty line, and do not fit its columns.
        for at in range(start + 1, len(top)):
            below = [cells for _, cells in records[at + 1 : at + _SAMPLE_ROWS]]
            after_gap = records[at][0] > records[at - 1][0] + 1 and all(map(_could_be_name, top[at]))
            if after_gap and _heads_numbers(top[at], below) and not _fits_below(top[at - 1], below):
                return at, True
    has_header = settings.header
    if has_header is None:
        has_header = _is_header(records[start:], name, settings)
        said = "names the columns" if has_header else "is data, so columns go by position"
        if not has_header or not known_names(top[start], settings):
            reading_log.note(name, f"the first row {said} (--{'no-' * has_header}header changes that).")
    if not has_header and all(len(cells) > 1 and filled[at] > 1 for at, cells in enumerate(top[:start])):
        start = 0  # short rows of data, not titles
    return start, has_header


def evident_header(first: list[str], below: Iterable[list[Any]], settings: ReadSettings) -> bool:
    """Whether a list of rows, which seldom has a header, plainly starts with one."""
    if known_names(first, settings) >= 2:
        return True
    rows = [[str(cell) for cell in cells] for cells in islice(below, _SAMPLE_ROWS)]
    return all(map(_could_be_name, first)) and _heads_numbers(first, rows)


def _heads_numbers(cells: list[str], below: list[list[str]]) -> bool:
    return any(
        _could_be_name(cell) and len(column) > 1 and all(map(is_number, column))
        for cell, column in zip(cells, _columns(cells, below), strict=True)
    )


def _could_be_name(cell: str) -> bool:
    return cell.strip()[:1].isalpha() and len(cell.split()) <= 3 and name_key(cell) not in _MISSING_NUMBERS


def _fits_below(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row shares a class, or a numeric column, with the rows below."""
    return known_names(cells, ReadSettings()) < 2 and any(
        cell.strip() and (cell.strip() in column or (is_number(cell) and all(map(is_number, column))))
        for cell, column in zip(cells, _columns(cells, below), strict=True)
        if column and len(cells) == len(below[0])
    )


def _columns(first: list[str], below: list[list[str]]) -> list[list[str]]:
    rows = [cells for cells in below[:: len(below) // _SAMPLE_ROWS + 1] if cells != first]
    return [[cell for row in rows if at < len(row) and (cell := row[at].strip())] for at in range(len(first))]


def _is_header(records: list[Record], name: str, settings: ReadSettings) -> bool:
    line, first = records[0]
    below = [cells for _, cells in records[1:]]
    cells = [cell.strip() for cell in first]
    known = known_names(cells, settings)
    if len(cells) == 1:
        return bool(known)
    if [cell for cell in cells if cell] == [str(at) for at in range(max(2, len(cells) - (not cells[0])))]:
        return True  # pandas numbers unnamed columns from 0
    if _fits_below(first, below):
        return False
    if known:
        return True
    columns = [(cell, column) for cell, column in zip(cells, _columns(first, below), strict=True) if column]
    heads_numbers = _heads_numbers(cells, below)
    like_data = any(
        is_number(cell) or len(cell.split()) > 3 or cell.endswith(tuple(".!?。")) for cell in cells
    )
    if heads_numbers != like_data:
        return heads_numbers
    if not like_data and any(len(cell) * 2 < median(map(len, column)) for cell, column in columns):
        return True
    if not like_data and any(len(cell.split()) > 1 for cell in cells) and len(below) < MOST_TITLE_ROWS:
        return False
    raise LayerprobeError(
        f"{name}, line {line}: cannot tell whether {' | '.join(cells)[:80]!r} names the columns. "
        "Give --header or --no-header."
    )
