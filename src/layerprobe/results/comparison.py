"""Several runs side by side."""

from layerprobe.results.record import Estimate, Record
from layerprobe.results.result import Result


class Compared(Record):
    name: str  # unique within the comparison
    result: Result
    link: str | None = None  # its report, relative to the comparison's page


class Difference(Record):
    """First minus second, each at the site that its verdict judges, paired over the same test rows."""

    first: str
    second: str
    first_layer: int
    second_layer: int
    first_site: str = ""  # a site's key, an array's name, or "chosen" where each fold chose its own
    second_site: str = ""
    score: Estimate


class Comparison(Record):
    runs: list[Compared]
    differences: list[Difference] = []
    warnings: list[str] = []
    failures: dict[str, str] = {}  # a grid's failed or unfinished cells, with the cause
    just_failed: list[str] = []  # those of them that were tried this time


class CellPlan(Record):
    """What running a study would do for one cell."""

    cell: int
    name: str
    bytes: int  # of states that neither the store nor an earlier cell provides
    state: str  # "done", "to run", "to erase or steer", or "would fail: ..."
