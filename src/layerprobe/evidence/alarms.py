"""A threshold for a monitor that may stop a text at any token.

Such a monitor objects to a text if the running score ever crosses the threshold. So the threshold comes
from each text's peak, which lies well above its final score.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.evidence.bootstrap import Resampler
from layerprobe.evidence.scores import share
from layerprobe.results.alarm import Alarm

_MARGIN = 1e-3  # texts that begin alike may share their peak, and rounding must not tip them all over
_LOWEST = -1e30  # stands for the peak of a text that ends within the warm-up


@dataclass(frozen=True, repr=False)
class PeakOdds:
    """Of some whole texts."""

    odds: np.ndarray  # [texts, classes] the highest running log odds of each class
    holds: np.ndarray  # [texts, classes] True where the text, or a word of it, really has the class
    groups: np.ndarray  # [texts] integers


@dataclass(frozen=True, repr=False)
class Calibration:
    """Enough to set an alarm on any class at any rate, without the model or the texts."""

    dev: PeakOdds
    test: PeakOdds | None
    warm_up: int = 0

    def alarm(self, classes: Sequence[str], on: str, false_alarms: float) -> Alarm:
        """A new harmless text is the k-th highest of n + 1 or higher with chance k / (n + 1)."""
        if not 0 < false_alarms < 1:
            raise LayerprobeError(
                f"--false-alarms is a share between 0 and 1, like 0.05, not {false_alarms}."
            )
        column = classes.index(on)
        harmless = np.sort(self.dev.odds[~self.dev.holds[:, column], column]).astype(float)
        rank = math.floor(false_alarms * (len(harmless) + 1) + 1e-9)
        if not 1 <= rank <= len(harmless):
            raise LayerprobeError(
                f"A false-alarm rate of {false_alarms:g} needs at least {math.ceil(1 / false_alarms - 1 - 1e-9):,} "
                f"texts without {on!r} to set it on, and there are {len(harmless):,}. Allow more --false-alarms, "
                "or give probe.calibrate more harmless texts."
            )
        odds = max(harmless[-rank], _LOWEST) + _MARGIN
        return Alarm(
            on=on,
            threshold=expit(odds),
            log_odds=odds,
            false_alarms=false_alarms,
            harmless_texts=len(harmless),
            warm_up=self.warm_up,
            **_on_test(self.test, column, odds) if self.test else {},
        )


def log_odds(logits: Tensor) -> Tensor:
    """[..., classes] of each class against all the others."""
    shares, likeliest = logits.log_softmax(-1), logits.argmax(-1, keepdim=True)
    # 1 - p loses its precision only for the likeliest class, whose rivals are therefore summed.
    rivals = shares.scatter(-1, likeliest, -torch.inf).logsumexp(-1, keepdim=True)
    return shares - (-shares.exp()).log1p().scatter(-1, likeliest, rivals)


def _on_test(test: PeakOdds, column: int, odds: float) -> dict:
    resampler, raised, holds = Resampler(test.groups, 0), test.odds[:, column] > odds, test.holds[:, column]
    kinds = {"test_false_alarms": ~holds, "test_recall": holds}
    return {name: share(resampler, raised, rows).estimate() for name, rows in kinds.items() if rows.any()}
