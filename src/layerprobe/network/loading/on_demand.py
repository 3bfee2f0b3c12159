"""A network whose matrices stay in their checkpoint, with the values that loading it would give."""

import copy
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from layerprobe.errors import LayerprobeError, listing
from layerprobe.network.internals import (
    converted_tensors,
    file_if_any,
    loading_rules,
    safetensors_types,
    saved_tensors,
    shard_files,
)
from layerprobe.network.loading.casting import saved_precisions
from layerprobe.network.loading.deferred import DeferredWeight, named_tensors, put_tensor

_FILLER_SCALE = 0.02


def attach_checkpoint(skeleton: Any, files: "CheckpointFiles", device: torch.device) -> set[str]:
    """Give a network that was built on the meta device its weights. Returns the names that the files lack."""
    precisions = saved_precisions(skeleton, skeleton.dtype)
    saved = _SavedWeights(skeleton, files, precisions)
    outlines = skeleton.state_dict(keep_vars=True)
    if wrong := [name for name, like in outlines.items() if saved.shapes.get(name, like.shape) != like.shape]:
        raise ValueError(f"the shapes of {listing(wrong, 3)} are not those that its config gives")
    _compute_buffers(skeleton, set(outlines), device)
    keys = _keys_with_ties(outlines, saved)
    made: dict[str | int, Tensor] = {}  # so that tied weights stay tied
    for name, like in outlines.items():
        identity = keys.get(name, id(like))
        if identity not in made:
            source = saved if name in keys else _Filler(like.shape)
            made[identity] = _attached(like, precisions[name], device, source, keys.get(name, name))
        put_tensor(skeleton, name, made[identity])
    saved.forget()
    return set(outlines) - set(keys)


def _attached(like: Tensor, dtype: torch.dtype, device: torch.device, source: Any, key: str) -> Tensor:
    """Vectors are small, and are read at once."""
    if like.ndim > 1:
        return DeferredWeight.of(like, dtype, device, source, key)
    values = source.read(key).to(device, dtype, copy=True)
    return nn.Parameter(values, requires_grad=False) if isinstance(like, nn.Parameter) else values


def _keys_with_ties(outlines: dict[str, Tensor], saved: "_SavedWeights") -> dict[str, str]:
    """For each name, the saved tensor that fills it. Tied weights share one, unless they were saved unequal."""
    first_saved: dict[int, str] = {}
    for name, like in outlines.items():
        if name in saved.shapes:
            first_saved.setdefault(id(like), name)
    keys = {name: first_saved[id(like)] for name, like in outlines.items() if id(like) in first_saved}
    for name, key in keys.items():
        if name != key and name in saved.shapes and not torch.equal(saved.read(name), saved.read(key)):
            keys[name] = name
    return keys


def _compute_buffers(skeleton: Any, saved_names: set[str], device: torch.device) -> None:
    """Those that no checkpoint holds, such as rotary frequencies. Initialising what is on meta does nothing."""
    for name, outline in named_tensors(skeleton):
        if name not in saved_names:
            put_tensor(skeleton, name, torch.zeros_like(outline, device=device))
    with torch.random.fork_rng(devices=[]):
        skeleton.initialize_weights()


@dataclass(frozen=True)
class _Filler:
    """Values for a weight that the checkpoint lacks, so that a pass can show whether it is needed."""

    shape: torch.Size

    def read(self, name: str) -> Tensor:
        return _FILLER_SCALE * torch.randn(self.shape, generator=torch.Generator().manual_seed(0))

    def forget(self) -> None:
        pass


@dataclass
class _Conversion:
    """Saved tensors that transformers merges or splits as it loads them, such as a block's experts."""

    converter: Any
    first_target: str
    sources: list[tuple[str, str]] = field(default_factory=list)  # a saved name, and the pattern it matched


