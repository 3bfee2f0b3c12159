"""The files of a store entry: one raw matrix for each shard and layer, followed by its checksum."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from layerprobe.activations.store import write_failure
from layerprobe.errors import LayerprobeError
from layerprobe.folders import PARTIAL_SUFFIX, atomic_file

_CHECKSUM_BYTES = 8


@dataclass(frozen=True)
class Shards:
    """Holds paths and sizes but no states, so it is cheap to send to a worker."""

    folder: Path
    sizes: tuple[int, ...]  # rows in each shard
    widths: tuple[int, ...]  # of each layer
    dtype: str

    def byte_count(self, shard: int, layer: int) -> int:
        return self.sizes[shard] * self.widths[layer] * getattr(torch, self.dtype).itemsize

    def lock_path(self, shard: int) -> Path:
        return self.folder / f"{shard:05}.lock"

    def is_sound(self, shard: int, layer: int) -> bool:
        """Whether the file is there, whole and undamaged."""
        path = self._path(shard, layer)
        if not path.is_file() or path.stat().st_size != self.byte_count(shard, layer) + _CHECKSUM_BYTES:
            return False
        content = np.memmap(path, dtype=np.uint8, mode="r").data
        return self._checksum(path, content[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]

    def write(self, shard: int, layer: int, states: Tensor) -> None:
        """Store [rows, width] states. The caller holds the shard's lock."""
        path = self._path(shard, layer)
        raw = states.to(getattr(torch, self.dtype)).contiguous().view(torch.uint8).numpy().data
        try:
            for leftover in self.folder.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            with atomic_file(path) as scratch, scratch.open("wb") as file:
                file.write(raw)
                file.write(self._checksum(path, raw))
        except OSError as error:
            raise write_failure(error) from error

    def read(self, layer: int, rows: np.ndarray) -> Tensor:
        """Float32 [len(rows), width]. Each file is mapped only while its rows are copied."""
        result = torch.empty(len(rows), self.widths[layer])
        ends = np.cumsum(self.sizes)
        owners = np.searchsorted(ends, rows, side="right")
        order = np.argsort(owners, kind="stable")
        shards, firsts = np.unique(owners[order], return_index=True)
        for shard, chosen in zip(shards, np.split(order, firsts[1:]), strict=False):
            local = rows[chosen] - (ends[shard] - self.sizes[shard])
            picked = self._mapped(shard, layer).index_select(0, torch.from_numpy(local))
            result.index_copy_(0, torch.from_numpy(chosen), picked.float())
        return result

    def _mapped(self, shard: int, layer: int) -> Tensor:
        path = self._path(shard, layer)
        try:
            raw = np.memmap(path, dtype=np.uint8, mode="c", shape=(self.byte_count(shard, layer),))
        except (OSError, ValueError) as error:
            raise LayerprobeError(
                f"The stored states in {path} were removed or cut short while in use. "
                "Run the same command again to rebuild them."
            ) from error
        return torch.from_numpy(raw).view(getattr(torch, self.dtype)).view(-1, self.widths[layer])

    def _path(self, shard: int, layer: int) -> Path:
        return self.folder / f"{shard:05}-layer{layer:03}.bin"

    def _checksum(self, path: Path, content: memoryview) -> bytes:
        """Covers the name too, so a file in the wrong place is noticed."""
        place = xxhash.xxh3_64_intdigest(f"{self.folder.name}/{path.name}".encode())
        return xxhash.xxh3_64_digest(content, seed=place)
