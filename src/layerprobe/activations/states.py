"""Hidden states by layer, read from the store on demand."""

import json
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from layerprobe.activations.shards import Shards
from layerprobe.activations.store import Lease
from layerprobe.folders import output_file

_ROWS_PER_WRITE = 16_384
_SAFETENSORS_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


@dataclass(frozen=True, eq=False, repr=False)
class States(Mapping[int, np.ndarray]):
    """`states[layer]` is a float32 array [rows, width], with rows in file order.

    A word that has no piece has no row. Select your labels with `kept` to keep them in step.
    """

    _lease: Lease
    shards: Shards
    layers: tuple[int, ...]
    span_rows: np.ndarray  # [spans] rows of `shards`, or -1

    @property
    def kept(self) -> np.ndarray:
        """[words or texts] True for each one that has a row."""
        return self.span_rows >= 0

    def __getitem__(self, layer: int) -> np.ndarray:
        if layer not in self.layers:
            raise KeyError(f"layer {layer} was not extracted; these are {list(self.layers)}")
        return self.shards.read(layer, self.span_rows[self.kept]).numpy()

    def __contains__(self, layer: object) -> bool:
        return layer in self.layers

    def __iter__(self) -> Iterator[int]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        return f"States(layers={list(self.layers)}, rows={int(self.kept.sum())})"

    def save(self, path: str | PathLike) -> None:
        """Write tensors layer_0, layer_1, ... as safetensors. The metadata lists any skipped rows."""
        rows = self.span_rows[self.kept]
        dtype = getattr(torch, self.shards.dtype)
        header: dict = {"__metadata__": {"skipped_rows": json.dumps(np.flatnonzero(~self.kept).tolist())}}
        end = 0
        for layer in self.layers:
            shape = [len(rows), self.shards.widths[layer]]
            start, end = end, end + shape[0] * shape[1] * dtype.itemsize
            kind = _SAFETENSORS_TYPES[self.shards.dtype]
            header[f"layer_{layer}"] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        # The safetensors library wants every tensor in memory at once; its format streams easily.
        with output_file(Path(path)) as scratch, scratch.open("wb") as file:
            file.write(struct.pack("<Q", len(encoded)) + encoded)
            for layer in self.layers:
                for start in range(0, len(rows), _ROWS_PER_WRITE):
                    block = self.shards.read(layer, rows[start : start + _ROWS_PER_WRITE])
                    file.write(block.to(dtype).view(torch.uint8).numpy().data)


@dataclass(frozen=True)
class StoredFeatures:
    """A probe's input rows at one layer. Indexing with row numbers reads float32 [rows, width]."""

    shards: Shards
    layer: int
    rows: np.ndarray  # [rows, 1 or 2] rows of `shards`
    compare: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.shards.widths[self.layer] * self.rows.shape[1]

    def __getitem__(self, chosen: np.ndarray) -> Tensor:
        return join_spans([self.shards.read(self.layer, rows) for rows in self.rows[chosen].T], self.compare)


def join_spans(parts: list[Tensor], compare: bool) -> Tensor:
    """A word and its head stand side by side. Two texts are compared: a linear probe cannot multiply."""
    if len(parts) == 1:
        return parts[0]
    first, second = parts
    return torch.cat([first * second, (first - second).abs()] if compare else parts, dim=1)
