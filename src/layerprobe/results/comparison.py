"""Several runs side by side."""

from layerprobe.results.record import Estimate, Record
from layerprobe.results.result import Result


class Compared(Record):
    name: str  # unique within the comparison
    result: Result
    link: str | None = None  # its report, relative to the comparison's page


class Difference(Record):
    """First minus second, each at its own best dev layer, paired over the same test rows."""

    first: str
    second: str
    first_layer: int
    second_layer: int
    score: Estimate


class Comparison(Record):
    runs: list[Compared]
    differences: list[Difference] = []
    warnings: list[str] = []
    failures: dict[str, str] = {}  # a grid's failed or unfinished cells, with the cause
