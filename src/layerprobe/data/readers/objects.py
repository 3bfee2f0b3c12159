"""Lists and dicts, from Python or from JSON, as Tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from layerprobe.data.corpus import Split
from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.frames import frame_records, is_frame
from layerprobe.data.readers.guess.header import evident_header
from layerprobe.data.readers.plain_values import plain_value
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.split_names import SPLITS, split_of_file
from layerprobe.data.readers.table import Row, Table, header_names, is_number, name_key, positions
from layerprobe.errors import LayerprobeError, listing
from layerprobe.settings.data import ReadSettings

_WRAPPERS = ("data", "rows", "examples", "records", "items")


def object_tables(
    source: Any, name: str, settings: ReadSettings, reading_log: ReadingLog
) -> dict[Split | None, Table]:
    """One table, or one for each split of a dict of splits."""
    if not isinstance(source, Mapping) or not _is_by_split(source):
        return {None: _table(source, name, settings)}
    tables: dict[Split | None, Table] = {}
    for key, part in source.items():
        split = split_of_file(str(key))
        if split is None:
            reading_log.warnings.append(f"{name}: left out {key!r}, which is not train, dev or test.")
        elif split in tables:
            raise LayerprobeError(f"{name} has several {split} sets among {listing(source)}. Keep one.")
        else:
            tables[split] = _table(part, f"{name}[{key}]", settings)
    return tables


def records_table(records: Sequence[tuple[str, Any]], name: str, settings: ReadSettings) -> Table:
    """Records, each with its origin: all dicts, all strings, or all tuples."""
    values = [(origin, plain_value(record, origin)) for origin, record in records]
    kind: Any = next((type(value) for _, value in values if value != ""), str)
    values = [(origin, kind() if value == "" else value) for origin, value in values]
    for origin, value in values:
        if not isinstance(value, kind):
            shape = {dict: "a dict of fields", list: "a list or tuple", str: "a string"}[kind]
            raise LayerprobeError(f"{origin}: expected {shape}, like the first row.")
    if kind is str:
        lines = values[1:] if settings.header else values
        return Table(name, [], [Row(origin, {"": line}) for origin, line in lines])
    return _from_dicts(values, name) if kind is dict else _from_tuples(values, name, settings)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _is_by_split(source: Mapping[Any, Any]) -> bool:
    named = [split_of_file(str(key)) and _is_collection(part) for key, part in source.items()]
    if any(map(is_frame, source.values())):
        return any(split_of_file(str(key)) for key in source)
    if len(named) > 1 and all(named):
        return True
    has_split = any(str(key).lower() in SPLITS and _is_collection(part) for key, part in source.items())
    return has_split and not any(name_key(str(key)) in names.KNOWN for key in source)


def _table(source: Any, name: str, settings: ReadSettings) -> Table:
    if is_frame(source):
        source = frame_records(source, name)
    elif isinstance(source, Mapping):
        source = _mapping_records(source, name)
    elif not _is_collection(source) or isinstance(source, set | frozenset):
        raise LayerprobeError(
            f"Cannot read {name} of type {type(source).__name__}. "
            "Give a path, a list of rows, a dict of columns, a data frame or a Dataset."
        )
    elif isinstance(source, tuple) and len(source) == 2 and all(map(_is_column, source)):
        source = _mapping_records({"text": source[0], "label": source[1]}, name)
    records = [(f"{name}, row {number}", row) for number, row in enumerate(source, 1)]
    return records_table(records, name, settings)


def _is_column(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | tuple | Mapping) and len(value) > 2


def _mapping_records(source: Mapping[Any, Any], name: str) -> list[Any]:
    if any(map(is_frame, source.values())):
        raise LayerprobeError(
            f"{name} holds whole tables, under {listing(map(repr, source))}. "
            "Give one of them, or a dict of them named train, dev and test."
        )
    if isinstance(source.get("columns"), list) and isinstance(source.get("data"), list):  # pandas' "split"
        return _named_rows(source["columns"], source["data"], name)
    lists = [key for key, value in source.items() if isinstance(value, list)]
    if len(lists) == 1 and name_key(str(lists[0])) not in names.MESSAGES:
        rows = source[lists[0]]
        if lists[0] in _WRAPPERS or (rows and isinstance(rows[0], Mapping)):
            return rows
    if not all(map(_is_collection, source.values())):
        return [source]
    if all(isinstance(value, Mapping) for value in source.values()):
        inner = dict.fromkeys(key for value in source.values() for key in value)
        if any(name_key(str(key)) in names.KNOWN for key in inner):  # rows by their id
            return [{"id": key, **row} for key, row in source.items()]
        return [{column: cells.get(key) for column, cells in source.items()} for key in inner]
    columns = {key: list(value) for key, value in source.items()}
    if len({len(cells) for cells in columns.values()}) > 1:
        sizes = listing(f"{key} has {len(cells):,}" for key, cells in columns.items())
        raise LayerprobeError(
            f"The columns of {name} differ in length: {sizes}. Give one value for each row."
        )
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _named_rows(columns: list[Any], rows: list[Any], name: str) -> list[Any]:
    header = [str(column) for column in columns]
    if header == [str(at) for at in range(len(header))]:  # pandas numbers unnamed columns from 0
        return rows
    header = header_names(header, name)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list | tuple) or len(row) != len(header):
            raise LayerprobeError(f"{name}, row {number}: expected a value for each of {listing(header)}.")
    return [dict(zip(header, row, strict=True)) for row in rows]


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key.strip()}.")
        else:
            yield (prefix + key.strip()) or "unnamed", value


def _from_dicts(records: list[tuple[str, dict[str, Any]]], name: str) -> Table:
    spellings: dict[str, str] = {}
    rows = []
    for origin, record in records:
        cells = {}
        for key, value in _flattened(record):
            column = spellings.setdefault(key.lower(), key)
            if column in cells:
                raise LayerprobeError(f"{origin}: two fields are named {key!r}. Rename one.")
            cells[column] = value
        rows.append((origin, cells))
    columns = list(spellings.values())
    if not columns:
        return Table(name, [], [])
    return Table(
        name, columns, [Row(origin, {c: cells.get(c, "") for c in columns}) for origin, cells in rows]
    )


def _from_tuples(records: list[tuple[str, list[Any]]], name: str, settings: ReadSettings) -> Table:
    origin, first = records[0]
    if first and isinstance(first[0], dict):
        return _from_dicts([(origin, {"messages": items}) for origin, items in records], name)
    flat = all(isinstance(item, str) for _, items in records for item in items)
    if flat and not settings.header and not any(" " in item for _, items in records for item in items):
        widths = [len(items) for _, items in records]
        if 2 * widths.count(2) <= len(widths) and len(set(widths)) > 1:
            return _from_dicts([(origin, {"words": items}) for origin, items in records], name)
    could_name = all(isinstance(item, str) for item in first)
    has_header = settings.header
    if has_header is None:
        has_header = could_name and evident_header(first, (items for _, items in records[1:]), settings)
    elif has_header and not could_name:
        raise LayerprobeError(f"{origin}: this row holds lists, not column names. Leave out --header.")
    columns = header_names(first, origin) if has_header else positions(len(first))
    rows = []
    for origin, items in records[1:] if has_header else records:
        if len(items) != len(columns) or any(isinstance(item, dict) for item in items):
            raise LayerprobeError(
                f"{origin}: expected {len(columns)} values, such as (text, label), in every row."
            )
        rows.append(Row(origin, dict(zip(columns, items, strict=True))))
    if not columns:
        return Table(name, [], [])
    is_pair = len(columns) == 2 and not has_header
    text_first = is_pair and not all(is_number(str(row.cells["1"])) for row in rows)
    return Table(name, columns, rows, has_header, text_column="1" if text_first else None)
