"""CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from layerprobe.errors import LayerprobeError
from layerprobe.folders import atomic_file
from layerprobe.results.record import Estimate

FlatRow = dict[str, object]
_WITHOUT_INTERVAL = {"dev_score", "compression", "threshold"}
# Text that already starts with apostrophes gains one too, or reading could not undo the guard.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?")
_LONGEST_CELL = 2**31 - 1


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8 CSV. Text that would run as a formula gets a leading apostrophe; None is empty."""
    with (
        atomic_file(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_guarded, header))
        writer.writerows(map(_guarded, row) for row in rows)


def read_csv(path: Path) -> tuple[list[str], list[list[str]]]:
    """The header and rows that `write_csv` was given, as text."""
    usual_limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = ([_unguarded(cell) for cell in row] for row in csv.reader(file))
    except (OSError, ValueError, csv.Error) as error:
        raise LayerprobeError(f"{path} is missing, empty or not UTF-8 CSV ({error}).") from error
    finally:
        csv.field_size_limit(usual_limit)
    return header, rows


def _guarded(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def estimate_columns(name: str, estimate: Estimate | float | None) -> FlatRow:
    """NAME, NAME_low and NAME_high."""
    value, low, high = (
        (estimate.value, estimate.low, estimate.high)
        if isinstance(estimate, Estimate)
        else (estimate, None, None)
    )
    if name in _WITHOUT_INTERVAL:
        return {name: value}
    return {name: value, f"{name}_low": low, f"{name}_high": high}
