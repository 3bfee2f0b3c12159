"""Text and tables as rich renderables that fit 80 columns."""

import textwrap
from collections.abc import Container, Iterable

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from layerprobe.report.kit import wording
from layerprobe.report.kit.tables import Row, TableValue, cell_text, textual
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result


def plain(text: str, style: str = "") -> Text:
    """Users' text, with no markup read and no control character passed on."""
    return Text(wording.printable(text, keep="\n"), style=style)


def empty_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def table(
    rows: list[Row], intervals: Container[str] = (), chosen: str | None = None, star_column: int = 0
) -> RenderableType:
    """Only the columns named in `intervals` show them. The row that starts with `chosen` is starred."""
    if not rows:
        return Group()
    drawn = empty_table()
    words = textual(rows)
    for heading in rows[0]:
        if heading in words:
            drawn.add_column(plain(heading), overflow="fold")
        else:
            wrapped = textwrap.fill(heading, 20 if heading in intervals else 9, break_long_words=False)
            drawn.add_column(plain(wrapped), justify="right", no_wrap=True)
    for row in rows:
        texts = [_text(value, with_interval=heading in intervals) for heading, value in row.items()]
        starred = chosen is not None and next(iter(row.values())) == chosen
        if starred and star_column:
            texts[star_column] = Text("* ") + texts[star_column]  # in front, so that the digits stay in line
        elif starred:
            texts[0].append(" *")
        drawn.add_row(*texts, style="bold" if starred else None)
    return drawn


def _text(value: TableValue, with_interval: bool) -> Text:
    text = plain(cell_text(value))
    if with_interval and isinstance(value, Estimate) and wording.bounds(value):
        text.append(f" {wording.bounds(value)}", "dim")
    return text


def only(rows: list[Row], headings: list[str]) -> list[Row]:
    return [{heading: row[heading] for heading in headings if heading in row} for row in rows]


def lines(texts: Iterable[str | None]) -> Text:
    return plain("\n".join(text for text in texts if text))


def spaced(*parts: RenderableType | None) -> Group:
    """The parts that have something to show, with a blank line between."""
    shown: list[RenderableType] = []
    for part in parts:
        if not part or (isinstance(part, Group) and not part.renderables):
            continue
        if shown:
            shown.append(Text())
        shown.append(part)
    return Group(*shown)


def keyed(shown: RenderableType, key: str, *more: RenderableType) -> Group:
    """With a dim line beneath it that says how to read it."""
    return Group(shown, plain(key.strip(), "dim"), *more)


def run_heading(result: Result, about: str) -> Text:
    return plain(wording.title(result), "bold") + plain(f"\n{result.data.name}: {about}", "not bold")
