"""The attention probe: a learned query decides how much each token's logits count."""

from dataclasses import dataclass

import torch
from torch import Tensor

from layerprobe.probes.running import Running
from layerprobe.probes.sequence.fitting import SequenceKind
from layerprobe.probes.sequence.probe import TokenPooling

_LEAST_LOGIT = -60  # below the largest; anything smaller only makes denormals, which are slow


@dataclass(frozen=True)
class Attention(TokenPooling):
    """The last projection is the query's. Where it is zero, this is the mean."""

    further_projections = 1

    def __call__(self, projected: Tensor, mask: Tensor) -> Tensor:
        return (self.shares(projected, mask) * projected[..., :-1, :]).sum(-1)

    def shares(self, projected: Tensor, mask: Tensor) -> Tensor:
        logits = projected[..., -1, :].masked_fill(~mask, -torch.inf)
        weights = (logits - logits.detach().amax(-1, keepdim=True)).clamp(min=_LEAST_LOGIT).exp() * mask
        shares = weights / weights.sum(-1, keepdim=True)
        return shares.unsqueeze(-2).expand_as(projected[..., :-1, :])

    def running(self) -> Running:
        return _RunningAttention()


class _RunningAttention:
    def __init__(self) -> None:
        self._log_total = torch.tensor(-torch.inf, dtype=torch.float64)
        self._mean = torch.tensor(0.0, dtype=torch.float64)

    def __call__(self, projected: Tensor, joins: Tensor) -> Tensor:
        values, logit, joins = projected[:, :-1].double(), projected[:, -1:].double(), joins[:, None]
        self._log_total = torch.where(joins, torch.logaddexp(self._log_total, logit), self._log_total)
        moved = self._mean + (logit - self._log_total).exp() * (values - self._mean)
        self._mean = torch.where(joins, moved, self._mean)
        return self._mean.float()


@dataclass
class AttentionProbe(SequenceKind):
    name = "attention"

    @property
    def pooling(self) -> TokenPooling:
        return Attention()

    def form(self) -> str:
        return "an attention probe with one head, started from mean pooling"
