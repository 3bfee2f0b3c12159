"""A fitted probe: a scaling, then one or more affine maps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from layerprobe.probes.design import Design


@dataclass(frozen=True, repr=False)
class FittedProbe:
    mean: Tensor  # [width]
    inverse_scale: Tensor  # [width]
    maps: tuple[tuple[Tensor, Tensor], ...]  # weights [out, in] and bias [out], with ReLU between maps
    steps: int = 0
    converged: bool = True

    @classmethod
    def on(
        cls, design: Design, *maps: tuple[Tensor, Tensor], steps: int = 0, converged: bool = True
    ) -> "FittedProbe":
        plain = tuple(
            (w.detach().float().cpu().contiguous(), b.detach().float().cpu().clone()) for w, b in maps
        )
        return cls(design.mean, design.inverse_scale, plain, steps, converged)

    def __call__(self, states: Tensor) -> Tensor:
        """Raw states [rows, width] to logits or values [rows, outputs]."""
        return self.on_standardised(self.standardise(states))

    def standardise(self, states: Tensor) -> Tensor:
        return (states - self.mean).mul_(self.inverse_scale)

    def on_standardised(self, rows: Tensor) -> Tensor:
        for index, (weights, bias) in enumerate(self.maps):
            rows = torch.addmm(bias, rows.relu() if index else rows, weights.T)
        return rows

    def raw_weights(self) -> Tensor:
        """A linear probe's weights [outputs, width] in the model's own coordinates."""
        ((weights, _),) = self.maps
        return weights * self.inverse_scale

    def tensors(self) -> dict[str, Tensor]:
        named = {"mean": self.mean, "inverse_scale": self.inverse_scale}
        for index, (weights, bias) in enumerate(self.maps):
            named |= {f"weight_{index}": weights, f"bias_{index}": bias}
        return named

    @classmethod
    def from_tensors(cls, named: dict[str, Tensor]) -> "FittedProbe":
        count = sum(name.startswith("weight_") for name in named)
        maps = tuple((named[f"weight_{index}"], named[f"bias_{index}"]) for index in range(count))
        return cls(named["mean"], named["inverse_scale"], maps)
