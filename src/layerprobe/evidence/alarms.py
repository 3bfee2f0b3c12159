"""Setting a monitor's alarm, at any token of a text or at its end.

A monitor that may stop at any token objects to a text if the running score ever crosses the threshold. So
that threshold comes from each text's peak, which lies well above its final score.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.evidence.bootstrap import Resampler
from layerprobe.evidence.detection import alarm_threshold, harmless_needed
from layerprobe.evidence.scores import share
from layerprobe.results.record import Alarm, Moment

_USEFUL_SHARE = 0.5  # of what an alarm at the end catches, that one at any token must catch to be preferred


@dataclass(frozen=True, repr=False)
class TextOdds:
    """Of some whole texts. The fields' names are those of a probe's file."""

    holds: np.ndarray  # [texts, classes] True where the text, or a word of it, really has the class
    groups: np.ndarray  # [texts] integers
    odds: np.ndarray | None = None  # [texts, classes] the highest running log odds, if the probe has any
    final: np.ndarray | None = None  # and those of the finished text, if the probe reads whole texts

    def at(self, moment: Moment) -> np.ndarray | None:
        return self.odds if moment == "token" else self.final


@dataclass(frozen=True, repr=False)
class Calibration:
    """Enough to set an alarm on any class at any rate, without the model or the texts."""

    dev: TextOdds | None = None
    test: TextOdds | None = None
    own: TextOdds | None = None  # the user's harmless texts, which set the threshold in place of dev
    warm_up: int = 0

    def alarm(
        self, classes: Sequence[str], on: str, false_alarms: float, at: Moment | None, min_recall: float
    ) -> Alarm:
        """Without `at`, it is raised at any token, unless the running scores are of no use."""
        column = classes.index(on)
        alarms = [self._set(on, column, false_alarms, moment) for moment in self._moments(at)]
        recalls = [self._dev_recall(alarm, column) for alarm in alarms]
        if None in recalls:
            return measured(alarms[0], column, self.test)
        known = np.array(recalls, dtype=float)
        useful = known >= max(min_recall, _USEFUL_SHARE * known.max())
        if not useful.any():
            raise _catches_too_little(alarms[known.argmax()], known.max(), min_recall)
        return measured(alarms[useful.argmax()], column, self.test)

    @property
    def _setters(self) -> TextOdds:
        texts = self.own or self.dev
        assert texts is not None
        return texts

    def _moments(self, at: Moment | None) -> list[Moment]:
        every: list[Moment] = ["token", "end"]
        possible = [moment for moment in every if self._setters.at(moment) is not None]
        if at is None or at in possible:
            return possible if at is None else [at]
        if at == "token":
            raise LayerprobeError(
                "This probe has no running scores. Its alarm can only be raised `--at end`."
            )
        raise LayerprobeError(
            "This probe holds no scores of finished texts, since it reads words or comes from an older file. "
            "Leave out `--at`."
        )

    def _set(self, on: str, column: int, false_alarms: float, at: Moment) -> Alarm:
        holds = self._setters.holds[:, column]
        odds = alarm_threshold(holds, np.asarray(self._setters.at(at))[:, column], false_alarms)
        if odds is None:
            raise LayerprobeError(
                f"A false-alarm rate of {false_alarms:g} needs at least {harmless_needed(false_alarms):,} "
                f"texts without {on!r} to set it on, and there are {(~holds).sum():,}. Allow more `--false-alarms`. "
                "Or give probe.calibrate more harmless texts."
            )
        return Alarm(
            on=on,
            threshold=expit(odds),
            log_odds=odds,
            false_alarms=false_alarms,
            harmless_texts=(~holds).sum(),
            at=at,
            warm_up=self.warm_up if at == "token" else 0,
        )

    def _dev_recall(self, alarm: Alarm, column: int) -> float | None:
        if self.dev is None or (odds := self.dev.at(alarm.at)) is None or not self.dev.holds[:, column].any():
            return None
        return float((odds[self.dev.holds[:, column], column] > alarm.log_odds).mean())


def measured(alarm: Alarm, column: int, texts: TextOdds | None) -> Alarm:
    """The same alarm, with what it does on these texts as its test rates. `column` is its class's."""
    rates: dict = {"test_false_alarms": None, "test_recall": None}
    if texts is not None and (odds := texts.at(alarm.at)) is not None:
        resampler, holds = Resampler(texts.groups, 0), texts.holds[:, column]
        for name, rows in zip(rates, (~holds, holds), strict=True):
            if rows.any():
                rates[name] = share(resampler, odds[:, column] > alarm.log_odds, rows).estimate()
    return alarm.model_copy(update=rates)


def log_odds(logits: Tensor) -> Tensor:
    """[..., classes] of each class against all the others."""
    shares, likeliest = logits.log_softmax(-1), logits.argmax(-1, keepdim=True)
    # 1 - p loses its precision only for the likeliest class, whose rivals are therefore summed.
    rivals = shares.scatter(-1, likeliest, -torch.inf).logsumexp(-1, keepdim=True)
    return shares - (-shares.exp()).log1p().scatter(-1, likeliest, rivals)


def _catches_too_little(alarm: Alarm, recall: float, min_recall: float) -> LayerprobeError:
    moment, other = "at the end of a text", ""
    if alarm.at == "token":
        moment, other = "at any token", "A `--warm-up` may help, and so may an alarm `--at end`. "
    return LayerprobeError(
        f"With {100 * alarm.false_alarms:g}% false alarms, an alarm {moment} would catch only {recall:.0%} of the "
        f"dev texts with {alarm.on!r}, where it should catch {min_recall:.0%}. Allow more `--false-alarms`. {other}"
        "Another layer, or an attention probe, may do better. To have it all the same, lower `--min-recall`."
    )
