"""CSV, TSV, `label<space>text` lines and plain lines, as a Table."""

import csv
import io
import re

from layerprobe.data.readers.column_names import header_names, positions
from layerprobe.data.readers.decoding import LONGEST_LINE, numbered_lines
from layerprobe.data.readers.guess.grid import (
    QUOTED,
    ends_with_total,
    find_start,
    guess_delimiter,
    is_senteval,
    known_names,
    refuse_swallowed_rows,
    starts_with_labels,
    written_with_quoting,
)
from layerprobe.data.readers.guess.word_lines import refuse_word_rows
from layerprobe.data.readers.table import NumberedCells, ReadingLog, Row, Table, usual_width, without_padding
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

_SPELT = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " ", "none": ""}
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


def read_grid(
    content: str, name: str, kind: str | None, settings: ReadSettings, reading_log: ReadingLog
) -> Table:
    """`kind` is csv, tsv or lines where the name or an option says so."""
    delimiter = _delimiter(content, kind, settings)
    if not delimiter or delimiter == " ":
        return _lines(content, name, delimiter, settings, reading_log)
    every = _split_records(content, name, delimiter)
    records = [record for record in every if without_padding(record[1])]
    if settings.format is None:
        refuse_swallowed_rows(records, name, delimiter)
        refuse_word_rows(records, name, delimiter)
    table = table_of_cells(records, name, settings, reading_log, may_be_senteval=delimiter == "\t")
    if table.rows:  # empty cells amid the table may be a row of missing values, and so is a lone ""
        first, last = records[-len(table.rows) - table.has_header][0], records[-1][0]
        empty = (
            n for n, cells in every if not without_padding(cells) and (first < n < last or cells == [""])
        )
        reading_log.empty_rows += [f"{name}, line {number}" for number in empty]
    return table


def _delimiter(content: str, kind: str | None, settings: ReadSettings) -> str | None:
    if settings.delimiter is not None:
        return given_delimiter(settings.delimiter)
    if settings.format in ("tsv", "lines"):
        return "\t" if settings.format == "tsv" else None
    found = hinted_delimiter(content) or guess_delimiter(content, settings, is_table=kind is not None)
    return found or {"csv": ",", "tsv": "\t"}.get(kind or "")


def _lines(
    content: str, name: str, delimiter: str | None, settings: ReadSettings, reading_log: ReadingLog
) -> Table:
    lines = numbered_lines(content)
    halves = [(number, [*line.split(None, 1), ""][:2]) for number, line in lines]
    has_header = settings.header
    if has_header is None:
        has_header = known_names(halves[0][1], settings) == 2
    labelled = halves[1:] if has_header else halves
    if delimiter == "" or (delimiter is None and not starts_with_labels(labelled, name, has_header)):
        reading_log.note(
            name, "one text a line, with no labels (`--delimiter space` reads a label before each)."
        )
        body = lines[1:] if settings.header else lines
        return Table(name, [], [Row(f"{name}, line {number}", {"": line}) for number, line in body])
    for number, cells in halves:
        if cells[0].startswith("__label__") and cells[1].startswith("__label__"):
            raise LayerprobeError(f"{name}, line {number}: several labels. Keep one for each text.")
    reading_log.note(name, "each line is a label, a space and a text (`--delimiter none` reads whole lines).")
    columns = header_names(halves[0][1], f"{name}, line {halves[0][0]}") if has_header else positions(2)
    rows = [Row(f"{name}, line {n}", dict(zip(columns, cells, strict=True))) for n, cells in labelled]
    return Table(name, columns, rows, has_header, text_column=None if has_header else "2")


