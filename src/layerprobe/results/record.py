"""The building blocks of a result: an estimate, a place in the network, and a monitor's alarm."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from layerprobe.site import Component, Site


class Record(BaseModel):
    """Plain, frozen data that survives JSON unchanged.

    A field that a later release adds is kept as it is, so adding one needs no new format.
    """

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)


class Estimate(Record):
    """A value with its 95% interval. The bounds are None when the test set is too small for one."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def above_zero(self) -> bool:
        return self.low is not None and self.low > 0

    @property
    def below_zero(self) -> bool:
        return self.high is not None and self.high < 0

    def is_above(self, level: float) -> bool:
        """Reliably so: its whole interval is."""
        return self.low is not None and self.low > level


class AtSite(Record):
    """A record of one place in the network."""

    layer: int
    site: Component = "residual"
    index: int | None = None  # a head's number, from 0
    offset: int = 0  # in words from the row's own
    name: str | None = None  # of a named array

    @property
    def place(self) -> Site:
        return Site(self.layer, self.site, self.index, self.offset, self.name)


def site_fields(site: Site) -> dict[str, Any]:
    """The keywords that put an `AtSite` record there."""
    where = {"layer": site.layer, "site": site.component, "index": site.index, "offset": site.offset}
    return where | {"name": site.name}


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
