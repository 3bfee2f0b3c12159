"""Panels for the scores that --by breaks down."""

from layerprobe.report import sites, wording
from layerprobe.report.figures.panels import (
    BLACK,
    CONTROL,
    GREY,
    MOST_NAMES,
    Level,
    Panel,
    Style,
    curve,
    legible,
    nth_style,
    site_curve,
    site_panel,
)
from layerprobe.report.figures.style import label
from layerprobe.report.slices import at_most, by_column
from layerprobe.results.layers import Slice
from layerprobe.results.result import Result

_MOST_CURVES = 7


def slices(result: Result) -> list[Panel]:
    """For each column: its values where the verdict reads, and a few values at every site."""
    panels = []
    for column, parts in by_column(result).items():
        panels.append(_at_verdict(result, column, parts))
        if len(parts) <= _MOST_CURVES and len(result.layers) > 1:
            panels += _across_sites(result, column, parts)
    return panels


def _at_verdict(result: Result, column: str, parts: list[Slice]) -> Panel:
    entry, where = sites.judged_with(result, "slices")
    shown = list(enumerate(at_most(parts, MOST_NAMES)))
    below = [(row, part.score) for row, part in shown if part.below_chance]
    curves = [
        curve("Task", ((row, part.score) for row, part in shown if not part.below_chance)),
        curve("Task, reliably below chance", below, Style(BLACK, "X")),
        curve("Control task", ((row, part.control) for row, part in shown), CONTROL),
        curve("Best constant guess", ((row, part.baseline) for row, part in shown), Style(GREY, "D")),
    ]
    overall = "All test rows"
    if len(shown) < len(parts):
        overall += f" ({len(shown)} of {len(parts):,} values are shown)"
    return Panel(
        f"By {column}, at {where}",
        column,
        wording.METRICS[result.metric],
        curves,
        [Level(overall, entry.score.value)],
        ticks={row: f"{label(part.value, 14)} (n = {part.rows:,})" for row, part in shown},
        by_name=True,
    )


def _across_sites(result: Result, column: str, parts: list[Slice]) -> list[Panel]:
    curves = []
    for index, value in enumerate(part.value for part in parts):
        scores = [
            (entry.place, part.score)
            for entry in result.layers
            for part in entry.slices
            if (part.column, part.value) == (column, value)
        ]
        curves.append(site_curve(result, value, scores, nth_style(index)))
    metric = wording.METRICS[result.metric]
    return site_panel(result, f"{metric} by {column}", metric, legible(curves))
