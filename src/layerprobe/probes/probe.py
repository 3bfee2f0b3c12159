"""Fitted probes: what every one can do, and the usual kind, a scaling followed by affine maps."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from layerprobe.probes.design import Design, Features, read_in_parts
from layerprobe.probes.products import product
from layerprobe.probes.scaling import Scaling

NEVER = -1e30  # the logit of a class that had no training rows


class FittedProbe(ABC):
    """Scores rows. A run saves only an `AffineProbe` or a built-in kind, since others would need pickle."""

    scaling: Scaling
    steps: int = 0
    converged: bool = True

    @abstractmethod
    def on_standardised(self, rows: Tensor) -> Tensor:
        """Standardised [rows, width] to logits [rows, classes], or to values [rows, outputs]."""

    def __call__(self, states: Tensor) -> Tensor:
        """The same for raw states."""
        return self.on_standardised(self.scaling(states))

    @classmethod
    def outputs_of(
        cls, probes: Sequence[Self], features: Features, rows: np.ndarray, device: torch.device | None
    ) -> Iterator[Tensor]:
        """[probes, rows, outputs] for the rows in order, part by part. The probes share one scaling."""
        for part in read_in_parts(features, rows, device):
            standardised = probes[0].scaling(part, device)
            yield torch.stack([probe.on_standardised(standardised).detach() for probe in probes])


@dataclass(frozen=True, repr=False)
class AffineProbe(FittedProbe):
    scaling: Scaling
    maps: tuple[tuple[Tensor, Tensor], ...]  # weights [out, in] and bias [out], with ReLU between maps
    steps: int = 0
    converged: bool = True

    @classmethod
    def on(
        cls, design: Design, *maps: tuple[Tensor, Tensor], steps: int = 0, converged: bool = True
    ) -> "AffineProbe":
        """Maps that act on the design's standardised rows. Float64 ones stay so, as a label's offset needs."""
        plain = tuple((_own_copy(weights), _own_copy(bias).to(weights.dtype)) for weights, bias in maps)
        return cls(design.scaling, plain, steps, converged)

    @property
    def width(self) -> int:
        return len(self.scaling.mean)

    @property
    def outputs(self) -> int:
        return len(self.maps[-1][1])

    def on_standardised(self, rows: Tensor) -> Tensor:
        """Where the rows are, except that float64 values end on the CPU."""
        for index, (weights, bias) in enumerate(self.maps):
            rows = _mapped(rows.relu() if index else rows, weights, bias)
        return rows

    @classmethod
    def outputs_of(
        cls, probes: Sequence[Self], features: Features, rows: np.ndarray, device: torch.device | None
    ) -> Iterator[Tensor]:
        """Linear probes share one product, which is much faster than a narrow one for each."""
        if not all(type(probe) is AffineProbe and len(probe.maps) == 1 for probe in probes):
            yield from super().outputs_of(probes, features, rows, device)
            return
        weights, bias = map(torch.cat, zip(*(probe.maps[0] for probe in probes), strict=True))
        for part in read_in_parts(features, rows, device):
            outputs = _mapped(probes[0].scaling(part, device).detach(), weights, bias)
            yield outputs.unflatten(1, (len(probes), -1)).transpose(0, 1)

    def raw_weights(self) -> Tensor:
        """A linear probe's weights [outputs, width] in the model's own coordinates."""
        ((weights, _),) = self.maps
        return (weights * self.scaling.inverse_scale).to(weights.dtype)

    def tensors(self) -> dict[str, Tensor]:
        named = {"mean": self.scaling.mean, "inverse_scale": self.scaling.inverse_scale}
        for index, (weights, bias) in enumerate(self.maps):
            named |= {f"weight_{index}": weights, f"bias_{index}": bias}
        return named

    @classmethod
    def from_tensors(cls, named: dict[str, Tensor]) -> "AffineProbe":
        count = sum(name.startswith("weight_") for name in named)
        maps = tuple((named[f"weight_{index}"], named[f"bias_{index}"]) for index in range(count))
        return cls(Scaling(named["mean"], named["inverse_scale"]), maps)


def _mapped(rows: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    if rows.dtype == weights.dtype == torch.float32 and not (rows.requires_grad or weights.requires_grad):
        return product(rows, weights.to(rows.device).T).add_(bias.to(rows.device))
    if rows.is_cpu or weights.dtype != torch.float64:
        return torch.addmm(bias.to(rows.device), rows.to(weights.dtype), weights.to(rows.device).T)
    sizes = weights.abs().amax(1).clamp(min=1e-300)  # a label's scale and offset may not fit in float32
    return (rows @ (weights.T / sizes).float().to(rows.device)).cpu() * sizes + bias


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
