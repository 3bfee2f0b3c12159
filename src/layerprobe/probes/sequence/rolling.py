"""The rolling probe: a class's logit is its largest mean over a window of tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from layerprobe.probes.running import Running
from layerprobe.probes.sequence.fitting import SequenceKind, Stage
from layerprobe.probes.sequence.probe import TokenPooling

_SOFTNESS = 0.1  # in logits
_SOFT_STEPS, _HARD_STEPS = 50, 30


@dataclass(frozen=True)
class Rolling(TokenPooling):
    """A text shorter than the window is one window."""

    window: int
    softness: float = 0.0  # above 0, windows are averaged under a softmax of this temperature

    def __call__(self, projected: Tensor, mask: Tensor) -> Tensor:
        means, is_window = self._window_means(projected, mask)
        candidates = means.masked_fill(~is_window, -torch.inf)
        if not self.softness:
            return candidates.amax(-1)
        return self.softness * ((candidates / self.softness).logsumexp(-1) - is_window.sum(-1).log())

    def shares(self, projected: Tensor, mask: Tensor) -> Tensor:
        means, is_window = self._window_means(projected, mask)
        first = means.masked_fill(~is_window, -torch.inf).argmax(-1, keepdim=True)
        into_window = torch.arange(mask.shape[1], device=mask.device) - first
        inside = (into_window >= 0) & (into_window < self.window) & mask[:, None]
        return inside / inside.sum(-1, keepdim=True)

    def running(self) -> Running:
        return _RunningWindow(self.window)

    def _window_means(self, projected: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mean from each start [..., texts, classes, starts], and which starts fit [texts, 1, starts]."""
        window, lengths = min(self.window, mask.shape[1]), mask.sum(1)[:, None, None]
        sizes = lengths.clamp(max=window)
        sums = projected.masked_fill(~mask[:, None], 0).unfold(-1, window, 1).sum(-1)
        return sums / sizes, torch.arange(sums.shape[-1], device=mask.device) <= lengths - sizes


class _RunningWindow:
    def __init__(self, window: int) -> None:
        self._window = window
        self._counts, self._best = torch.tensor(0), torch.tensor(0.0)
        self._recent: Tensor | None = None  # [texts, classes, tokens], up to a window of them

    def __call__(self, projected: Tensor, joins: Tensor) -> Tensor:
        if self._recent is None:
            self._recent = projected.new_zeros(*projected.shape, self._window)
        moved_on = torch.cat([self._recent[..., 1:], projected[..., None]], dim=-1)
        self._recent = torch.where(joins[:, None, None], moved_on, self._recent)
        self._counts = self._counts + joins[:, None]
        mean = self._recent.sum(-1) / self._counts.clamp(1, self._window)
        self._best = torch.where(self._counts <= self._window, mean, torch.maximum(self._best, mean))
        return self._best


@dataclass
class RollingProbe(SequenceKind):
    window: int = 16

    name = "rolling"

    @property
    def pooling(self) -> TokenPooling:
        return Rolling(self.window)

    def stages(self) -> list[Stage]:
        """At the start every window ties, and a maximum has no slope to follow. So a soft one goes first."""
        return [Stage(Rolling(self.window, _SOFTNESS), _SOFT_STEPS), Stage(self.pooling, _HARD_STEPS)]

    def form(self) -> str:
        return (
            f"a linear probe that takes each class's largest mean logit over {self.window} consecutive tokens"
        )
