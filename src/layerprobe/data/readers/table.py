"""Rows of named cells: what delimited files, JSON and Python objects all become first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from layerprobe.data import numerals
from layerprobe.errors import LayerprobeError, listing, suggestion

_SAMPLE_ROWS = 500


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

    def find(self, wanted: str, option: str) -> str:
        """The column that an option names, in any case or by position."""
        for column in self.columns:
            if column.lower() == wanted.strip().lower():
                return column
        if placed := at_position(self.columns, wanted):
            return placed
        if not self.columns:
            raise LayerprobeError(
                f"{self.name} is plain text, with no column {wanted!r} for {option}. "
                "If it has columns, name their separator with --delimiter."
            )
        hint = (
            suggestion(wanted, self.columns)
            if self.has_header
            else " If its first row names them, give --header."
        )
        raise LayerprobeError(f"{self.name} has no column {wanted!r} for {option}. {self.offer()}{hint}")

    def offer(self) -> str:
        """A sentence that lists the columns."""
        return f"Its columns are {listing(self.columns)}." if self.columns else "It has no columns."

    def named(self, *keys: str) -> list[str]:
        """The columns with these keys, in the order of the keys."""
        return [column for key in keys for column in self.columns if name_key(column) == key]

    def sample(self, column: str) -> list[Any]:
        """Some filled cells of a column, from all through the table."""
        cells = [row.cells[column] for row in self.rows if row.cells[column]]
        spread = cells[:: len(cells) // _SAMPLE_ROWS + 1]
        return [cell for cell in (c.strip() if isinstance(c, str) else c for c in spread) if cell]

    def holds_lists(self, column: str) -> bool:
        return any(isinstance(row.cells[column], list) for row in self.rows)


def positions(count: int) -> list[str]:
    """The names of a headerless table's columns."""
    return [str(position) for position in range(1, count + 1)]


def at_position(columns: Sequence[str], wanted: str) -> str | None:
    """The column that a number from 1 names, if any."""
    return dict(zip(positions(len(columns)), columns, strict=True)).get(wanted.strip())


def header_names(cells: list[str], origin: str) -> list[str]:
    """A header's names, with the position where a name is missing."""
    names = [" ".join(cell.split()) or str(position) for position, cell in enumerate(cells, 1)]
    seen = set()
    for name in names:
        if name.lower() in seen:
            raise LayerprobeError(
                f"{origin}: two columns are named {name!r}. Rename one, or give --no-header if this is data."
            )
        seen.add(name.lower())
    return names


def name_key(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return "".join(filter(str.isalnum, name.lower()))


def is_number(cell: str) -> bool:
    """Whether a cell as it stands in the file is a number or a percentage."""
    return numerals.is_number(cell.strip().removesuffix("%"))
