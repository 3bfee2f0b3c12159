"""A checkpoint's files, read one tensor at a time."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from layerprobe.errors import LayerprobeError
from layerprobe.models import internals


@dataclass
class OnlyWhole(Exception):
    """A checkpoint cannot be read a tensor at a time."""

    cause: str
    remedy: str


class CheckpointFiles:
    """A file is mapped only for as long as a tensor from it is in use, so what was read takes no memory."""

    def __init__(self, name: str, revision: str | None, config: Any) -> None:
        paths = _weight_files(name, revision, config)
        if any(path.suffix != ".safetensors" and not zipfile.is_zipfile(path) for path in paths):
            raise OnlyWhole("its weights are in torch's oldest file format", "Convert them to safetensors")
        self._stamps = {path: _stamp(path) for path in paths}
        self._paths: dict[str, Path] = {}
        self.outlines: dict[str, Tensor] = {}  # each tensor's shape and precision, without values
        for path in paths:
            outlines = _outlines(path)
            self._paths |= dict.fromkeys(outlines, path)
            self.outlines |= outlines

    def read(self, key: str) -> Tensor:
        path = self._paths[key]
        if _stamp(path) != self._stamps[path]:
            raise LayerprobeError(f"{path} was changed or removed while in use. Run the command again.")
        if path.suffix != ".safetensors":
            return internals.saved_tensors(path)[key]
        with safe_open(path, framework="pt") as file:
            return file.get_tensor(key)


def _weight_files(name: str, revision: str | None, config: Any) -> list[Path]:
    """Downloaded if need be, and in the order of preference that transformers has."""
    usual = [whole + index for whole in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME) for index in ("", ".index.json")]
    named = getattr(config, "transformers_weights", None)
    for file_name in [named] if named else usual:
        path = internals.file_if_any(name, file_name, revision)
        if path is not None and file_name.endswith(".json"):
            return internals.shard_files(name, path, revision)
        if path is not None:
            return [Path(path)]
    raise OSError(f"it has no file named {SAFE_WEIGHTS_NAME} or {WEIGHTS_NAME}")


def _outlines(path: Path) -> Mapping[str, Tensor]:
    is_safetensors = path.suffix == ".safetensors"
    tensors = internals.saved_tensors(path, "meta" if is_safetensors else "cpu")
    return {key: tensor.to("meta") for key, tensor in tensors.items()}


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
