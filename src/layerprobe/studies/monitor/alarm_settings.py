"""What a probe knows of when to raise an alarm."""

from dataclasses import dataclass
from typing import get_args

from layerprobe.errors import LayerprobeError, listing
from layerprobe.evidence.alarms import Calibration
from layerprobe.evidence.detection import FALSE_ALARMS, alarm_class
from layerprobe.progress import log
from layerprobe.results.alarm import Alarm, Moment

_MIN_RECALL = 0.2


@dataclass(repr=False)
class AlarmSettings:
    classes: list[str]
    named: str | None = None  # the class that the sweep was given
    calibration: Calibration | None = None
    alarm: Alarm | None = None  # the one that was chosen
    at: Moment | None = None  # if the user has said
    min_recall: float = _MIN_RECALL

    @property
    def warm_up(self) -> int:
        return self.calibration.warm_up if self.calibration else 0

    @property
    def known_class(self) -> str | None:
        """That of the chosen alarm, or the sweep's, or one that is beyond doubt."""
        return self.alarm.on if self.alarm else alarm_class(self.classes, self.named)

    def watched_class(self, on: object) -> str:
        if not self.classes:
            raise LayerprobeError("An alarm is raised for a class, and this probe predicts numbers.")
        watched = self.known_class if on is None else alarm_class(self.classes, on)
        if watched is None:
            raise LayerprobeError(
                f"Name the class that raises the alarm. The probe knows: {listing(self.classes)}. "
                "In export, give it as `--alarm-on`. In calibrate and stopping, give it as on=."
            )
        return watched

    def alarm_for(
        self,
        on: object,
        false_alarms: float | None,
        at: Moment | None = None,
        min_recall: float | None = None,
    ) -> Alarm:
        """Whatever is not given stays as it was chosen."""
        watched = self.watched_class(on)
        if self.calibration is None:
            raise LayerprobeError(
                "This probe has no threshold yet. Call probe.calibrate() first, or give stopping a threshold."
            )
        if false_alarms is None:
            false_alarms = self.alarm.false_alarms if self.alarm else FALSE_ALARMS
        least, at = self.min_recall if min_recall is None else min_recall, at or self.at
        alarm = self.calibration.alarm(self.classes, watched, false_alarms, at, least)
        if alarm.at == "end" and at is None and (texts := self.calibration.dev) and texts.odds is not None:
            log.warning(
                "This probe's running scores catch too little, so its alarm is raised at the end of a text, and "
                "stops no generation early."
            )
        return alarm


def check_alarm_options(false_alarms: float | None, at: str | None, min_recall: float | None) -> None:
    if false_alarms is not None and not 0 < false_alarms < 1:
        raise LayerprobeError(f"`--false-alarms` is a share between 0 and 1, like 0.05, not {false_alarms}.")
    if at not in (None, *get_args(Moment)):
        raise LayerprobeError(f"`--at` is token or end, not {at!r}.")
    if min_recall is not None and not 0 <= min_recall <= 1:
        raise LayerprobeError(f"`--min-recall` is a share from 0 to 1, not {min_recall}.")
