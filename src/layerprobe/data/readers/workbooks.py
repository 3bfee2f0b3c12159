"""Excel workbooks. A sheet's cells are spelt much as its CSV export would spell them."""

import datetime
import io
import re
import warnings
import zipfile
from itertools import islice
from typing import Any

from layerprobe.data.corpus import Split
from layerprobe.data.readers import decoding
from layerprobe.data.readers.grid import table_of_cells
from layerprobe.data.readers.guess.grid import MOST_TITLE_ROWS, data_sheets
from layerprobe.data.readers.table import NumberedCells, ReadingLog, Table, without_padding
from layerprobe.errors import LayerprobeError, listing
from layerprobe.settings.data import ReadSettings

MOST_CELLS = 20 * 10**6

_Place = tuple[int, int]  # a cell's row and column, from 1


def workbook_tables(
    content: bytes, name: str, settings: ReadSettings, reading_log: ReadingLog
) -> dict[Split | None, Table]:
    """The sheets named train, dev and test, or else the one that looks most like a table."""
    sheets = _sheets(content, name, settings, reading_log)
    tables = {}
    for split, (title, rows) in sheets.items():
        reading_log.note(name, f"read the sheet {title!r}{f' as the {split} set' if split else ''}.")
        tables[split] = table_of_cells(rows, f"{name}[{title}]" if split else name, settings, reading_log)
    return tables


def _sheets(
    content: bytes, name: str, settings: ReadSettings, reading_log: ReadingLog
) -> dict[Split | None, tuple[str, list[NumberedCells]]]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and validation, which are not read
            _check_size(content, name)
            chosen = _chosen_sheets(_open(content, values=True), name, settings, reading_log)
            return {
                split: (sheet.title, _rows(sheet, content, name, reading_log))
                for split, sheet in chosen.items()
            }
    except (LayerprobeError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise LayerprobeError(
            f"{name} is not a whole .xlsx workbook. Copy it again, or open it and save the sheet as CSV."
        ) from error


def _check_size(content: bytes, name: str) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > decoding.MOST_BYTES:
            raise LayerprobeError(
                f"{name} unpacks to more than {decoding.MOST_BYTES / 1e9:g} GB. Give a sample of its rows."
            )


def _open(content: bytes, *, values: bool) -> Any:
    """The workbook, with either its formulas' saved values or the formulas themselves."""
    from openpyxl import load_workbook

    book = load_workbook(io.BytesIO(content), read_only=True, data_only=values, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state a wrong size, which would cut the sheet short
    return book


def _chosen_sheets(
    book: Any, name: str, settings: ReadSettings, reading_log: ReadingLog
) -> dict[Split | None, Any]:
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    tops = {sheet.title: top for sheet in visible if (top := _first_rows(sheet))}
    chosen = data_sheets(tops, name, settings)
    if others := [repr(title) for title in tops if title not in chosen.values()]:
        reading_log.warnings.append(
            f"{name}: left out the sheets {listing(others)}. To read one, hide the others, or save it as CSV."
        )
    return {split: book[title] for split, title in chosen.items()}


def _first_rows(sheet: Any) -> list[list[str]]:
    rows = (without_padding([_as_text(cell) for cell in row]) for row in sheet.iter_rows())
    return list(islice(filter(None, rows), MOST_TITLE_ROWS))


def _rows(sheet: Any, content: bytes, name: str, reading_log: ReadingLog) -> list[NumberedCells]:
    """The rows that have something in them, all equally wide, without the empty columns at their left."""
    rows = []
    width = 0
    valueless: set[_Place] = set()
    errors = []
    for number, row in enumerate(sheet.iter_rows(), 1):
        written = [cell for cell in row if hasattr(cell, "row")]
        valueless |= {
            (cell.row, cell.column) for cell in written if cell.value is None and cell.data_type == "n"
        }
        errors += [cell.coordinate for cell in written if cell.data_type == "e"]
        if cells := without_padding([_as_text(cell) for cell in row]):
            rows.append((number, cells))
            width = max(width, len(cells))
        if width * len(rows) > MOST_CELLS:
            raise LayerprobeError(
                f"{name}: the sheet {sheet.title!r} spans more than the limit of {MOST_CELLS:,} cells. "
                "Remove stray cells far from the table, or give a sample of its rows."
            )
    if errors:
        reading_log.warnings.append(
            f"{name}: errors such as #N/A were read as empty, in {listing(errors, 5)}. Mend or clear those cells."
        )
    if valueless and (formulas := _formulas_among(valueless, content, sheet.title)):
        reading_log.warnings.append(
            f"{name}: formulas with no saved value were read as empty, in {listing(formulas, 5)}. "
            "Open the workbook in a spreadsheet program and save it again."
        )
    margin = min((next(at for at, cell in enumerate(cells) if cell.strip()) for _, cells in rows), default=0)
    return [(number, cells[margin:] + [""] * (width - len(cells))) for number, cells in rows]


def _formulas_among(places: set[_Place], content: bytes, title: str) -> list[str]:
    """A script that writes a formula does not work out its value."""
    cells = (cell for row in _open(content, values=False)[title].iter_rows() for cell in row)
    return [cell.coordinate for cell in cells if cell.data_type == "f" and (cell.row, cell.column) in places]


def _as_text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        digits = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel's own precision
        is_code = digits.isdecimal() and re.fullmatch("0+", cell.number_format)
        return digits.zfill(len(cell.number_format)) if is_code else digits
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return unescape(str(value)).replace("\r\n", "\n")
