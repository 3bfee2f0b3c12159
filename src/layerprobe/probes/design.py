"""Training features, standardised, served in blocks from memory or from disk."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from layerprobe.devices import eigh_on_device, finest
from layerprobe.probes.products import product
from layerprobe.seeds import generator

_BLOCK_BYTES = 1 << 22  # stays in cache between the two products that use it
_OUTPUT_VALUES = 1 << 18  # a block's logits are passed over several times, so they need a nearer cache
_LEAST_BLOCK_ROWS = 512
DEVICE_BLOCK_VALUES = 1 << 25  # a GPU wants few, large products
_READ_VALUES = 1 << 22
_MOMENT_VALUES = 1 << 17  # their float64 copy stays in cache
_SPECTRUM_ROWS_PER_FEATURE = 8
_LEAST_SPECTRUM_ROWS = 4096
_LEAST_SAMPLED_VARIANCE = 0.5  # all have a variance of 1, but a sample may miss a feature that seldom fires
_EXACT_TYPES = (torch.float64, torch.int64, torch.int32)

Derived = TypeVar("Derived")

LARGEST_NUMBER = 1e150  # its square still fits in float64
_ROUNDING_STEPS = 8  # a feature that varies by fewer of its type's steps holds only rounding noise
_LARGEST_OFFSET = 1e3  # in deviations; beyond it, a float32 mean would blur the feature
_FLOAT32_SCALES = (1e-30, 1e30)

_HUGE = 10  # times a feature's usual distance from its median
_MOST_HUGE = 0.1  # of the rows; more than that are a part of the data, and no stray few
_SIZING_ROWS, _SIZING_FEATURES = 512, 64  # enough to tell what is usual, and which rows are not
_LEAST_SIZING_FEATURES = 4  # with fewer, a heavy tail or a rare class would pass for huge
_REACH = 2  # times the length of the longest ordinary row, so that a huge row still stands apart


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


def read_in_parts(
    features: Features, rows: np.ndarray, device: torch.device | None = None
) -> Iterator[Tensor]:
    """The rows in order, on the CPU, in parts of a bounded size that suits `device`."""
    step = _rows_per_part(features, device)
    return (features[rows[start : start + step]] for start in range(0, len(rows), step))


def _rows_per_part(features: Features, device: torch.device | None) -> int:
    values = _READ_VALUES if device is None or device.type == "cpu" else DEVICE_BLOCK_VALUES
    return max(1, values // features.shape[1])


class Design:
    """The chosen rows of `features`, with zero mean and unit variance. Constant features become zero.

    As many rows as fit in `memory` bytes stay on the device, and the rest are read again for each pass.
    The blocks are the same either way, so the budget changes the time and never the answer.

    With `shortens_huge_rows`, a few rows that dwarf the rest have no say in the scaling, and are shortened.
    """

    def __init__(
        self,
        features: Features,
        rows: np.ndarray,
        device: torch.device | None = None,
        memory: int | None = None,
        *,
        shortens_huge_rows: bool = False,
    ) -> None:
        self.features, self.rows, self.width = features, rows, features.shape[1]
        self.device = device or torch.device("cpu")
        self.count, self.memory = len(rows), memory
        self._part_rows = _rows_per_part(features, self.device)
        parts_held = (memory or 0) // (4 * self.width * self._part_rows)
        fits = memory is None or 4 * self.width * self.count <= memory
        self._resident = torch.empty(
            self.count if fits else parts_held * self._part_rows, self.width, device=self.device
        )
        self._kept: dict[Callable, Any] = {}
        some_features: list[Tensor] = []
        self.scaling = Scaling.of(self._keeping_raw_rows(some_features))
        if shortens_huge_rows and (huge := huge_rows(torch.cat(some_features).cpu().numpy())).any():
            self.scaling = Scaling.reaching(features, rows[~huge])
        self._standardise_resident()

    @classmethod
    def uncorrelated(cls, values: Tensor, device: torch.device) -> "Design":
        """Float32 [rows, width] on the CPU, with orthogonal columns, taken as they are and not standardised."""
        design = cls(ArrayFeatures(values), np.arange(len(values)), device)
        design._resident.copy_(values)
        design.scaling = Scaling(torch.zeros(design.width), torch.ones(design.width))
        variances, basis = values.square().mean(0), torch.eye(design.width, device=device)
        design._kept = {_sampled_spectrum: (variances.to(device), basis)}
        return design

    @property
    def is_wide(self) -> bool:
        return self.count < self.width

    def kept(self, derive: Callable[["Design"], Derived]) -> Derived:
        """`derive(self)`, worked out once however many probes are fitted."""
        if derive not in self._kept:
            self._kept[derive] = derive(self)
        return self._kept[derive]

    def parts(self) -> Iterator[Tensor]:
        """Standardised rows in order, in large parts."""
        if len(self._resident):
            yield from self._resident[: self.count].split(self._part_rows)
        for part in read_in_parts(self.features, self.rows[len(self._resident) : self.count], self.device):
            yield self.scaling(part, self.device)

    def whole(self) -> Tensor:
        """All the standardised rows, whatever the budget. They must not be changed."""
        return (
            self._resident[: self.count] if len(self._resident) >= self.count else torch.cat([*self.parts()])
        )

    def take(self, chosen: Tensor) -> Tensor:
        """The standardised rows at these places."""
        if len(self._resident) == len(self.rows):
            return self._resident.index_select(0, chosen.to(self.device))
        return self.scaling(self.features[self.rows[chosen.numpy()]], self.device)

    def block_rows(self, outputs: int, dtype: torch.dtype = torch.float32) -> int:
        """The most rows in a block, when each row leads to `outputs` values."""
        if self.device.type == "cpu":
            in_cache = _BLOCK_BYTES // (self.width * dtype.itemsize)
            return max(_LEAST_BLOCK_ROWS, min(in_cache, _OUTPUT_VALUES // outputs))
        return max(_LEAST_BLOCK_ROWS, DEVICE_BLOCK_VALUES // max(self.width, outputs))

    def blocks(self, outputs: int = 1, dtype: torch.dtype = torch.float32) -> Iterator[tuple[slice, Tensor]]:
        """Standardised [rows, width] blocks with their places."""
        start, most = 0, self.block_rows(outputs, dtype)
        has_room_for_copy = self.memory is None or 6 * self.width * len(self.rows) <= self.memory
        for part in self.kept(_halved) if dtype == torch.bfloat16 and has_room_for_copy else self.parts():
            for block in part.tensor_split(ceil(len(part) / most)):
                yield slice(start, start + len(block)), block.to(dtype)
                start += len(block)

    def first(self, count: int) -> "Design":
        """The first rows alone, keeping the scaling and spectrum of them all."""
        prefix = copy.copy(self)
        prefix.count = count
        prefix._kept = {} if prefix.is_wide else {_sampled_spectrum: self.spectrum()}
        return prefix

    def covariance(self) -> Tensor:
        """Float64 [width, width], on the CPU."""
        total = finest(self._resident.new_zeros(self.width, self.width))
        for part in map(finest, self.parts()):
            total.addmm_(part.T, part)
        return total.cpu().double() / self.count

    def exact_spectrum(self) -> tuple[Tensor, Tensor]:
        """The covariance's float64 eigenvalues [width] and eigenvectors (columns), on the CPU."""
        return self.kept(_exact_spectrum)

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The same on the device, from a sample and in float32, to precondition."""
        return self.kept(_sampled_spectrum)

    def _keeping_raw_rows(self, some_features: list[Tensor]) -> Iterator[Tensor]:
        """Every training row in blocks. Those that fit in memory are kept as they pass, as are some features of all."""
        start = 0
        for part in read_in_parts(self.features, self.rows, self.device):
            some_features.append(part[:, :: ceil(self.width / _SIZING_FEATURES)].clone())
            if part.dtype == torch.float32:  # more exact rows are measured on the CPU
                part = part.to(self.device)
            yield from part.split(max(1, _MOMENT_VALUES // self.width)) if part.is_cpu else [part]
            if start < len(self._resident):
                self._resident[start : start + len(part)].copy_(part.float())
            start += len(part)

    def _standardise_resident(self) -> None:
        mean, inverse_scale = self.scaling.mean, self.scaling.inverse_scale
        if mean.dtype == torch.float32 and self.scaling.reach is None:
            self._resident.sub_(mean.to(self.device)).mul_(inverse_scale.to(self.device))
            return
        # The raw rows lost their detail in float32, or some are to be shortened, so they are read again.
        exact = read_in_parts(self.features, self.rows[: len(self._resident)], self.device)
        for held, part in zip(self._resident.split(self._part_rows), exact, strict=False):
            held.copy_(self.scaling(part))


def _halved(design: Design) -> list[Tensor]:
    return [part.bfloat16() for part in design.parts()]


def _exact_spectrum(design: Design) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(design.covariance())
    return values.clamp(min=0), vectors


def _sampled_spectrum(design: Design) -> tuple[Tensor, Tensor]:
    width, device = design.width, design.device
    stride = max(1, design.count // max(_LEAST_SPECTRUM_ROWS, _SPECTRUM_ROWS_PER_FEATURE * width))
    total, seen, half = torch.zeros(width, width, device=device), 0, width // 2
    for part in design.parts():  # eigh reads only the lower triangle
        sample = part[::stride].T.contiguous()
        total[:half, :half] += product(sample[:half], sample[:half].T)
        total[half:] += product(sample[half:], sample.T)
        seen += sample.shape[1]
    total.div_(seen).diagonal().clamp_(min=_LEAST_SAMPLED_VARIANCE)
    values, vectors = eigh_on_device(total)
    return values.clamp(min=0), vectors


@dataclass(frozen=True, repr=False)
class Scaling:
    """Both are [width]: float32, unless the features need float64. Constant features become zero."""

    mean: Tensor
    inverse_scale: Tensor
    reach: float | None = (
        None  # a longer standardised row is shortened to this; set only where train had huge rows
    )

    @classmethod
    def of(cls, blocks: Iterable[Tensor]) -> "Scaling":
        """From the training rows, given as blocks [rows, width]."""
        mean, deviation, precision = moments(blocks)
        varies = ~is_rounding_noise(mean, deviation, precision)
        inverse_scale = torch.where(varies, 1 / deviation, 0)
        smallest, largest = _FLOAT32_SCALES
        is_tame = (mean.abs() <= _LARGEST_OFFSET * deviation) & (deviation > smallest) & (deviation < largest)
        if (is_tame | ~varies).all() and mean.abs().max() < largest:
            return cls(mean.float(), inverse_scale.float())
        return cls(mean, inverse_scale)

    @classmethod
    def reaching(cls, features: Features, ordinary: np.ndarray) -> "Scaling":
        """From the ordinary training rows, with a reach that leaves all of them as they are."""
        scaling = cls.of(read_in_parts(features, ordinary))
        longest = max(float(scaling(part).norm(dim=1).max()) for part in read_in_parts(features, ordinary))
        return replace(scaling, reach=float(np.float32(_REACH * longest)))

    def __call__(self, rows: Tensor, device: torch.device | None = None) -> Tensor:
        """Raw [rows, width] to a standardised float32 copy, on `device` or else where they are."""
        standardised = self._standardised(rows, device or rows.device)
        if self.reach is None:
            return standardised
        return standardised * (self.reach / standardised.norm(dim=-1, keepdim=True).clamp(min=self.reach))

    def _standardised(self, rows: Tensor, device: torch.device) -> Tensor:
        if self.mean.dtype == torch.float64:
            return (rows.cpu().double() - self.mean).mul_(self.inverse_scale).float().to(device)
        return (rows.float().to(device) - self.mean.to(device)).mul_(self.inverse_scale.to(device))


def huge_rows(values: np.ndarray, least_features: int = _LEAST_SIZING_FEATURES) -> np.ndarray:
    """[rows, features] to [rows]: True for the few rows that are huge in most features, as first tokens can be.

    They would set every feature's scale, and outweigh all other rows in the loss.
    """
    none = np.zeros(len(values), dtype=bool)
    some = values
    if len(values) > _SIZING_ROWS:
        some = values[generator(0, "sizing").integers(len(values), size=_SIZING_ROWS)]
    middle = np.sort(some, axis=0)[len(some) // 2]
    usual = np.sort(np.abs(some - middle), axis=0)[len(some) // 2]
    varies = usual > _ROUNDING_STEPS * np.finfo(values.dtype).eps * np.abs(middle)
    if varies.sum() < least_features:
        return none
    is_far = np.abs(values - middle) / _HUGE > usual
    huge = 2 * (is_far & varies).sum(1) > varies.sum()
    return huge if huge.mean() <= _MOST_HUGE else none


def moments(blocks: Iterable[Tensor]) -> tuple[Tensor, Tensor, float]:
    """Each feature's float64 mean and standard deviation, and the relative precision of the values."""
    count, origin, total, squares = 0, torch.zeros(0), torch.zeros(0), torch.zeros(0)
    for block in blocks:
        if not count:  # sums are taken about one of the rows, so that an offset cannot swamp them
            origin = block[0].cpu().double()
            total, squares = torch.zeros_like(origin), torch.zeros_like(origin)
            precision = torch.finfo(block.dtype).eps
        block_total, block_squares = _sums_about(origin, block)
        total += block_total
        squares += block_squares
        count += len(block)
    deviation = (squares / count - (total / count) ** 2).clamp(min=0).sqrt()
    return origin + total / count, deviation, precision


def _sums_about(origin: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
    """Of the rows less `origin`, and of their squares: float64 [width] on the CPU."""
    if block.device.type == "cpu":
        shifted = block.to(torch.float64, copy=True).sub_(origin)
        return shifted.sum(0), shifted.square_().sum(0)
    # In float32, each feature is first brought to a size whose square can neither overflow nor vanish.
    shifted = block.float() - origin.float().to(block.device)
    sizes = shifted.abs().amax(0).clamp_(min=torch.finfo(torch.float32).tiny)
    variances, means = torch.var_mean(shifted.div_(sizes), dim=0, correction=0)
    sizes, variances, means = torch.stack([sizes, variances, means]).cpu().double()
    return len(block) * sizes * means, len(block) * sizes**2 * (variances + means**2)


def is_rounding_noise(mean: Tensor, deviation: Tensor, precision: float) -> Tensor:
    return deviation <= _ROUNDING_STEPS * precision * mean.abs()
