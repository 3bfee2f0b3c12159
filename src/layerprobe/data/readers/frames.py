"""pandas frames, Hugging Face datasets and Parquet files, as lists of records.

Objects are recognised by their methods, so none of those packages is imported to look at one.
"""

import json
from collections.abc import Mapping
from typing import Any

from layerprobe.data.readers.decoding import MOST_BYTES
from layerprobe.data.readers.table import header_names
from layerprobe.errors import LayerprobeError


def is_frame(source: Any) -> bool:
    """Whether this is a pandas, Polars or Arrow table, or a Dataset."""
    marks = ("itertuples", "to_dicts", "with_format", "num_columns")
    return not isinstance(source, Mapping) and any(hasattr(type(source), mark) for mark in marks)


def frame_records(frame: Any, name: str) -> list[Any]:
    """A frame's rows, with class numbers turned into their names."""
    kind = type(frame)
    if hasattr(kind, "itertuples"):
        return _pandas_records(frame, name)
    if hasattr(kind, "to_dicts"):
        return frame.to_dicts()
    if not hasattr(kind, "with_format"):
        stored = json.loads((frame.schema.metadata or {}).get(b"huggingface", "{}"))
        return _with_class_names(frame.to_pylist(), stored.get("info", {}).get("features", {}))
    if not hasattr(kind, "__len__"):
        raise LayerprobeError("A streaming dataset has no known end. Give list(dataset.take(N)) instead.")
    return _with_class_names(list(frame.with_format(None)), frame.features)


def parquet_records(content: bytes, name: str) -> list[Any]:
    """The rows of a Parquet file."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise LayerprobeError(f"Reading {name} needs pyarrow: pip install 'layerprobe[datasets]'.") from None
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        groups = (file.metadata.row_group(at) for at in range(file.num_row_groups))
        fits = sum(group.total_byte_size for group in groups) <= MOST_BYTES
        table = file.read(use_threads=False) if fits else None
    except (pa.ArrowException, OSError):
        raise LayerprobeError(
            f"{name} is not a whole Parquet file. Copy it again, or check --format."
        ) from None
    if table is None:
        raise LayerprobeError(
            f"{name} unpacks to more than {MOST_BYTES / 1e9:g} GB. Give a sample of its rows."
        )
    return frame_records(table, name)


def _pandas_records(frame: Any, name: str) -> list[Any]:
    if any(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index()
    columns = []
    for _, column in frame.items():  # noqa: PERF102, RUF100 - a frame's `values` are not its columns
        # One missing value turns a column of class numbers into floats.
        widened = column.dtype.kind == "f" and column.hasnans
        columns.append(list((column.convert_dtypes() if widened else column).array))
    rows = list(zip(*columns, strict=True))
    if list(frame.columns) == list(range(len(columns))):
        return rows
    header = header_names([str(column) for column in frame.columns], name)
    return [dict(zip(header, row, strict=True)) for row in rows]


def _class_names(feature: Any) -> list[str] | None:
    """The names of a ClassLabel, or of a list of them, as an object or as Parquet stores it."""
    if isinstance(feature, list):
        return _class_names(feature[0]) if feature else None
    fields = feature if isinstance(feature, Mapping) else getattr(feature, "__dict__", {})
    if isinstance(fields.get("names"), list):
        return fields["names"]
    return _class_names(fields["feature"]) if "feature" in fields else None


def _with_class_names(records: list[dict[str, Any]], features: Mapping[str, Any]) -> list[dict[str, Any]]:
    def named(value: Any, classes: list[str]) -> Any:
        if isinstance(value, list):
            return [named(item, classes) for item in value]
        if not isinstance(value, int) or value >= len(classes):
            return value
        return classes[value] if value >= 0 else None  # -1 marks a withheld label

    for column, feature in features.items():
        if classes := _class_names(feature):
            for record in records:
                if column in record:
                    record[column] = named(record[column], classes)
    return records
