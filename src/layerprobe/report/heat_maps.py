"""Heat maps as plain data, which a page shows as a table and a figure as a picture. Each shows one statistic."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import matplotlib
from matplotlib.colors import Colormap, to_hex

from layerprobe.errors import LayerprobeError, listing, suggestion
from layerprobe.report import sites, wording
from layerprobe.report.layer_rows import statistics
from layerprobe.results.comparison import Compared, Comparison
from layerprobe.results.layers import LayerResult
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result
from layerprobe.site import position_name

_ON_THE_PAGE = ("score", "selectivity", "margin", "control")
_NARROWEST_SCALE = 0.01
_DARK = 0.5  # the brightness below which a square takes white text

Square = tuple[str, str]  # the names of its row and column


class Scale(NamedTuple):
    palette: str
    low: float
    high: float


@dataclass(frozen=True)
class HeatMap:
    title: str
    subject: str
    x_label: str
    y_label: str
    rows: Sequence[str]
    columns: Sequence[str]
    values: Mapping[Square, Estimate]
    outlined: frozenset[Square]  # the best on dev
    start: float | None = None  # a value that the scale reaches down to, however high the others are
    ordered: bool = True  # whether the columns are layers, of which a crowded axis may name only some
    unit: str = ""  # of the values, where the title does not give it

    @cached_property
    def scale(self) -> Scale:
        """Blue for more. Where there are negative values, zero is white and they are red."""
        values = [estimate.value for estimate in self.values.values()]
        if min(values) < 0:
            reach = max(*map(abs, values), _NARROWEST_SCALE)
            return Scale("RdBu", -reach, reach)
        low = min(values) if self.start is None else min(*values, self.start)
        return Scale("Blues", low, max(*values, low + _NARROWEST_SCALE))

    def colours(self, value: float) -> tuple[str, str]:
        """Of a square, and of the text on it."""
        palette, low, high = self.scale
        red, green, blue, _ = _palette(palette)((value - low) / (high - low))
        brightness = 0.299 * red + 0.587 * green + 0.114 * blue
        return to_hex((red, green, blue)), "#fff" if brightness < _DARK else "#000"


@cache
def _palette(name: str) -> Colormap:
    return matplotlib.colormaps[name]  # a new copy at each look-up


def heads(result: Result, statistic: str) -> list[HeatMap]:
    """Layer by head, at the position that the verdict reads."""
    offset = result.verdict.offset
    entries = [entry for entry in result.layers if entry.site == "head" and entry.offset == offset]
    entries.sort(key=lambda entry: entry.index or 0)
    where = "" if sites.offsets(result) == [0] else f" at {position_name(offset)}"
    return _of_run(result, statistic, f"of each head{where}", "Head", [(str(e.index), e) for e in entries])


def positions(result: Result, statistic: str) -> list[HeatMap]:
    """Layer by position. Where a layer has several sites, its best on dev at that position stands for it."""
    offsets = sites.offsets(result)
    if len(offsets) == 1:
        return []
    entries = [
        (sites.offset_name(offset), entry)
        for offset in offsets
        for entry in sites.best_by_layer(result, offset)
    ]
    which = "head" if sites.components(result) == ["head"] else "site"
    title = (
        "by position" if len(entries) == len(result.layers) else f"of the best {which} on dev, by position"
    )
    return _of_run(result, statistic, title, "Offset (words)", entries)


MAPS: dict[str, Callable[[Result, str], list[HeatMap]]] = {"heads": heads, "positions": positions}


def _of_run(
    result: Result, statistic: str, title: str, y_label: str, entries: list[tuple[str, LayerResult]]
) -> list[HeatMap]:
    squares = {(row, str(entry.layer)): entry for row, entry in entries}
    values = _measured(squares, statistic)
    if not values:
        return []
    guess = next((result.baselines[key] for key in wording.GUESSES if key in result.baselines), None)
    start = guess.score.value if guess and statistic == "score" else _natural_start(statistic)
    return [
        HeatMap(
            title=f"{wording.measure_name(result, statistic)} {title}",
            subject=wording.title(result),
            x_label="Layer",
            y_label=y_label,
            rows=list(dict.fromkeys(row for row, _ in squares)),
            columns=[str(layer) for layer in sorted({entry.layer for _, entry in entries})],
            values=values,
            outlined=frozenset(at for at, entry in squares.items() if entry.place == result.verdict.place),
            start=start,
        )
    ]


def runs(comparison: Comparison, statistic: str) -> list[HeatMap]:
    """Run by layer. Runs with another metric, and those over named arrays, get a map and a scale of their own."""
    groups: dict[tuple[str, bool], list[Compared]] = {}
    for run in comparison.runs:
        groups.setdefault((run.result.metric, run.result.ordered), []).append(run)
    maps = (_of_runs(group, statistic) for group in groups.values())
    return [heat_map for heat_map in maps if heat_map.values]


def _of_runs(group: list[Compared], statistic: str) -> HeatMap:
    first = group[0].result
    squares: dict[Square, LayerResult] = {}
    outlined = set()
    for run in group:
        row = sites.with_profile_note(run.name, run.result)
        for entry in sites.profile(run.result):
            square = (row, str(entry.layer) if first.ordered else entry.place.label)
            squares[square] = entry
            if entry.place == run.result.verdict.place:
                outlined.add(square)
    columns = list(dict.fromkeys(column for _, column in squares))
    title = wording.measure_name(first, statistic)
    if _natural_start(statistic) is not None:
        title += f", in {wording.metric_phrase(first.metric)}"
    values = _measured(squares, statistic)
    return HeatMap(
        title=title,
        subject=wording.shared_title([run.result for run in group]),
        x_label=sites.heading(first),
        y_label="",
        rows=list(dict.fromkeys(row for row, _ in squares)),
        columns=sorted(columns, key=int) if first.ordered else columns,
        values=values,
        outlined=frozenset(outlined & set(values)),
        start=_natural_start(statistic),
        ordered=first.ordered,
    )


def _measured(squares: Mapping[Square, LayerResult], statistic: str) -> dict[Square, Estimate]:
    found = {square: statistics(entry).get(statistic) for square, entry in squares.items()}
    return {square: estimate for square, estimate in found.items() if estimate is not None}


def _natural_start(statistic: str) -> float | None:
    """A difference of scores is read against zero."""
    return 0.0 if statistic in ("selectivity", "margin") or statistic.startswith("over_") else None


def comparison_statistic(comparison: Comparison) -> str:
    """The statistic that is shown unless the user chooses: one that every run has."""
    return "selectivity" if all(run.result.peaks.selectivity for run in comparison.runs) else "margin"


def require_measured(results: Iterable[Result], statistic: str) -> None:
    known = dict.fromkeys(name for result in results for entry in result.layers for name in statistics(entry))
    if statistic not in known:
        raise LayerprobeError(
            f"`--statistic {statistic!r}` was not measured. "
            f"Choose from: {listing(known, 40)}.{suggestion(statistic, known)}"
        )


def choices(make: Callable[[str], list[HeatMap]], first: str) -> dict[str, list[HeatMap]]:
    """The maps that a page offers, by statistic, starting with the one that it opens on."""
    offered = {statistic: make(statistic) for statistic in dict.fromkeys([first, *_ON_THE_PAGE])}
    return {statistic: maps for statistic, maps in offered.items() if maps}
