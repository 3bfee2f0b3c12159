"""Hidden states by site, read from the store on demand."""

import json
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerprobe.activations.shards import Shards
from layerprobe.activations.store import Lease
from layerprobe.errors import listing
from layerprobe.folders import output_file
from layerprobe.site import Site

_ROWS_PER_WRITE = 16_384
_SAFETENSORS_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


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
