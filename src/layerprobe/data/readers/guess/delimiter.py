"""What separates a table's cells, and whether its quotation marks are quoting."""

import csv
import io
import re
from itertools import islice

from layerprobe.data.readers.cells import NumberedCells, usual_width
from layerprobe.data.readers.guess.header import MOST_TITLE_ROWS, known_names
from layerprobe.data.readers.table import is_number
from layerprobe.settings.data import ReadSettings

QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_SAMPLE_CHARACTERS = 200_000


def guess_delimiter(content: str, settings: ReadSettings, is_table: bool) -> str | None:
    """The delimiter that gives a familiar header, or else the most regular rows.

    Unless the file is known to be a table, commas need more evidence, since prose has them too.
    """
    best, best_score = None, (False, 0.5)
    for delimiter in "\t;,|":
        records = _sample(content[:_SAMPLE_CHARACTERS], delimiter)
        split_up = [record for record in records if len(record[1]) > 1]
        rows = [cells for _, cells in split_up if len(cells) == usual_width(split_up)]
        share = len(split_up if delimiter == "\t" else rows) / max(len(records), 1)
        has_header = any(
            known_names(cells, settings) >= (1 if is_table and share > 0.5 else 2)
            and all(len(cell.split()) <= 3 for cell in cells)
            for _, cells in split_up[:MOST_TITLE_ROWS]
        )
        likely = is_table or has_header or delimiter == "\t" or (share > 0.9 and _has_bare_label(rows))
        if likely and (has_header, share) > best_score:
            best, best_score = delimiter, (has_header, share + 0.05)  # the earlier one wins a near tie
    return best


def _sample(content: str, delimiter: str) -> list[NumberedCells]:
    if delimiter == "\t":  # so that a quoted cell with line breaks counts as one line
        content = re.sub(rf"(?m)(?:^|(?<=\t)){QUOTED}(?=\t|$)", "quoted", content)
        rows = (line.split("\t") for line in content.split("\n"))
    else:
        lines = io.StringIO(content[: csv.field_size_limit() - 1], newline="")
        rows = (cells for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=' "' in content))
    return list(enumerate(islice((cells for cells in rows if "".join(cells).strip()), 200)))


def _has_bare_label(rows: list[list[str]]) -> bool:
    """Whether an outer column is a recurring word or a number, with no space beside the delimiter."""
    for at, neighbour in ((0, 1), (-1, -1)):
        values = [cells[at] for cells in rows]
        bare = all(re.fullmatch(r"[\w.:+-]*\w", value) for value in values)
        bare = bare and (2 * len(set(values)) <= len(values) or all(map(is_number, values)))
        if bare and len(rows) > 2 and not any(cells[neighbour].startswith(" ") for cells in rows):
            return True
    return False


def written_with_quoting(content: str, plain: list[NumberedCells]) -> bool:
    """Whether a TSV, whose lines `plain` cuts at every tab, was quoted as CSV writers do it."""
    if '"' not in content:
        return False
    width = usual_width(plain)
    quoted_cell = re.compile(rf"(?m)(?:^|(?<=\t)) *({QUOTED}) *(?=\t|$)")
    quoted = quoted_cell.findall(content)
    if '"' in quoted_cell.sub("", content):
        return False
    if any("\n" in cell or "\t" in cell for cell in quoted):
        # Two stray marks on whole rows are not one cell that spans the rows between them.
        first = next(at for at, (_, cells) in enumerate(plain) if len(cells) == width)
        return (
            any(len(cells) != width for _, cells in plain[first:])
            or width == 1
            or '"' in "".join(cell for _, cells in plain[:first] for cell in cells)
        )
    # Writers quote every text, or those with a mark or a comma. Otherwise the marks are the text's own.
    return len(quoted) >= len(plain) - 1 > 0 or all(re.search('[",;]|^$', cell[1:-1]) for cell in quoted)
