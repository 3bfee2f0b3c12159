"""CSV, TSV, `label<space>text` lines and plain lines, as a Table."""

from layerprobe.data.readers.cells import NumberedCells, usual_width, without_padding
from layerprobe.data.readers.decoding import numbered_lines
from layerprobe.data.readers.delimited import given_delimiter, hinted_delimiter, split_records
from layerprobe.data.readers.guess.delimiter import guess_delimiter
from layerprobe.data.readers.guess.header import find_start, known_names
from layerprobe.data.readers.guess.row_kinds import (
    ends_with_total,
    is_senteval,
    starts_with_labels,
    warn_of_swallowed_rows,
)
from layerprobe.data.readers.guess.word_columns import warn_of_word_lines
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import Row, Table, header_names, positions
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings


def read_grid(
    content: str, name: str, kind: str | None, settings: ReadSettings, reading_log: ReadingLog
) -> Table:
    """`kind` is csv, tsv or lines where the name or an option says so."""
    delimiter = _delimiter(content, kind, settings)
    if not delimiter or delimiter == " ":
        return _lines(content, name, delimiter, settings, reading_log)
    records = split_records(content, name, delimiter)
    warn_of_swallowed_rows(records, name, delimiter, reading_log)
    if settings.format is None:
        warn_of_word_lines(records, name, delimiter, reading_log)
    return table_of_cells(records, name, settings, reading_log, may_be_senteval=delimiter == "\t")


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
    if delimiter == "" or (delimiter is None and not starts_with_labels(labelled, name)):
        reading_log.note(
            name, "one text a line, with no labels (--delimiter space reads a label before each)."
        )
        body = lines[1:] if settings.header else lines
        return Table(name, [], [Row(f"{name}, line {number}", {"": line}) for number, line in body])
    for number, cells in halves:
        if cells[0].startswith("__label__") and cells[1].startswith("__label__"):
            raise LayerprobeError(f"{name}, line {number}: several labels. Keep one for each text.")
    reading_log.note(name, "each line is a label, a space and a text (--delimiter none reads whole lines).")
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
                "--delimiter names another separator, and --delimiter none reads whole lines."
            )
