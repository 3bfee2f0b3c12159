"""Data that is already numbers: tensors for a user's own module, or a transformers model's token ids.

Each input becomes a Text that carries its array as a file would. Where a column has a value for each position, the
positions stand where a text's words would.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash

from layerprobe.data.corpus import Corpus, Split, Text
from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.objects import frame_records, is_frame
from layerprobe.data.readers.plain_values import plain_value
from layerprobe.data.readers.splits import row_splits, split_of_file
from layerprobe.data.readers.table import ReadingLog, Row, Table, name_key
from layerprobe.errors import LayerprobeError, listing
from layerprobe.media.file import MediaFile
from layerprobe.passage import Span
from layerprobe.settings.data import ReadSettings

_INPUT = ("inputids", "input")
_MASK = "attentionmask"
_TEXTS = {
    *names.TEXT,
    *names.LIKELY_TEXT,
    *names.WORDS,
    *names.MESSAGES,
    *(pair[0] for pair in names.TEXT_PAIRS),
}
_MISSING = {"-100", "-100.0"}  # as torch's losses mark a position without a label


def input_tables(
    source: Any, name: str, settings: ReadSettings, is_wanted: bool
) -> dict[Split | None, Table] | None:
    """Data in memory as one table, or one for each split, whose inputs are still arrays. None if it has none.

    Data that has texts too is read for those, unless its inputs are wanted.
    """
    parts: dict[Split | None, tuple[str, Any]] = {None: (name, source)}
    if isinstance(source, Mapping) and not _input_among(source):
        parts = {split_of_file(str(key)): (f"{name}[{key}]", part) for key, part in source.items()}
        if not parts or None in parts or len(parts) < len(source):
            return None
    tables = {}
    for split, (own_name, part) in parts.items():
        columns = _columns_of(part, own_name, is_wanted)
        if not (
            column := _input_column(
                {key: cells[0] for key, cells in columns.items() if len(cells)}, settings, is_wanted
            )
        ):
            return None
        tables[split] = _table(columns, column, own_name)
    return tables


def _columns_of(source: Any, name: str, is_wanted: bool) -> dict[str, Any]:
    """Each as a sequence of cells. None are made of data that has no column of inputs."""
    if is_frame(source):
        header = getattr(source, "column_names", None) or getattr(source, "columns", ())
        source = frame_records(source, name) if _input_among(header) else []
    if isinstance(source, list | tuple) and source and isinstance(source[0], Mapping):
        if not _input_among(source[0]) or not all(isinstance(row, Mapping) for row in source):
            return {}
        source = {
            key: [row.get(key) for row in source]
            for key in dict.fromkeys(key for row in source for key in row)
        }
    if not isinstance(source, Mapping):
        is_list = isinstance(source, list) and (is_wanted or all(map(_holds_integers, source[:1])))
        source = {"input": source} if is_list or len(getattr(source, "shape", ())) else {}
    if not _input_among(source):
        return {}
    columns = {str(key): _on_the_host(cells) for key, cells in source.items()}
    if not all(
        hasattr(cells, "__len__") and not isinstance(cells, str | Mapping) for cells in columns.values()
    ):
        return {}
    return {key: cells if isinstance(cells, np.ndarray) else list(cells) for key, cells in columns.items()}


def _holds_integers(row: Any) -> bool:
    return hasattr(row, "shape") or (isinstance(row, list) and all(type(item) is int for item in row))


def _input_among(columns: Any) -> str | None:
    return next((column for key in _INPUT for column in columns if name_key(str(column)) == key), None)


def _input_column(first_row: Mapping[str, Any], settings: ReadSettings, is_wanted: bool) -> str | None:
    column = _input_among(first_row)
    if column is None or settings.text or (values := _numbers(first_row[column])) is None:
        return None
    has_text = any(name_key(other) in _TEXTS - {"input"} for other in first_row)
    is_ids = values.ndim == 1 and values.dtype.kind == "i"
    return column if is_wanted or (is_ids and not has_text) else None


def _table(columns: Mapping[str, Any], inputs: str, name: str) -> Table:
    if len({len(cells) for cells in columns.values()}) > 1:
        sizes = listing(f"{key} has {len(cells):,}" for key, cells in columns.items())
        raise LayerprobeError(
            f"The columns of {name} differ in length: {sizes}. Give one value for each row."
        )
    rows = []
    for number, cells in enumerate(zip(*columns.values(), strict=True), 1):
        origin, named = f"{name}, row {number}", zip(columns, cells, strict=True)
        rows.append(
            Row(origin, {key: cell if key == inputs else plain_value(cell, origin) for key, cell in named})
        )
    return Table(name, list(columns), rows)


def _on_the_host(values: Any) -> Any:
    """A torch tensor as an array, and anything else as it is."""
    if not hasattr(values, "detach"):
        return values
    is_narrow = values.is_floating_point() and values.element_size() < 4  # numpy has no bfloat16
    return (values.float() if is_narrow else values).detach().cpu().numpy()


def _numbers(cell: Any) -> np.ndarray | None:
    """None unless the cell is a number, or an array of them. A file's cells are lists of numerals."""
    if isinstance(cell, str):
        return None
    with suppress(ValueError, TypeError):
        values = np.asarray(_on_the_host(cell))
        if values.dtype.kind == "U":
            is_whole = np.char.isdigit(np.char.lstrip(values, "-")).all()
            values = values.astype(np.int64 if is_whole else np.float64)
        if values.dtype.kind in "iufb":
            return (
                values.astype(np.int64, copy=False)
                if values.dtype.kind in "iu" and values.ndim < 2
                else values
            )
    return None


