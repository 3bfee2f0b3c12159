"""Sentences that come as separate words."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from layerprobe.data.corpus import Text
from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.table import Row, Table, name_key
from layerprobe.errors import LayerprobeError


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
