"""Lines to records of cells: the delimiter, and what quotation marks mean."""

import csv
import io
import re
from itertools import islice

from layerprobe.data.readers.decoding import LONGEST_LINE, numbered_lines
from layerprobe.data.readers.guess.header import MOST_TITLE_ROWS, Record, known_names, usual_width
from layerprobe.data.readers.table import is_number
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

_SPELT = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " ", "none": ""}
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_SAMPLE_CHARACTERS = 200_000


def given_delimiter(content: str, settings: ReadSettings) -> str | None:
    """The delimiter that `--delimiter` or Excel's `sep=` line names. Empty for one text a line."""
    if settings.delimiter is None:
        return hint[1] if (hint := _EXCEL_HINT.match(content)) else None
    delimiter = _SPELT.get(settings.delimiter.lower(), settings.delimiter)
    if len(delimiter) > 1 or delimiter in ('"', "\n", "\r"):
        raise LayerprobeError(
            f"Bad value {settings.delimiter!r} for --delimiter: give one character, or tab, space or none."
        )
    return delimiter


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


def split_records(content: str, name: str, delimiter: str) -> list[Record]:
    """Every record that has something in it."""
    if hint := _EXCEL_HINT.match(content):
        content = content[hint.end() - 1 :]
    if delimiter != "\t":
        return _parse_quoted(content, name, delimiter)
    # Most TSV files quote nothing, and a text may open a quotation that it never closes.
    plain = [(number, line.split("\t")) for number, line in numbered_lines(content)]
    if not _written_with_quoting(content, plain):
        return plain
    try:
        return _parse_quoted(content, name, delimiter)
    except LayerprobeError:
        return plain


def _sample(content: str, delimiter: str) -> list[Record]:
    if delimiter == "\t":  # so that a quoted cell with line breaks counts as one line
        content = re.sub(rf"(?m)(?:^|(?<=\t)){_QUOTED}(?=\t|$)", "quoted", content)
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


def _written_with_quoting(content: str, plain: list[Record]) -> bool:
    if '"' not in content:
        return False
    width = usual_width(plain)
    quoted_cell = re.compile(rf"(?m)(?:^|(?<=\t)) *({_QUOTED}) *(?=\t|$)")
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


def _parse_quoted(content: str, name: str, delimiter: str) -> list[Record]:
    if ' "' in content or '" ' in content:
        edge = re.escape(delimiter)
        content = re.sub(rf"(?m)(?:^|(?<={edge})) *+({_QUOTED}) *+(?={edge}|$)", r"\1", content)
    reader = csv.reader(io.StringIO(content, newline="\n"), delimiter=delimiter, strict=True)
    records = []
    line = 1
    usual_limit = csv.field_size_limit(LONGEST_LINE)
    try:
        for cells in reader:
            if "".join(cells).strip():
                records.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        cause = "a carriage return" if "new-line" in str(error) else "a quotation mark"
        raise LayerprobeError(
            f"{name}, line {line}: {cause} breaks the row. Put the whole cell in quotation marks "
            'and double those inside it (""), or save the file with tabs.'
        ) from None
    finally:
        csv.field_size_limit(usual_limit)
    return records
