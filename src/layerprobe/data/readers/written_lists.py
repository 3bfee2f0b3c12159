"""Word lists and messages that were saved as strings, such as `['a', 'b']`."""

import ast
import json
import re
from typing import Any

from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.plain_values import WrittenNumber, plain_field
from layerprobe.data.readers.table import Table, is_number
from layerprobe.errors import LayerprobeError

_OPENING = re.compile(r"""\s*\[\s*['"{]""")
# The end of an item, and any gap between it and a next item with no comma before it.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]++|[\]}])(\s++(?=[^,:\]}]))?""")


def read_lists(table: Table) -> None:
    """Parse the columns that mostly hold lists. A broken cell stays a string, to be refused if it is used."""
    texts = {table.text_column, *table.named(*names.TEXT, *names.LIKELY_TEXT)}
    for column in table.columns:
        sample = [_parsed(cell) for cell in table.sample(column)]
        lists = [cell for cell in sample if isinstance(cell, list)]
        if 2 * len(lists) <= len(sample):
            continue
        if column in texts and all(is_number(str(item)) for items in lists for item in items):
            continue  # a text such as [3, 1, 2]
        for row in table.rows:
            if isinstance(cell := row.cells[column], str):
                row.cells[column] = plain_field(column, _parsed(cell), row.origin) if cell.strip() else ""


def refuse_unread_lists(table: Table, column: str) -> None:
    """Keep the model from reading brackets and quotation marks as if they were the text."""
    is_named = column in table.named(*names.WORDS, *names.MESSAGES)

    def is_list(cell: str) -> bool:
        return bool(_OPENING.match(cell)) or (is_named and cell.strip()[:1] + cell.strip()[-1:] == "[]")

    sample = table.sample(column)
    if 2 * sum(map(is_list, sample)) > len(sample):
        cells = ((row.origin, row.cells[column]) for row in table.rows)
        origin = next((at for at, cell in cells if is_list(cell) and _parsed(cell) is cell), table.name)
        raise LayerprobeError(
            f"{origin}: {column!r} looks like a list but cannot be read as one. "
            'Write it whole, like ["a", "b"], or save the table as JSON Lines.'
        )


def _parsed(cell: Any) -> Any:
    """The list that a cell spells in JSON, Python or NumPy, or else the cell."""
    if not isinstance(cell, str) or not cell.lstrip().startswith("["):
        return cell
    for parse in (_json, _python):
        try:
            return items if isinstance(items := parse(cell.strip()), list) else cell
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


def _json(cell: str) -> Any:
    return json.loads(cell, parse_float=WrittenNumber)


def _python(cell: str) -> Any:
    def with_comma(match: re.Match[str]) -> str:
        if match[1] == "...":
            raise ValueError("NumPy left out the middle of a long list")
        return ("None" if match[1] == "nan" else match[1]) + ("," if match[2] else "")

    # NumPy writes no commas, and Python would join its words into one.
    return ast.literal_eval(_ITEM.sub(with_comma, cell))
