"""A table as LaTeX source."""

from collections.abc import Iterable

from layerprobe.report import tables, wording
from layerprobe.results.record import Estimate

_ESCAPES = str.maketrans(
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


def tabular(rows: list[tables.Row]) -> str:
    """A booktabs table, with each interval in small type beside its value."""
    if not rows:
        return "% No run has finished.\n"
    textual = tables.textual(rows)
    columns = "".join("l" if heading in textual else "r" for heading in rows[0])
    header, body = _line(rows[0]), [_line(row.values()) for row in rows]
    lines = [
        r"% Needs \usepackage{booktabs}. Brackets hold 95\% intervals.",
        rf"\begin{{tabular}}{{{columns}}}",
    ]
    return "\n".join([*lines, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _line(values: Iterable[tables.TableValue]) -> str:
    return " & ".join(map(_cell, values)) + r" \\"


def _cell(cell: tables.TableValue) -> str:
    if not isinstance(cell, Estimate):
        return wording.printable(tables.cell_text(cell)).translate(_ESCAPES)
    bounds = wording.interval(cell)
    return f"${wording.number(cell.value)}$" + (rf" {{\scriptsize ${bounds}$}}" if bounds else "")