def table_of_cells(
    records: list[NumberedCells],
    name: str,
    settings: ReadSettings,
    reading_log: ReadingLog,
    *,
    may_be_senteval: bool = False,
) -> Table:
    """The table among a file's or a sheet's rows, without titles, repeated headers or a total."""
    if not records:
        return Table(name, [], [])
    start, has_header = find_start(records, name, settings, reading_log)
    if start:
        reading_log.dropped["title rows"] += start
        reading_log.note(
            name, f"the table starts at line {records[start][0]}; what is above was taken for a title."
        )
    line, first = records[start]
    body = records[start + 1 :] if has_header else records[start:]
    if has_header:
        repeats = sum(cells == first for _, cells in body)
        if repeats and len(first) > 1:
            reading_log.dropped["repeated header rows"] += repeats
            body = [record for record in body if record[1] != first]
    elif may_be_senteval and is_senteval(body):
        body = _senteval(body)
    if ends_with_total(body):
        reading_log.dropped["total row"] += 1
        reading_log.note(name, f"line {body.pop()[0]} was taken for a spreadsheet's total and left out.")
    width = len(first) if has_header else usual_width(body)
    # Spreadsheets pad rows with empty columns.
    width = max(len(without_padding(cells[:width])) for _, cells in (records[start], *body)) or 1
    columns = header_names(first[:width], f"{name}, line {line}") if has_header else positions(width)
    _check_widths(body, width, name)
    rows = [Row(f"{name}, line {n}", dict(zip(columns, cells, strict=False))) for n, cells in body]
    return Table(name, columns, rows, has_header)


def _senteval(body: list[NumberedCells]) -> list[NumberedCells]:
    """SentEval rows may have any number of fields between the label and the sentence."""
    trimmed = [(line, without_padding(cells)) for line, cells in body]
    if min(len(cells) for _, cells in body) == max(len(cells) for _, cells in body):
        return body
    width = max(len(cells) for _, cells in trimmed)
    return [
        (line, [*cells[:-1], *[""] * (width - len(cells)), cells[-1]] if len(cells) > 2 else cells)
        for line, cells in trimmed
    ]


def _check_widths(body: list[NumberedCells], width: int, name: str) -> None:
    for line, cells in body:
        if "".join(cells[width:]).strip() or len(cells) < width:
            raise LayerprobeError(
                f"{name}, line {line}: the table has {width} columns, but this row has {len(cells)}. "
                "Give every row all its cells, even empty ones, "
                "and quote a text that holds the delimiter or a line break. "
                "`--delimiter` names another separator, and `--delimiter none` reads whole lines."
            )


def given_delimiter(option: str) -> str:
    """The delimiter that `--delimiter` names. Empty for one text a line."""
    delimiter = _SPELT.get(option.lower(), option)
    if len(delimiter) > 1 or delimiter in ('"', "\n", "\r"):
        raise LayerprobeError(
            f"Bad value {option!r} for `--delimiter`: give one character, or tab, space or none."
        )
    return delimiter


def hinted_delimiter(content: str) -> str | None:
    """The delimiter that Excel's `sep=` line names."""
    return hint[1] if (hint := _EXCEL_HINT.match(content)) else None


def _split_records(content: str, name: str, delimiter: str) -> list[NumberedCells]:
    """Every record but the blank lines."""
    if hint := _EXCEL_HINT.match(content):
        content = content[hint.end() - 1 :]
    if delimiter != "\t":
        return _parse_quoted(content, name, delimiter)
    # Most TSV files quote nothing, and a text may open a quotation that it never closes.
    plain = [(n, line.split("\t")) for n, line in enumerate(content.split("\n"), 1) if line.strip(" ")]
    if not written_with_quoting(content, [record for record in plain if without_padding(record[1])]):
        return plain
    try:
        return _parse_quoted(content, name, delimiter)
    except LayerprobeError:
        return plain


def _parse_quoted(content: str, name: str, delimiter: str) -> list[NumberedCells]:
    if ' "' in content or '" ' in content:
        edge = re.escape(delimiter)
        content = re.sub(rf"(?m)(?:^|(?<={edge})) *+({QUOTED}) *+(?={edge}|$)", r"\1", content)
    reader = csv.reader(io.StringIO(content, newline="\n"), delimiter=delimiter, strict=True)
    records = []
    line = 1
    usual_limit = csv.field_size_limit(LONGEST_LINE)
    try:
        for cells in reader:
            if cells:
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
