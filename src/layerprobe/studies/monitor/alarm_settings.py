"""What a probe knows of when to raise an alarm."""

from dataclasses import dataclass

from layerprobe.errors import LayerprobeError, listing
from layerprobe.evidence.alarms import Calibration
from layerprobe.results.alarm import Alarm

FALSE_ALARMS = 0.01


@dataclass(repr=False)
class AlarmSettings:
    classes: list[str]
    calibration: Calibration | None = None
    alarm: Alarm | None = None  # the one that was chosen

    @property
    def warm_up(self) -> int:
        return self.calibration.warm_up if self.calibration else 0

    def watched_class(self, on: object) -> str:
        """The class that is named; or else that of the chosen alarm, or the second of two."""
        if not self.classes:
            raise LayerprobeError("An alarm is raised for a class, and this probe predicts numbers.")
        if on is None and (self.alarm or len(self.classes) == 2):
            return self.alarm.on if self.alarm else self.classes[1]
        if on is None or str(on) not in self.classes:
            problem = "Name the class that raises the alarm" if on is None else f"There is no class {on!r}"
            raise LayerprobeError(f"{problem}. The probe knows: {listing(self.classes)}.")
        return str(on)

    def alarm_for(self, on: object, false_alarms: float | None) -> Alarm:
        """Whatever is not given stays as in the chosen alarm."""
        watched = self.watched_class(on)
        if self.calibration is None:
            raise LayerprobeError(
                "This probe has no threshold yet. Call probe.calibrate() first, or give stopping a threshold."
            )
        if false_alarms is None:
            false_alarms = self.alarm.false_alarms if self.alarm else FALSE_ALARMS
        return self.calibration.alarm(self.classes, watched, false_alarms)
