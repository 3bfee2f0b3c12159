"""A table as rows of typed cells, which a page, the terminal and LaTeX each set in their own way."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from layerprobe.report.kit import wording
from layerprobe.results.record import Estimate

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
TableValue = str | bool | int | float | Estimate | None
Row = dict[str, TableValue]  # heading -> cell; the rows of a table share their headings
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "²": r"\textsuperscript{2}",
        "–": "--",
    }
    # At the start of a row these would be read as options of the line break before them.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)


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


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """In order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def latex_table(rows: list[Row]) -> str:
    """A booktabs table, with each interval in small type beside its value."""
    if not rows:
        return "% No run has finished.\n"
    words = textual(rows)
    columns = "".join("l" if heading in words else "r" for heading in rows[0])
    header, body = _latex_line(rows[0]), [_latex_line(row.values()) for row in rows]
    lines = [
        r"% Needs \usepackage{booktabs}. Brackets hold 95\% intervals.",
        rf"\begin{{tabular}}{{{columns}}}",
    ]
    return "\n".join([*lines, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _latex_line(values: Iterable[TableValue]) -> str:
    return " & ".join(map(_latex_cell, values)) + r" \\"


def _latex_cell(cell: TableValue) -> str:
    if not isinstance(cell, Estimate):
        return wording.printable(cell_text(cell)).translate(_LATEX_ESCAPES)
    bounds = wording.bounds(cell)
    return f"${wording.number(cell.value)}$" + (rf" {{\scriptsize ${bounds}$}}" if bounds else "")
