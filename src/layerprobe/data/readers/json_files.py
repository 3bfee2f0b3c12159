"""JSON and JSON Lines, whichever the file's name says."""

import json
import re
from typing import Any

from layerprobe.data.corpus import Split
from layerprobe.data.readers.decoding import check_line_lengths
from layerprobe.data.readers.objects import object_tables, records_table
from layerprobe.data.readers.plain_values import WrittenNumber
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import Table
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

_GAP = re.compile(r"[\s,]*")


def json_tables(
    content: str, name: str, by_line: bool, settings: ReadSettings, reading_log: ReadingLog
) -> dict[Split | None, Table]:
    """A file of one value is a whole data set, unless it is named JSON Lines and holds a dict."""
    if by_line:
        check_line_lengths(content, name)
    try:
        values = _values(content, name, by_line)
        if len(values) == 1 and not (by_line and isinstance(values[0][1], dict)):
            return object_tables(values[0][1], name, settings, reading_log)
        return {None: records_table(values, name, settings)}
    except RecursionError:
        raise LayerprobeError(f"{name} is nested too deeply. Give a flat record for each text.") from None


def _values(content: str, name: str, by_line: bool) -> list[tuple[str, Any]]:
    decoder = json.JSONDecoder(
        parse_int=WrittenNumber,
        parse_float=WrittenNumber,
        parse_constant=lambda word: "" if word == "NaN" else word,
        object_pairs_hook=_without_repeats,
    )
    values: list[tuple[str, Any]] = []
    line, previous, end = 1, 0, 0
    while (start := _after_gap(content, end)) < len(content):
        line += content.count("\n", previous, start)
        previous = start
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            # An unfinished line is noticed only on the next one.
            place = line if by_line or values else error.lineno
            raise LayerprobeError(
                f"{name}, line {place}: not valid JSON ({error.msg.removesuffix(' at').lower()}). "
                "Mend the line, or give --format if the file is not JSON."
            ) from None
        except KeyError as error:
            raise LayerprobeError(
                f"{name}, line {line}: the field {error} is given twice. Keep one."
            ) from None
        values.append((f"{name}, line {line}", value))
    return values


def _after_gap(content: str, start: int) -> int:
    gap = _GAP.match(content, start)
    return gap.end() if gap else start


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise KeyError(key)
    return fields
