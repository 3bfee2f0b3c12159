"""The building blocks of a result."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Plain, frozen data that survives JSON unchanged."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Estimate(Record):
    """A value with its 95% interval. The bounds are None when the test set is too small for one."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def above_zero(self) -> bool:
        return self.low is not None and self.low > 0
