"""States in a safetensors or npz file, with labels from the same file or from a table."""

import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from layerprobe.data.readers.formats import read_tables
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.targets.labels import is_regression, read_numbers
from layerprobe.errors import LayerprobeError, listing
from layerprobe.settings.data import ReadSettings, TargetSettings


def read_arrays(
    path: Path,
    table: Path | None,
    names: Mapping[str, str | None],
    regression: bool | None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The layers, and the `sweep_arrays` arguments that `names` points to. Every other matrix is a layer."""
    arrays, skipped = _read_file(path)
    wanted = {argument: name for argument, name in names.items() if name}
    reading = TargetSettings.of({"regression": regression, "decimal": decimal})
    columns = _table_columns(table, wanted, skipped, reading, encoding) if table else {}
    for argument, name in wanted.items():
        if not table and name not in arrays:
            raise LayerprobeError(
                f"{path.name} has no array {name!r} for the {argument}. It has {listing(arrays)}. "
                "Name one of them, or give a `--table`."
            )
        columns.setdefault(argument, arrays.get(name))
    layers = {name: array for name, array in arrays.items() if array.ndim > 1 and name not in wanted.values()}
    if not layers:
        raise LayerprobeError(f"{path.name} holds no array of rows x width to probe.")
    return layers, columns


def _read_file(path: Path) -> tuple[dict[str, Any], list[int]]:
    """Also the rows that `extract` left out."""
    try:
        if zipfile.is_zipfile(path):
            with np.load(path, allow_pickle=False) as archive:
                return dict(archive), []
        with safetensors.safe_open(path, "pt") as file:
            skipped = json.loads((file.metadata() or {}).get("skipped_rows", "[]"))
            return {name: file.get_tensor(name) for name in sorted(file.keys(), key=_natural)}, skipped
    except (OSError, ValueError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise LayerprobeError(
            f"Cannot read {path} as safetensors or as npz without pickle: {error}"
        ) from error


def _natural(name: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _table_columns(
    path: Path, wanted: Mapping[str, str], skipped: list[int], reading: TargetSettings, encoding: str | None
) -> dict[str, Any]:
    """Every row is kept, so any that the reader drops shows up as a wrong count."""
    hints = ReadSettings.of({"header": True, "format": "csv", "encoding": encoding})
    table = read_tables(path, path.name, hints, ReadingLog()).get(None)
    if table is None or not table.rows:
        raise LayerprobeError(f"{path.name} has no rows. Give one for each row of the states.")
    columns = {}
    for argument, name in wanted.items():
        is_default = argument == "labels" and name == "labels" and table.named("label")
        parts = (
            table.named("label")
            if is_default
            else [table.find(part, f"the {argument}") for part in name.split(",")]
        )
        cells = np.array(
            [[str(row.cells[part]).strip() for part in parts] for row in table.rows], dtype=object
        )
        kept = np.delete(cells, [row for row in skipped if row < len(cells)], axis=0)
        columns[argument] = (kept[:, 0] if len(parts) == 1 else kept).tolist()
        origin = "Row {} of the table".format
        if argument == "labels" and is_regression(name, kept, reading, origin, []):
            columns[argument] = np.stack(
                [read_numbers(name, cells, reading.decimal, origin) for cells in kept.T], axis=1
            )
    return columns
