"""How a grid of cells is cut, where its table begins and ends, and whether it has a header."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import islice, pairwise
from statistics import median
from typing import Any

from layerprobe.data.corpus import Split
from layerprobe.data.readers.column_names import KNOWN, name_key
from layerprobe.data.readers.splits import SPLITS
from layerprobe.data.readers.table import NumberedCells, ReadingLog, is_number, usual_width, without_padding
from layerprobe.errors import LayerprobeError, listing
from layerprobe.settings.data import ReadSettings

QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_SAMPLE_CHARACTERS = 200_000
MOST_TITLE_ROWS = 20
_SAMPLE_ROWS = 5000
_MISSING_NUMBERS = ("na", "nan", "none", "null", "inf", "infinity")
_CLASS_WORDS = "pos|neg|positive|negative|neutral|true|false|spam|ham"
_SURE_LABEL = re.compile(rf"[-+]?[01]|__label__\S+|[A-Z]+:[a-z]+|{_CLASS_WORDS}")
_LEADING_LABEL = re.compile(rf"[-+]?\d{{1,3}}(\.\d+)?|{_SURE_LABEL.pattern}|(?i:{_CLASS_WORDS})")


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
    if len(top[0]) == 1 and known_names(top[0], settings):  # one column, whose texts may hold commas
        return 0, True
    if _is_header(records[start:], name, settings):
        if not known_names(top[start], settings):
            reading_log.note(name, "the first row names the columns (`--no-header` changes that).")
        return start, True
    reading_log.note(name, "the first row is data, so columns go by position (`--header` changes that).")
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
                    f"{name}: line {line} names the columns, as `--header` says, but line {next_line} "
                    "looks like a header too. If the first is a title, leave out `--header`."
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
        return False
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
        "Give `--header` or `--no-header`."
    )


def starts_with_labels(halves: list[NumberedCells], name: str, has_header: bool) -> bool:
    """Whether these lines, each cut at its first space, are a label and a text."""
    marked = [cells for _, cells in halves if _LEADING_LABEL.fullmatch(cells[0])]
    labels = {label for label, _ in marked}
    are_capitalised = 2 * sum(text[:1].isupper() for _, text in marked) > len(marked)
    # Class numbers recur, and start from 0 or 1. The 2 of "2 dogs are here" is a word.
    could_be_codes = "0" in labels or (len(labels) < len(marked) and ("1" in labels or are_capitalised))
    if len(marked) < max(2, 0.75 * len(halves)) or ("".join(labels).isdecimal() and not could_be_codes):
        return False
    if not has_header and (
        len(labels) == 1 or not (are_capitalised or all(map(_SURE_LABEL.fullmatch, labels)))
    ):
        raise LayerprobeError(
            f"{name}: cannot tell whether {' '.join(marked[0])[:60]!r} starts with a label. "
            "Give `--delimiter space` if the lines do, or `--delimiter none` if their first word is part of the text."
        )
    for number, cells in halves:
        if not _LEADING_LABEL.fullmatch(cells[0]):
            raise LayerprobeError(
                f"{name}, line {number}: most lines start with a label, but this one starts with "
                f"{cells[0][:40]!r}. Mend it, give `--delimiter space` if that is a label, "
                "or `--delimiter none` if there are no labels."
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


def refuse_swallowed_rows(records: list[NumberedCells], name: str, delimiter: str) -> None:
    """A cell whose lines look like rows may lie between two stray quotation marks."""
    width, kind = usual_width(records), "tsv" if delimiter == "\t" else "csv"
    for at in range(width):
        # A doubled mark inside a cell shows that a program quoted it.
        column = [(line, cells[at].strip()) for line, cells in records if len(cells) == width]
        broken = [(line, cell) for line, cell in column if "\n" in cell and '"' not in cell]
        beside = {
            _shape(cell) for _, cells in records if broken for cell in cells[:at] + cells[at + 1 :] if cell
        }
        for line, cell in broken:
            lines = [_shape(text).split(delimiter) for text in cell.split("\n") if text]
            joints = [above[1:][::-1][: width - 1 - at] + below[:-1][:at] for above, below in pairwise(lines)]
            if 2 * sum(map(beside.isdisjoint, joints)) <= len(joints) or width == len(broken) == 1:
                raise LayerprobeError(
                    f"{name}, line {line}: a quoted cell runs over lines that look like rows. Mend a quotation "
                    f"mark that is never closed, or give `--format {kind}` if the cell is meant."
                )


def _shape(cell: str) -> str:
    """Ids and measurements do not recur, but their shapes do."""
    return re.sub(r"\d", "0", cell)


def data_sheets(
    tops: dict[str, list[list[str]]], name: str, settings: ReadSettings
) -> dict[Split | None, str]:
    """The titles to read, given each sheet's first rows. A cover sheet is short and has no header."""
    by_split: dict[Split | None, str] = {}
    for title in tops:
        if split := SPLITS.get(title.strip().lower()):
            by_split.setdefault(split, title)
    if len(by_split) > 1 or not tops:
        return by_split
    found = [title for title in tops if any(known_names(cells, settings) >= 2 for cells in tops[title])]
    found = found or [title for title in tops if len(tops[title]) >= MOST_TITLE_ROWS]
    if len(found) > 1:
        raise LayerprobeError(
            f"Cannot tell which of the sheets {listing(map(repr, found))} in {name} holds the data. "
            "Hide the others, or name them train, dev and test."
        )
    return {None: found[0] if found else max(tops, key=lambda title: len(tops[title]))}
