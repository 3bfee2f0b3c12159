"""Training features, standardised, served in blocks from memory or from disk."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from layerprobe.probes.scaling import Scaling

_BLOCK_VALUES = 1 << 20  # 4 MB stays in cache between the two products that use it
_GPU_BLOCK_VALUES = 1 << 26
_READ_VALUES = 1 << 22
_MOMENT_VALUES = 1 << 17  # their float64 copy stays in cache
_SPECTRUM_ROWS_PER_FEATURE = 32
_EXACT_TYPES = (torch.float64, torch.int64, torch.int32)


class Features(Protocol):
    """A matrix that need not be in memory.

    Indexing with row numbers gives a copy of those rows: float32, or float64 where the source is that exact.
    """

    @property
    def shape(self) -> tuple[int, int]: ...

    def __getitem__(self, rows: np.ndarray) -> Tensor: ...


@dataclass(frozen=True)
class ArrayFeatures:
    """A numpy array, memory map or tensor [rows, width]; with `lookup`, row i is `array[lookup[i]]`."""

    array: Any
    lookup: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.array if self.lookup is None else self.lookup), self.array.shape[1]

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        picked = self.array[rows if self.lookup is None else self.lookup[rows]]
        if isinstance(picked, Tensor):
            picked = picked.detach().cpu()
            return picked.double() if picked.dtype in _EXACT_TYPES else picked.float()
        return torch.from_numpy(
            picked.astype(np.float32 if np.can_cast(picked.dtype, "f") else float, copy=False)
        )


@dataclass(frozen=True)
class JoinedFeatures:
    """Several matrices side by side."""

    parts: tuple[Features, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.parts[0].shape[0], sum(part.shape[1] for part in self.parts)

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        return torch.cat([part[rows] for part in self.parts], dim=1)


@dataclass(frozen=True)
class SomeColumns:
    """A few of a matrix's features."""

    features: Features
    columns: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.features.shape[0], len(self.columns)

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        return torch.cat([part[:, self.columns] for part in read_in_parts(self.features, rows)])


def read_in_parts(features: Features, rows: np.ndarray) -> Iterator[Tensor]:
    """The rows in order, a bounded number at a time."""
    step = _rows_per_part(features)
    return (features[rows[start : start + step]] for start in range(0, len(rows), step))


def _rows_per_part(features: Features) -> int:
    return max(1, _READ_VALUES // features.shape[1])


class Design:
    """The chosen rows of `features`, with zero mean and unit variance. Constant features become zero.

    As many rows as fit in `memory` bytes stay on the device, and the rest are read again for each pass.
    The blocks are the same either way, so the budget changes the time and never the answer.
    """

    def __init__(
        self,
        features: Features,
        rows: np.ndarray,
        device: torch.device | None = None,
        memory: int | None = None,
    ) -> None:
        self.features, self.rows, self.width = features, rows, features.shape[1]
        self.device = device or torch.device("cpu")
        self.count, self.memory = len(rows), memory
        step = _rows_per_part(features)
        parts_held = (memory or 0) // (4 * self.width * step)
        fits = memory is None or 4 * self.width * self.count <= memory
        self._resident = torch.empty(
            self.count if fits else parts_held * step, self.width, device=self.device
        )
        self._spectrum: tuple[Tensor, Tensor] | None = None
        self.scaling = Scaling.of(self._keeping_raw_rows())
        self._standardise_resident()

    def _keeping_raw_rows(self) -> Iterator[Tensor]:
        """Every training row in small blocks, with those that fit in memory kept as they pass."""
        start = 0
        for part in read_in_parts(self.features, self.rows):
            yield from part.split(max(1, _MOMENT_VALUES // self.width))
            if start < len(self._resident):
                self._resident[start : start + len(part)] = part
            start += len(part)

    def _standardise_resident(self) -> None:
        mean, inverse_scale = self.scaling.mean, self.scaling.inverse_scale
        if mean.dtype == torch.float32:
            self._resident.sub_(mean.to(self.device)).mul_(inverse_scale.to(self.device))
            return
        # The raw rows lost their detail in float32, so they are read again.
        exact = read_in_parts(self.features, self.rows[: len(self._resident)])
        for held, part in zip(self._resident.split(_rows_per_part(self.features)), exact, strict=False):
            held.copy_(self.scaling(part))

    def parts(self) -> Iterator[Tensor]:
        """Standardised rows in order, in large parts."""
        if len(self._resident):
            yield from self._resident.split(_rows_per_part(self.features))
        for part in read_in_parts(self.features, self.rows[len(self._resident) :]):
            yield self.scaling(part).to(self.device)

    def take(self, chosen: Tensor) -> Tensor:
        """The standardised rows at these places."""
        if len(self._resident) == len(self.rows):
            return self._resident.index_select(0, chosen.to(self.device))
        return self.scaling(self.features[self.rows[chosen.numpy()]]).to(self.device)

    def blocks(self, outputs: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Standardised [rows, width] blocks with their places, small enough for `outputs` values a row."""
        values = _BLOCK_VALUES if self.device.type == "cpu" else _GPU_BLOCK_VALUES
        step = max(512, values // max(self.width, outputs))
        start = 0
        for part in self.parts():
            for block in part[: self.count - start].tensor_split(-(-len(part) // step)):
                if len(block):
                    yield slice(start, start + len(block)), block
                start += len(block)
            if start == self.count:
                return

    def first(self, count: int) -> "Design":
        """The first rows alone, keeping the scaling and spectrum of them all."""
        self.spectrum()
        prefix = copy.copy(self)
        prefix.count = count
        return prefix

    def covariance(self) -> Tensor:
        """Float64 [width, width], on the CPU."""
        total = torch.zeros(self.width, self.width, dtype=torch.float64)
        for part in self.parts():
            exact = part.cpu().double()
            total.addmm_(exact.T, exact)
        return total / self.count

    @cached_property
    def exact_spectrum(self) -> tuple[Tensor, Tensor]:
        """The covariance's float64 eigenvalues [width] and eigenvectors (columns), on the CPU."""
        values, vectors = torch.linalg.eigh(self.covariance())
        return values.clamp(min=0), vectors

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """Approximate eigenvalues [width] and eigenvectors (columns) of the covariance, to precondition."""
        if self._spectrum is None:
            stride = max(1, self.count // (_SPECTRUM_ROWS_PER_FEATURE * self.width))
            total, seen, half = torch.zeros(self.width, self.width, device=self.device), 0, self.width // 2
            for part in self.parts():  # eigh reads only the lower triangle
                sample = part[::stride]
                total[:half, :half] += sample[:, :half].T @ sample[:, :half]
                total[half:] += sample[:, half:].T @ sample
                seen += len(sample)
            values, vectors = torch.linalg.eigh((total if self.device.type == "cuda" else total.cpu()) / seen)
            self._spectrum = values.clamp(min=0).to(self.device), vectors.to(self.device)
        return self._spectrum
