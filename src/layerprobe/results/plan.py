"""What a sweep would do, worked out from the model's config and the data."""

from typing import Literal

from layerprobe.results.record import Record


class SweepPlan(Record):
    """Sizes are estimates, in bytes."""

    path: Literal["stored", "streamed"]
    reason: str | None = None  # why it streams, where that was not asked for
    dtype: str
    device: str
    weights: int  # of the whole model
    states: int  # of every site, the untrained twin's included
    memory: int  # at the peak, on this path
    free_memory: int
    disk: int  # on this path, counting states that the store may already have
    notes: list[str] = []
