"""Sentences that come as separate words, and word lists or messages that were saved as strings."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from layerprobe.data.corpus import Text
from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.column_names import name_key
from layerprobe.data.readers.plain_values import WrittenNumber, plain_field
from layerprobe.data.readers.table import Row, Table, is_number
from layerprobe.errors import LayerprobeError

_OPENING = re.compile(r"""\s*\[\s*['"{]""")
# The end of an item, and any gap between it and a next item with no comma before it.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]++|[\]}])(\s++(?=[^,:\]}]))?""")


def text_of_words(forms: Sequence[str], columns: Mapping[str, Sequence[str]], origin: str) -> Text:
    """The words joined by single spaces. An empty value means that the word has none."""
    starts = accumulate((len(form) + 1 for form in forms), initial=0)
    values = {name: tuple(value.strip() or None for value in column) for name, column in columns.items()}
    return Text(
        " ".join(forms),
        origin,
        words=tuple((start, start + len(form)) for start, form in zip(starts, forms, strict=False)),
        word_columns={"form": tuple(forms)} | {k: v for k, v in values.items() if k.lower() != "form"},
    )


def per_word_columns(table: Table, words: str) -> list[str]:
    """The list columns that are meant to have one value for each word."""
    found = []
    for column in table.columns:
        lists = [(row.cells[column], row.cells[words]) for row in table.rows if row.cells[words]]
        lists = [(cell, forms) for cell, forms in lists if isinstance(cell, list)]
        if column == words or not lists or not all(_is_flat(cell) for cell, _ in lists):
            continue
        key = name_key(column)
        parallel = 2 * sum(len(cell) == len(forms) for cell, forms in lists) > len(lists)
        if parallel or key in names.LABEL or key.endswith(("tags", "labels")) or not table.has_header:
            found.append(column)
    return found


def text_of_row(row: Row, words: str, per_word: list[str]) -> Text:
    """A row's word list, checked against the lists beside it."""
    forms = row.cells[words] or []
    if not _is_flat(forms):
        raise LayerprobeError(f"{row.origin}: {words!r} must be a list of words, as in the other rows.")
    if "" in forms:
        raise LayerprobeError(f"{row.origin}: word {forms.index('') + 1} is empty. Remove it and its labels.")
    columns = {column: row.cells[column] or [""] * len(forms) for column in per_word}
    for column, cell in columns.items():
        if not isinstance(cell, list) or len(cell) != len(forms) or (row.cells[column] == [] and forms):
            count = len(row.cells[column]) if isinstance(cell, list) else 1
            raise LayerprobeError(
                f"{row.origin}: {len(forms)} words but {count} in {column!r}. "
                "Give a list with one for each word."
            )
    return text_of_words([form.strip() or form for form in forms], columns, row.origin)


def _is_flat(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(item, str) for item in cell)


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
