"""CSV, TSV, `label<space>text` lines and plain lines, as a Table."""

import re

from layerprobe.data.readers.decoding import numbered_lines
from layerprobe.data.readers.delimited import given_delimiter, guess_delimiter, split_records
from layerprobe.data.readers.guess.header import Record, find_start, known_names, usual_width
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import Row, Table, header_names, is_number, name_key, positions
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

_LEADING_LABEL = re.compile(
    r"[-+]?\d{1,3}(\.\d+)?|__label__\S+|[A-Z]+:[a-z]+|(?i:pos|neg|positive|negative|neutral|true|false|spam|ham)"
)


def read_grid(
    content: str, name: str, kind: str | None, settings: ReadSettings, reading_log: ReadingLog
) -> Table:
    """`kind` is csv, tsv or lines where the name or an option says so."""
    delimiter = given_delimiter(content, settings)
    if delimiter is None and settings.format == "tsv":
        delimiter = "\t"
    if delimiter is None and kind != "lines":
        delimiter = guess_delimiter(content, settings, is_table=kind is not None)
    if delimiter is None and kind in ("csv", "tsv"):
        delimiter = "," if kind == "csv" else "\t"
    if delimiter in (None, "", " "):
        return _lines(content, name, delimiter, settings, reading_log)
    records = split_records(content, name, str(delimiter))
    if not records:
        return Table(name, [], [])
    _warn_of_swallowed_rows(records, name, str(delimiter), reading_log)
    start, has_header = find_start(records, name, settings, reading_log)
    return _table(records, start, has_header, str(delimiter), name, reading_log)


def _lines(
    content: str, name: str, delimiter: str | None, settings: ReadSettings, reading_log: ReadingLog
) -> Table:
    lines = numbered_lines(content)
    halves = [(number, [*line.split(None, 1), ""][:2]) for number, line in lines]
    has_header = settings.header
    if has_header is None:
        has_header = known_names(halves[0][1], settings) == 2
    if delimiter == "" or (delimiter is None and not _starts_with_labels(halves[has_header:], name)):
        reading_log.note(
            name, "one text a line, with no labels (--delimiter space reads a label before each)."
        )
        return Table(
            name, [], [Row(f"{name}, line {n}", {"": line}) for n, line in lines[bool(settings.header) :]]
        )
    for number, cells in halves:
        if cells[0].startswith("__label__") and cells[1].startswith("__label__"):
            raise LayerprobeError(f"{name}, line {number}: several labels. Keep one for each text.")
    reading_log.note(name, "each line is a label, a space and a text (--delimiter none reads whole lines).")
    columns = header_names(halves[0][1], f"{name}, line {halves[0][0]}") if has_header else positions(2)
    rows = [
        Row(f"{name}, line {n}", dict(zip(columns, cells, strict=True))) for n, cells in halves[has_header:]
    ]
    return Table(name, columns, rows, has_header, text_column=None if has_header else "2")


def _starts_with_labels(halves: list[Record], name: str) -> bool:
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


def _table(
    records: list[Record], start: int, has_header: bool, delimiter: str, name: str, reading_log: ReadingLog
) -> Table:
    if start:
        reading_log.dropped["title rows"] += start
        reading_log.note(
            name, f"the table starts at line {records[start][0]}; what is above was taken for a title."
        )
    line, first = records[start]
    body = records[start + has_header :]
    if has_header:
        repeats = sum(cells == first for _, cells in body)
        if repeats and len(first) > 1:
            reading_log.dropped["repeated header rows"] += repeats
            body = [record for record in body if record[1] != first]
    elif delimiter == "\t" and _is_senteval(body):
        body = _senteval(body)
    if _ends_with_total(body):
        reading_log.dropped["total row"] += 1
        reading_log.note(name, f"line {body.pop()[0]} was taken for a spreadsheet's total and left out.")
    width = len(first) if has_header else usual_width(body)
    # Spreadsheets pad rows with empty columns.
    while width > 1 and not any(
        "".join(cells[width - 1 : width]).strip() for cells in (first, *(c for _, c in body))
    ):
        width -= 1
    columns = header_names(first[:width], f"{name}, line {line}") if has_header else positions(width)
    _check_widths(body, width, name)
    rows = [Row(f"{name}, line {n}", dict(zip(columns, cells, strict=False))) for n, cells in body]
    return Table(name, columns, rows, has_header)


def _ends_with_total(body: list[Record]) -> bool:
    if len(body) < 3:
        return False
    word, *rest = (cell.strip() for cell in body[-1][1])
    is_word_list = all(rest) and all(" " not in cells[0].strip() for _, cells in body)
    is_total = name_key(word) in ("total", "totals", "grandtotal") and not word.endswith(".")
    return is_total and not is_word_list and all(is_number(cell) for cell in rest if cell)


def _is_senteval(body: list[Record]) -> bool:
    marked = sum(cells[0].strip() in ("tr", "va", "te") for _, cells in body)
    return usual_width(body) > 2 and 2 * marked > len(body)


def _senteval(body: list[Record]) -> list[Record]:
    """SentEval rows may have any number of fields between the label and the sentence."""
    trimmed = [
        (line, cells[: max(at for at, cell in enumerate(cells) if cell.strip()) + 1]) for line, cells in body
    ]
    if min(len(cells) for _, cells in body) == max(len(cells) for _, cells in body):
        return body
    width = max(len(cells) for _, cells in trimmed)
    return [
        (line, [*cells[:-1], *[""] * (width - len(cells)), cells[-1]] if len(cells) > 2 else cells)
        for line, cells in trimmed
    ]


def _check_widths(body: list[Record], width: int, name: str) -> None:
    for line, cells in body:
        if "".join(cells[width:]).strip() or len(cells) < width:
            raise LayerprobeError(
                f"{name}, line {line}: the table has {width} columns, but this row has {len(cells)}. "
                "Give every row all its cells, even empty ones, "
                "and quote a text that holds the delimiter or a line break. "
                "--delimiter names another separator, and --format lines reads whole lines."
            )


def _warn_of_swallowed_rows(
    records: list[Record], name: str, delimiter: str, reading_log: ReadingLog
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
