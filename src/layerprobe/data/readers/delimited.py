"""Lines to records of cells: by a delimiter, with or without quoting."""

import csv
import io
import re

from layerprobe.data.readers.cells import NumberedCells
from layerprobe.data.readers.decoding import LONGEST_LINE, numbered_lines
from layerprobe.data.readers.guess.delimiter import QUOTED, written_with_quoting
from layerprobe.errors import LayerprobeError

_SPELT = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " ", "none": ""}
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


def given_delimiter(option: str) -> str:
    """The delimiter that `--delimiter` names. Empty for one text a line."""
    delimiter = _SPELT.get(option.lower(), option)
    if len(delimiter) > 1 or delimiter in ('"', "\n", "\r"):
        raise LayerprobeError(
            f"Bad value {option!r} for --delimiter: give one character, or tab, space or none."
        )
    return delimiter


def hinted_delimiter(content: str) -> str | None:
    """The delimiter that Excel's `sep=` line names."""
    return hint[1] if (hint := _EXCEL_HINT.match(content)) else None


def split_records(content: str, name: str, delimiter: str) -> list[NumberedCells]:
    """Every record that has something in it."""
    if hint := _EXCEL_HINT.match(content):
        content = content[hint.end() - 1 :]
    if delimiter != "\t":
        return _parse_quoted(content, name, delimiter)
    # Most TSV files quote nothing, and a text may open a quotation that it never closes.
    plain = [(number, line.split("\t")) for number, line in numbered_lines(content)]
    if not written_with_quoting(content, plain):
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
