"""Standardising features, whatever their offset and scale."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

LARGEST_NUMBER = 1e150  # its square still fits in float64
_ROUNDING_STEPS = 8  # a feature that varies by fewer of its type's steps holds only rounding noise
_LARGEST_OFFSET = 1e3  # in deviations; beyond it, a float32 mean would blur the feature
_FLOAT32_SCALES = (1e-30, 1e30)


@dataclass(frozen=True, repr=False)
class Scaling:
    """Both are [width]: float32, unless the features need float64. Constant features become zero."""

    mean: Tensor
    inverse_scale: Tensor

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

    def __call__(self, rows: Tensor, device: torch.device | None = None) -> Tensor:
        """Raw [rows, width] to a standardised float32 copy, on `device` or else where they are."""
        device = device or rows.device
        if self.mean.dtype == torch.float64:
            return (rows.cpu().double() - self.mean).mul_(self.inverse_scale).float().to(device)
        return (rows.float().to(device) - self.mean.to(device)).mul_(self.inverse_scale.to(device))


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
