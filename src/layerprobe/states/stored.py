"""Hidden states by site, read from the store on demand.

A layer's heads share a file, one head after another, so that reading a head touches no other's pages.
"""

import json
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from layerprobe.errors import LayerprobeError, listing
from layerprobe.folders import PARTIAL_SUFFIX, atomic_file, output_file
from layerprobe.network.layout import whole_of
from layerprobe.site import Site
from layerprobe.states.store import Lease, write_failure

_ROWS_PER_WRITE = 16_384
_SAFETENSORS_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}

_CHECKSUM_BYTES = 8
_ABANDONED_AFTER = 3600  # seconds


@dataclass(frozen=True)
class Shards:
    """Holds paths and sizes but no states, so it is cheap to send to a worker.

    A file holds a whole site, as `whole_of` gives it.
    """

    folder: Path
    sizes: tuple[int, ...]  # rows in each shard
    widths: Mapping[Site, int]  # of each whole site
    dtype: str
    heads: Mapping[Site, int] = field(default_factory=dict)  # how many, at each whole site that has heads

    def width(self, site: Site) -> int:
        """Of one head, where there are heads."""
        whole = whole_of(site)
        return self.widths[whole] // self.heads.get(whole, 1)

    def byte_count(self, shard: int, whole: Site) -> int:
        return self.sizes[shard] * self.widths[whole] * getattr(torch, self.dtype).itemsize

    def lock_path(self, shard: int) -> Path:
        return self.folder / f"{shard:05}.lock"

    def is_sound(self, shard: int, whole: Site) -> bool:
        """Whether the file is there, complete and undamaged."""
        path = self._path(shard, whole)
        if not path.is_file() or path.stat().st_size != self.byte_count(shard, whole) + _CHECKSUM_BYTES:
            return False
        content = np.memmap(path, dtype=np.uint8, mode="r").data
        return self._checksum(path, content[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]

    def write(self, shard: int, whole: Site, states: Tensor) -> None:
        """Store [rows, width] states. The caller holds the shard's lock."""
        path = self._path(shard, whole)
        by_head = states.unflatten(1, (self.heads.get(whole, 1), -1)).transpose(0, 1)
        raw = by_head.to(getattr(torch, self.dtype)).contiguous().view(-1).view(torch.uint8).numpy().data
        try:
            _remove_abandoned_drafts(path)
            with atomic_file(path) as scratch, scratch.open("wb") as file:
                file.write(raw)
                file.write(self._checksum(path, raw))
        except OSError as error:
            raise write_failure(error) from error

    def remove(self, whole: Site) -> None:
        for shard in range(len(self.sizes)):
            self._path(shard, whole).unlink(missing_ok=True)

    def read(self, site: Site, rows: np.ndarray) -> Tensor:
        """Float32 [len(rows), width]. Each file is mapped only while its rows are copied."""
        by_shard = torch.empty(len(rows), self.width(site), dtype=getattr(torch, self.dtype))
        ends = np.cumsum(self.sizes)
        owners = np.searchsorted(ends, rows, side="right")
        order = np.argsort(owners, kind="stable")
        shards, firsts = np.unique(owners[order], return_index=True)
        for shard, first, end in zip(shards, firsts, [*firsts[1:], len(rows)], strict=False):
            local = torch.from_numpy(rows[order[first:end]] - (ends[shard] - self.sizes[shard]))
            torch.index_select(self._mapped(shard, site), 0, local, out=by_shard[first:end])
        return by_shard.index_select(0, torch.from_numpy(np.argsort(order))).float()

    def _mapped(self, shard: int, site: Site) -> Tensor:
        """[the shard's rows, width]"""
        whole = whole_of(site)
        path = self._path(shard, whole)
        try:
            raw = np.memmap(path, dtype=np.uint8, mode="c", shape=(self.byte_count(shard, whole),))
        except (OSError, ValueError) as error:
            raise LayerprobeError(
                f"The stored states in {path} were removed or cut short while in use. "
                "Run the same command again to rebuild them."
            ) from error
        values = torch.from_numpy(raw).view(getattr(torch, self.dtype))
        return values.view(-1, self.sizes[shard], self.width(site))[site.index or 0]

    def _path(self, shard: int, whole: Site) -> Path:
        return self.folder / f"{shard:05}-layer{whole.layer:03}-{whole.component}.bin"

    def _checksum(self, path: Path, content: memoryview) -> bytes:
        """Covers the name too, so a file in the wrong place is noticed."""
        place = xxhash.xxh3_64_intdigest(f"{self.folder.name}/{path.name}".encode())
        return xxhash.xxh3_64_digest(content, seed=place)


@dataclass(frozen=True, eq=False, repr=False)
class States(Mapping[Any, np.ndarray]):
    """`states[layer]` is a float32 array [rows, width], with rows in file order.

    The parts of a block go by name, as in `states["layer_3.head_5"]` or `states["layer_3.neurons"]`.
    A word that has no piece has no row. Select your labels with `kept` to keep them in step.
    """

    _lease: Lease
    shards: Shards
    sites: tuple[Site, ...]
    span_rows: np.ndarray  # [spans] rows of `shards`, or -1

    @property
    def kept(self) -> np.ndarray:
        """[words or texts] True for each one that has a row."""
        return self.span_rows >= 0

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers that the sites belong to."""
        return tuple(dict.fromkeys(site.layer for site in self.sites))

    def features(self, site: Site, rows: np.ndarray, compare: bool = False) -> "StoredFeatures":
        """A probe's inputs at one site. `rows` is [inputs, 1 or 2] rows of `shards`: see `join_spans`."""
        if site not in self.sites:
            raise KeyError(f"{site.label} was not extracted")
        return StoredFeatures(self.shards, site, rows, compare)

    def __getitem__(self, key: int | str) -> np.ndarray:
        if key not in self._by_key:
            raise KeyError(f"{key!r} was not extracted; these are {listing(self)}")
        return self.shards.read(self._by_key[key], self.span_rows[self.kept]).numpy()

    def __contains__(self, key: object) -> bool:
        return key in self._by_key

    def __iter__(self) -> Iterator[Any]:
        return iter(self._by_key)

    def __len__(self) -> int:
        return len(self.sites)

    def __repr__(self) -> str:
        parts = sorted({site.component for site in self.sites} - {"residual"})
        kinds = f", parts={parts}" if parts else ""
        return f"States(layers={list(self.layers)}{kinds}, rows={int(self.kept.sum())})"

    @cached_property
    def _by_key(self) -> dict[int | str, Site]:
        return {site.layer if site.component == "residual" else site.key: site for site in self.sites}

    def save(self, path: str | PathLike) -> None:
        """Write a tensor for each site, such as layer_0 or layer_1.mlp, as safetensors.

        The metadata lists any skipped rows.

        Args:
            path: The .safetensors file to write.
        """
        rows = self.span_rows[self.kept]
        dtype = getattr(torch, self.shards.dtype)
        header: dict = {"__metadata__": {"skipped_rows": json.dumps(np.flatnonzero(~self.kept).tolist())}}
        end = 0
        for site in self.sites:
            shape = [len(rows), self.shards.width(site)]
            start, end = end, end + shape[0] * shape[1] * dtype.itemsize
            kind = _SAFETENSORS_TYPES[self.shards.dtype]
            header[site.key] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        # The safetensors library wants every tensor in memory at once; its format streams easily.
        with output_file(Path(path)) as scratch, scratch.open("wb") as file:
            file.write(struct.pack("<Q", len(encoded)) + encoded)
            for site in self.sites:
                for start in range(0, len(rows), _ROWS_PER_WRITE):
                    block = self.shards.read(site, rows[start : start + _ROWS_PER_WRITE])
                    file.write(block.to(dtype).view(torch.uint8).numpy().data)


@dataclass(frozen=True)
class StoredFeatures:
    """A probe's input rows at one site. Indexing with row numbers reads float32 [rows, width]."""

    shards: Shards
    site: Site
    rows: np.ndarray  # [rows, 1 or 2] rows of `shards`
    compare: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.shards.width(self.site) * self.rows.shape[1]

    def __getitem__(self, chosen: np.ndarray) -> Tensor:
        spans = [self.shards.read(self.site, rows) for rows in self.rows[chosen].T]
        return join_spans(spans, self.compare)


def join_spans(parts: list[Tensor], compare: bool) -> Tensor:
    """A word and its head stand side by side. Two texts are compared: a linear probe cannot multiply."""
    if len(parts) == 1:
        return parts[0]
    first, second = parts
    return torch.cat([first * second, (first - second).abs()] if compare else parts, dim=1)


def _remove_abandoned_drafts(path: Path) -> None:
    """A recent one may be in use, since some cluster file systems show a lock to only one machine."""
    for draft in path.parent.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
        with suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                draft.unlink()
