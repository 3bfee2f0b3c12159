"""States in files: a file for each shard of rows and each site, with a checksum.

A layer's heads share a file, one head after another, so that reading a head touches no other's pages.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from layerprobe.devices import HOST
from layerprobe.errors import LayerprobeError
from layerprobe.folders import PARTIAL_SUFFIX, atomic_file
from layerprobe.network.layout import whole_of
from layerprobe.site import Site
from layerprobe.states.store import write_failure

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

    def rows_of(self, shard: int) -> slice:
        start = sum(self.sizes[:shard])
        return slice(start, start + self.sizes[shard])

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
        """Store [rows, width] states, which are on the host. The caller holds the shard's lock."""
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


@dataclass(frozen=True)
class StoredFeatures:
    """Every row of one site, read from its files on demand."""

    shards: Shards
    site: Site

    device = HOST

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.shards.sizes), self.shards.width(self.site)

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        return self.shards.read(self.site, rows)


def _remove_abandoned_drafts(path: Path) -> None:
    """A recent one may be in use, since some cluster file systems show a lock to only one machine."""
    for draft in path.parent.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
        with suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                draft.unlink()
