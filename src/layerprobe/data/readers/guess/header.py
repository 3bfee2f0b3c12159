"""Where a grid of cells begins, and whether its first row names the columns."""

from collections.abc import Iterable
from itertools import islice, pairwise
from statistics import median
from typing import Any

from layerprobe.data.readers.cells import NumberedCells, usual_width, without_padding
from layerprobe.data.readers.column_names import KNOWN
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import is_number, name_key
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

MOST_TITLE_ROWS = 20
_SAMPLE_ROWS = 5000
_MISSING_NUMBERS = ("na", "nan", "none", "null", "inf", "infinity")


def known_names(cells: list[str], settings: ReadSettings) -> int:
    """How many cells are familiar column names, or ones that the options mention."""
    mentioned = [
        *settings.text,
        *settings.contrast,
        settings.split,
        settings.system,
        settings.user,
        settings.assistant,
    ]
    keys = KNOWN | {name_key(name) for name in mentioned if name and not name.isdigit()}
    return sum(name_key(cell) in keys and not cell.rstrip().endswith((".", "!", "?")) for cell in cells)


def find_start(
    records: list[NumberedCells], name: str, settings: ReadSettings, reading_log: ReadingLog
) -> tuple[int, bool]:
    """The index of the first record after any titles, and whether it is a header."""
    if settings.header is not None:
        return _start_as_told(records, settings.header, name, reading_log), settings.header
    top = [cells for _, cells in records[:MOST_TITLE_ROWS]]
    start = _first_full_row(top, usual_width(records))
    for header in (_familiar_header(records, start, settings), _header_after_notes(records, start)):
        if header is not None:
            return header, True
    if _is_header(records[start:], name, settings):
        if not known_names(top[start], settings):
            reading_log.note(name, "the first row names the columns (--no-header changes that).")
        return start, True
    reading_log.note(name, "the first row is data, so columns go by position (--header changes that).")
    are_short_data = all(_filled(cells) > 1 for cells in top[:start])
    return 0 if are_short_data else start, False


def _start_as_told(records: list[NumberedCells], has_header: bool, name: str, reading_log: ReadingLog) -> int:
    """The first row, as the option says. Only lines that cannot be that row are passed over."""
    width = usual_width(records)
    start = 0
    for (line, cells), (next_line, next_cells) in pairwise(records[:MOST_TITLE_ROWS]):
        stands_apart = next_line > line + 1
        is_too_short = len(cells) < width and (len(cells) == 1 or (has_header and stands_apart))
        # A spreadsheet pads its title with empty cells, which name no columns.
        is_padded_title = len(without_padding(cells)) == 1 < width and not known_names(cells, ReadSettings())
        if not (is_too_short or (has_header and is_padded_title)):
            if stands_apart and known_names(next_cells, ReadSettings()) >= 2 and has_header:
                reading_log.warnings.append(
                    f"{name}: line {line} names the columns, as --header says, but line {next_line} "
                    "looks like a header too. If the first is a title, leave out --header."
                )
            break
        start += 1
    return start


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _first_full_row(top: list[list[str]], width: int) -> int:
    """A title fills one cell, or fewer than the rows below. An index column's header is empty."""
    full = max(2, median(map(_filled, top)) - 1) if width > 1 else 1
    return next((at for at, cells in enumerate(top) if _filled(cells) >= full and len(cells) >= width), 0)


def _familiar_header(records: list[NumberedCells], start: int, settings: ReadSettings) -> int | None:
    """The first row of familiar names, unless what stands above it is a table already."""
    for at, (_, cells) in enumerate(records[:MOST_TITLE_ROWS]):
        if known_names(cells, settings) >= 2 and not any(map(is_number, cells)):
            below = [cells for _, cells in records[at + 1 :]]
            return at if at < start or not _fits_below(records[0][1], below) else None
    return None


def _header_after_notes(records: list[NumberedCells], start: int) -> int | None:
    """Notes above a table usually end with an empty line, and do not fit its columns."""
    for at in range(start + 1, min(len(records), MOST_TITLE_ROWS)):
        (line_above, above), (line, cells) = records[at - 1 : at + 1]
        if line > line_above + 1 and all(map(_could_be_name, cells)):
            below = [cells for _, cells in records[at + 1 : at + _SAMPLE_ROWS]]
            if _heads_numbers(cells, below) and not _fits_below(above, below):
                return at
    return None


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


def _is_header(records: list[NumberedCells], name: str, settings: ReadSettings) -> bool:
    line, first = records[0]
    below = [cells for _, cells in records[1:]]
    cells = [cell.strip() for cell in first]
    known = known_names(cells, settings)
    if len(cells) == 1:
        return bool(known)
    numbers = cells if cells[0] else cells[1:]
    if [cell for cell in cells if cell] == [str(at) for at in range(max(2, len(numbers)))]:
        return True  # pandas numbers unnamed columns from 0, after an index with no name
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
