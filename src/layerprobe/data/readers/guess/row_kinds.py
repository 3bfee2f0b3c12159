"""Rows that are more or less than they seem: labelled lines, totals, and rows inside a quotation."""

import re

from layerprobe.data.readers.cells import NumberedCells, usual_width
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import is_number, name_key, positions
from layerprobe.errors import LayerprobeError

_LEADING_LABEL = re.compile(
    r"[-+]?\d{1,3}(\.\d+)?|__label__\S+|[A-Z]+:[a-z]+|(?i:pos|neg|positive|negative|neutral|true|false|spam|ham)"
)


def starts_with_labels(halves: list[NumberedCells], name: str) -> bool:
    """Whether these lines, each cut at its first space, are a label and a text."""
    labels = [cells[0] for _, cells in halves if _LEADING_LABEL.fullmatch(cells[0])]
    numbered = len(labels) > 2 and labels == positions(len(labels))
    # A few sentences may simply begin with numbers.
    by_chance = len(set(labels)) == len(labels) < 10 and all(x.isdigit() and int(x) > 1 for x in labels)
    if numbered or by_chance or len(labels) < 0.75 * len(halves):
        return False
    for number, cells in halves:
        if not _LEADING_LABEL.fullmatch(cells[0]):
            raise LayerprobeError(
                f"{name}, line {number}: most lines start with a label, but this one starts with "
                f"{cells[0][:40]!r}. Mend it, give --delimiter space if that is a label, "
                "or --delimiter none if there are no labels."
            )
    return True


def ends_with_total(body: list[NumberedCells]) -> bool:
    """Whether the last row is a spreadsheet's sum."""
    if len(body) < 3:
        return False
    word, *rest = (cell.strip() for cell in body[-1][1])
    is_word_list = all(rest) and all(" " not in cells[0].strip() for _, cells in body)
    is_total = name_key(word) in ("total", "totals", "grandtotal") and not word.endswith(".")
    return is_total and not is_word_list and all(is_number(cell) for cell in rest if cell)


def is_senteval(body: list[NumberedCells]) -> bool:
    """Whether the rows start with SentEval's tr, va and te."""
    marked = sum(cells[0].strip() in ("tr", "va", "te") for _, cells in body)
    return usual_width(body) > 2 and 2 * marked > len(body)


def warn_of_swallowed_rows(
    records: list[NumberedCells], name: str, delimiter: str, reading_log: ReadingLog
) -> None:
    """A cell whose lines all end like rows probably lies between two stray quotation marks."""
    endings = {delimiter + cells[-1] for _, cells in records if len(cells) > 1 and 0 < len(cells[-1]) < 20}
    for line, cells in records:
        for cell in cells:
            head, broken, _ = cell.partition("\n")
            if broken and head[head.rfind(delimiter) :] in endings:
                reading_log.warnings.append(
                    f"{name}, line {line}: a quoted cell runs over lines that look like rows. "
                    "Check for a quotation mark that is never closed."
                )
                return