def table_inputs(
    table: Table, settings: ReadSettings, reading_log: ReadingLog, is_wanted: bool
) -> list[Text] | None:
    """A row for each input. None if the table is not to be read for its inputs."""
    if not table.rows or not (column := _input_column(table.rows[0].cells, settings, is_wanted)):
        return None
    others = replace(table, columns=[other for other in table.columns if other != column])
    mask, id_column = next(iter(table.named(_MASK)), None), next(iter(table.named(*names.ID)), None)
    texts = []
    for row, split in zip(table.rows, row_splits(others, settings.split, reading_log), strict=True):
        values = _numbers(row.cells[column])
        if values is None or not values.size:
            raise LayerprobeError(
                f"{row.origin}: {column!r} is not an array of numbers. Mend or remove the row."
            )
        cells = {key: row.cells[key] for key in others.columns if key != mask}
        by_position = _position_columns(cells, row.origin)
        if mask:
            values, by_position = _without_padding(values, by_position, row.cells[mask], row.origin)
        file = MediaFile(row.origin, "input", digest=_digest(values), values=values)
        text = Text(
            " ".join(map(str, values.tolist())) if file.is_ids else row.origin,
            row.origin,
            str(cells[id_column]) if id_column else "",
            word_columns=by_position,
            columns={
                key: cell.strip() if isinstance(cell, str) else json.dumps(cell)
                for key, cell in cells.items()
                if key not in by_position
            },
            split=split,
            header=tuple(table.columns),
            file=file,
        )
        texts.append(_with_positions(text, len(next(iter(by_position.values())))) if by_position else text)
    return texts


def _position_columns(cells: Mapping[str, Any], origin: str) -> dict[str, tuple[str | None, ...]]:
    lists = {key: cell for key, cell in cells.items() if isinstance(cell, list) and cell}
    for key, cell in lists.items():
        if not all(isinstance(item, str) for item in cell):
            raise LayerprobeError(
                f"{origin}: {key!r} has several values at each position. Make each of them a column of its own, "
                "shaped [rows, positions], or leave it out."
            )
    if len({len(cell) for cell in lists.values()}) > 1:
        raise LayerprobeError(
            f"{origin}: the columns that have a value for each position differ in length: "
            f"{listing(f'{key} has {len(cell):,}' for key, cell in lists.items())}. Leave out those that do not fit."
        )
    return {key: tuple(None if item in _MISSING else item for item in cell) for key, cell in lists.items()}


def _without_padding(
    values: np.ndarray, by_position: dict[str, tuple[str | None, ...]], mask: Any, origin: str
) -> tuple[np.ndarray, dict[str, tuple[str | None, ...]]]:
    marks = [{"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0}.get(str(mark)) for mark in mask]
    if None in marks or not any(marks) or (len(marks),) != values.shape[:1]:
        raise LayerprobeError(
            f"{origin}: an attention_mask has a 1 for each real position along the input's first axis, and a 0 for "
            f"padding. This one does not fit an input of {values.shape}, or leaves none of it."
        )
    kept = np.flatnonzero(np.array(marks))
    # Values that were given without padding are already in step.
    return values[kept], {
        key: tuple(cells[at] for at in kept) if len(cells) == len(marks) else cells
        for key, cells in by_position.items()
    }


def _digest(values: np.ndarray) -> str:
    """The same in any precision, so that a copy is known as one."""
    plain = (values + 0.0).astype(np.float32) if values.dtype.kind == "f" else values.astype(np.int64)
    return xxhash.xxh3_128_hexdigest(repr(values.shape).encode() + plain.tobytes())


def with_positions_counted(corpus: Corpus, counts: Sequence[int]) -> Corpus:
    """For inputs that have no column to show how many positions they have."""
    pairs = zip(corpus.texts, counts, strict=True)
    return replace(
        corpus, texts=tuple(text if text.words else _with_positions(text, count) for text, count in pairs)
    )


def _with_positions(text: Text, count: int) -> Text:
    """A position goes by its token id if it has one, and otherwise by its number."""
    assert text.file
    if text.file.is_ids and len(text.file.values) == count:
        return replace(text, words=_spans_of(text.text))
    numbers = " ".join(f"#{position}" for position in range(count))
    return replace(text, text=numbers, words=_spans_of(numbers))


@lru_cache(maxsize=256)
def _spans_of(spaced: str) -> tuple[Span, ...]:
    lengths = [len(word) for word in spaced.split()]
    ends = accumulate(length + 1 for length in lengths)
    return tuple((end - 1 - length, end - 1) for length, end in zip(lengths, ends, strict=True))
