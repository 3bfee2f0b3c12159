"""Reading states that were saved elsewhere, without loading them whole."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from layerprobe.errors import LayerprobeError

SUFFIXES = (".safetensors", ".npz")


def read_states(path: Path) -> tuple[dict[str, Any], list[int]]:
    """Every array in the file, in the natural order of their names, and the rows that `extract` skipped."""
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                return dict(archive), []
        with safetensors.safe_open(path, "pt") as file:
            skipped = json.loads((file.metadata() or {}).get("skipped_rows", "[]"))
            return {name: file.get_tensor(name) for name in sorted(file.keys(), key=_natural)}, skipped
    except (
        OSError,
        ValueError,
        TypeError,
        EOFError,
        zipfile.BadZipFile,
        safetensors.SafetensorError,
    ) as error:
        raise LayerprobeError(f"Cannot read states from {path}: {error}") from error


def _natural(name: str) -> list[Any]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
