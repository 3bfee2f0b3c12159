"""The rows and named cells that every kind of table becomes first, and the lines that they are cut from."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layerprobe.data import numerals
from layerprobe.data.readers.column_names import at_position, name_key
from layerprobe.errors import LayerprobeError, listing, suggestion

_SAMPLE_ROWS = 500
NumberedCells = tuple[int, list[str]]
"""A line's number, from 1, and its cells."""


class Row(NamedTuple):
    """A cell is a string, or a list for words and messages. Every row has every column."""

    origin: str
    cells: dict[str, Any]


@dataclass(frozen=True)
class Table:
    """With no header, the columns are named "1", "2", and so on."""

    name: str
    columns: list[str]
    rows: list[Row]
    has_header: bool = True
    text_column: str | None = None  # where the format itself settles it
    answers: str | None = None  # a column of answers, each of which has been given a row of its own

    def get(self, wanted: str) -> str | None:
        """The column of this name, in any case."""
        return next((column for column in self.columns if column.lower() == wanted.strip().lower()), None)

    def find(self, wanted: str, option: str) -> str:
        """The column that an option names, in any case or by position."""
        if column := self.get(wanted) or at_position(self.columns, wanted):
            return column
        if not self.columns:
            raise LayerprobeError(
                f"{self.name} is plain text, with no column {wanted!r} for {option}. "
                "If it has columns, name their separator with `--delimiter`."
            )
        hint = (
            suggestion(wanted, self.columns)
            if self.has_header
            else " If its first row names them, give `--header`."
        )
        raise LayerprobeError(f"{self.name} has no column {wanted!r} for {option}. {self.offer()}{hint}")

    def offer(self) -> str:
        """A sentence that lists the columns."""
        return f"Its columns are {listing(self.columns)}." if self.columns else "It has no columns."

    def named(self, *keys: str) -> list[str]:
        """The columns with these keys, in the order of the keys."""
        return [column for key in keys for column in self.columns if name_key(column) == key]

    def sample(self, column: str, most: int = _SAMPLE_ROWS) -> list[Any]:
        """Some filled cells of a column, from all through the table."""
        cells = [row.cells[column] for row in self.rows if row.cells[column]]
        spread = cells[:: len(cells) // most + 1]
        return [cell for cell in (c.strip() if isinstance(c, str) else c for c in spread) if cell]

    def holds_text(self, column: str) -> bool:
        """Whether some cell is filled with more than a number."""
        return not all(is_number(str(cell)) for cell in self.sample(column))

    def holds_records(self, column: str) -> bool:
        return any(isinstance(cell, list) and isinstance(cell[0], dict) for cell in self.sample(column))

    def holds_lists(self, column: str) -> bool:
        return any(isinstance(row.cells[column], list) for row in self.rows)


def is_number(cell: str) -> bool:
    """Whether a cell as it stands in the file is a number or a percentage."""
    return numerals.is_number(cell.strip().removesuffix("%"))


def usual_width(lines: list[NumberedCells]) -> int:
    """The commonest number of cells; the larger on a tie."""
    widths = Counter(len(cells) for _, cells in lines)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def without_padding(cells: list[str]) -> list[str]:
    """The cells up to the last one that is filled."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


@dataclass
class ReadingLog:
    """Becomes a Corpus's notes, warnings and counts of dropped rows."""

    notes: dict[str, list[str]] = field(default_factory=dict)  # choice -> the files it was made for
    warnings: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    empty_rows: list[str] = field(default_factory=list)  # the origins of those dropped for lack of a text
    names_files: bool = False  # a table was read for its text, and names an image or a clip in each row too

    def note(self, name: str, choice: str) -> None:
        """Record a choice made for one file."""
        self.notes.setdefault(choice, []).append(name)

    def worded_notes(self) -> tuple[str, ...]:
        """Each choice once, however many files share it."""
        return tuple(
            f"{', '.join(names) if len(names) <= 3 else f'{len(names)} files'}: {choice}"
            for choice, names in self.notes.items()
        )
