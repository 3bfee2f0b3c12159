"""When a monitor raises its alarm."""

from typing import Literal

from layerprobe.results.record import Estimate, Record

Moment = Literal["token", "end"]


class Alarm(Record):
    """A text raises it if its score for the class `on` exceeds the threshold."""

    on: str
    threshold: float  # a probability
    log_odds: float  # the same, which keeps its precision near 1
    false_alarms: float  # the share of harmless whole texts that was allowed to raise it
    harmless_texts: int  # those that it was set on
    at: Moment = "token"  # which score counts: the running one at any token, or that of the finished text
    warm_up: int = 0  # tokens at the start of a text that cannot raise it
    test_false_alarms: Estimate | None = None  # the share of harmless test texts that do raise it
    test_recall: Estimate | None = None  # and of the test texts that should
