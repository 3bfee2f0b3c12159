"""The scores that --by breaks down, where the verdict reads them."""

from layerprobe.report import sites
from layerprobe.results.layers import Slice
from layerprobe.results.result import Result


def by_column(result: Result) -> dict[str, list[Slice]]:
    entry, _ = sites.judged_with(result, "slices")
    columns: dict[str, list[Slice]] = {}
    for part in entry.slices:
        columns.setdefault(part.column, []).append(part)
    return columns


def at_most(parts: list[Slice], count: int) -> list[Slice]:
    """Those below chance and then the largest, in their own order."""
    ranked = sorted(parts, key=lambda part: (not part.below_chance, -part.rows))
    kept = {part.value for part in ranked[:count]}
    return [part for part in parts if part.value in kept]