class _SavedWeights:
    """A checkpoint's tensors, under the names and in the shapes that the network has for them."""

    def __init__(self, skeleton: Any, files: "CheckpointFiles", precisions: dict[str, torch.dtype]) -> None:
        self._skeleton, self._files, self._precisions = skeleton, files, precisions
        self._keys: dict[str, str] = {}  # of those that are at most renamed
        self._conversions: dict[str, _Conversion] = {}
        self._converted: dict[str, Tensor] = {}  # the latest conversion's results
        self.shapes: dict[str, torch.Size] = {}
        for conversion in self._match_names():
            for name, outline in self._convert(conversion, files.outlines.__getitem__).items():
                self._conversions[name], self.shapes[name] = conversion, outline.shape

    def read(self, name: str) -> Tensor:
        if name in self._keys:
            return self._files.read(self._keys[name])
        if name not in self._converted:
            self.forget()
            self._converted = self._convert(self._conversions[name], self._files.read)
        return self._converted[name]

    def forget(self) -> None:
        self._converted = {}

    def _match_names(self) -> list[_Conversion]:
        """By transformers' own rules. Returns the conversions, and notes the tensors that need none."""
        wanted, prefix = self._skeleton.state_dict(), self._skeleton.base_model_prefix
        renamings, converters, key_order, rename = loading_rules(self._skeleton)
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        conversions: dict[str, _Conversion] = {}
        for key in sorted(self._files.outlines, key=key_order):
            name, pattern = rename(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = rename(key, [], [], prefix, wanted)
            if name in wanted and pattern is None:
                self._keys.setdefault(name, key)
                self.shapes[name] = self._files.outlines[key].shape
            elif name in wanted:
                conversion = conversions.setdefault(name, _Conversion(by_pattern[pattern], name))
                conversion.sources.append((key, pattern))
        return list(conversions.values())

    def _convert(self, conversion: _Conversion, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter, target = copy.deepcopy(conversion.converter), conversion.first_target
        sources = [
            (key, pattern, read(key).to(self._precisions[target])) for key, pattern in conversion.sources
        ]
        return converted_tensors(converter, target, sources, self._skeleton)


@dataclass
class OnlyWhole(Exception):
    """A checkpoint cannot be read a tensor at a time."""

    cause: str
    remedy: str


@dataclass(frozen=True)
class _Stretch:
    """Where a tensor lies in its file."""

    path: Path
    start: int  # bytes
    outline: Tensor  # its shape, strides and precision, without values

    def mapped(self) -> Tensor:
        like = self.outline
        if not like.numel():
            return torch.empty(like.shape, dtype=like.dtype)
        values = 1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
        raw = torch.from_numpy(np.memmap(self.path, np.uint8, "c", self.start, values * like.itemsize))
        aligned = raw.clone() if self.start % like.itemsize else raw
        return aligned.view(like.dtype).as_strided(like.shape, like.stride())


class CheckpointFiles:
    """Each tensor is mapped by itself, and only while it is in use, so what was read takes no memory.

    safetensors and torch would map its whole file, which the system refuses if that is larger than memory.
    """

    def __init__(self, name: str, revision: str | None, config: Any) -> None:
        paths = _weight_files(name, revision, config)
        self._stamps = {path: _stamp(path) for path in paths}
        self._stretches: dict[str, _Stretch] = {}
        for path in paths:
            self._stretches |= (
                _in_safetensors(path) if path.suffix == ".safetensors" else _in_torch_file(path)
            )
        self.outlines = {key: stretch.outline for key, stretch in self._stretches.items()}

    def read(self, key: str) -> Tensor:
        stretch = self._stretches[key]
        if _stamp(stretch.path) != self._stamps[stretch.path]:
            raise LayerprobeError(
                f"{stretch.path} was changed or removed while in use. Run the command again."
            )
        return stretch.mapped()


def _in_safetensors(path: Path) -> dict[str, _Stretch]:
    with safe_open(path, framework="pt", backend="pread") as checked:  # it refuses a damaged file
        keys = checked.keys()
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        first = file.tell()
    types, found = safetensors_types(), {}
    for key in keys:
        outline = torch.empty(header[key]["shape"], dtype=types[header[key]["dtype"]], device="meta")
        found[key] = _Stretch(path, first + header[key]["data_offsets"][0], outline)
    return found


def _in_torch_file(path: Path) -> dict[str, _Stretch]:
    if not zipfile.is_zipfile(path):
        raise OnlyWhole("its weights are in torch's oldest file format", "Convert them to safetensors")
    with zipfile.ZipFile(path) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise OnlyWhole("its weights are compressed", "Convert them to safetensors")
    found = {}
    for key, outline in saved_tensors(path, "meta").items():
        first = getattr(outline.untyped_storage(), "_checkpoint_offset", None)
        if first is None:
            raise OnlyWhole("torch does not say where each weight lies", "Convert them to safetensors")
        found[key] = _Stretch(path, first + int(outline.storage_offset()) * outline.itemsize, outline)
    return found


def _weight_files(name: str, revision: str | None, config: Any) -> list[Path]:
    """Downloaded if need be, and in the order of preference that transformers has."""
    usual = [whole + index for whole in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME) for index in ("", ".index.json")]
    named = getattr(config, "transformers_weights", None)
    for file_name in [named] if named else usual:
        path = file_if_any(name, file_name, revision)
        if path is not None and file_name.endswith(".json"):
            return shard_files(name, path, revision)
        if path is not None:
            return [Path(path)]
    raise OSError(f"it has no file named {SAFE_WEIGHTS_NAME} or {WEIGHTS_NAME}")


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
