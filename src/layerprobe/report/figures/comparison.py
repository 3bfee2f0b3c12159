"""Charts of several runs."""

from collections.abc import Callable
from typing import NamedTuple

from layerprobe.report import sites, wording
from layerprobe.report.figures.panels import MOST_NAMES, Panel, curve, legible, nth_style
from layerprobe.results.comparison import Compared, Comparison
from layerprobe.results.layers import LayerResult
from layerprobe.results.result import Result

COMPARISON_FIGURES = ("by_layer", "by_depth", "by_name", "heat_map")
_MOST_CURVES = 6


class _Facet(NamedTuple):
    """What the runs in one panel share."""

    measure: str
    title: str
    y_label: str


class _Axis(NamedTuple):
    label: str
    place: Callable[[Result, LayerResult], float | None]  # None for a site that is left out
    ticks: dict[float, str]
    by_name: bool = False


def comparison_figures(comparison: Comparison) -> dict[str, list[Panel]]:
    """Curves for the runs whose sites have an order, and points by name for the others."""
    ordered = [run for run in comparison.runs if run.result.ordered]
    figures = {
        "by_layer": _panels(ordered, _layer_axis),
        "by_depth": _panels([run for run in ordered if run.result.model.depth], _depth_axis),
        "by_name": _panels([run for run in comparison.runs if not run.result.ordered], _name_axis),
    }
    return {name: panels for name, panels in figures.items() if panels}


def _layer_axis(runs: list[Compared]) -> _Axis:
    ticks: dict[float, str] = {layer: str(layer) for run in runs for layer in sites.layer_numbers(run.result)}
    return _Axis("Layer", lambda _, entry: entry.layer, ticks)


def _depth_axis(_: list[Compared]) -> _Axis:
    label = "Relative depth (layer / last layer)"
    return _Axis(label, lambda result, entry: entry.layer / (result.model.depth or 1), {})


def _name_axis(runs: list[Compared]) -> _Axis:
    """Arrays meet by name, since their numbers only count them."""
    names = dict.fromkeys(entry.place.label for run in runs for entry in run.result.layers)
    if len(names) > MOST_NAMES:
        share = max(1, MOST_NAMES // len(runs))
        names = dict.fromkeys(entry.place.label for run in runs for entry in sites.at_most(run.result, share))
    rows = {name: row for row, name in enumerate(names)}
    ticks: dict[float, str] = {row: name for name, row in rows.items()}
    return _Axis("Array", lambda _, entry: rows.get(entry.place.label), ticks, by_name=True)


def _panels(runs: list[Compared], make_axis: Callable[[list[Compared]], _Axis]) -> list[Panel]:
    """One panel for each measure, so that none shares an axis; with many runs, for each property too."""
    groups: dict[str, list[Compared]] = {}
    for run in runs:
        groups.setdefault(run.result.method.label if len(runs) > _MOST_CURVES else "", []).append(run)
    return [panel for group in groups.values() for panel in _group_panels(group, make_axis(group))]


def _group_panels(group: list[Compared], axis: _Axis) -> list[Panel]:
    members: dict[_Facet, list[Compared]] = {}
    for run in group:
        for facet in _facets(run.result):
            members.setdefault(facet, []).append(run)
    styles = {run.name: nth_style(index) for index, run in enumerate(group)}
    panels = []
    for facet, runs in members.items():
        curves = []
        for run in runs:
            placed = [(axis.place(run.result, entry), entry) for entry in sites.profile(run.result)]
            points = [(x, getattr(entry, facet.measure)) for x, entry in placed if x is not None]
            curves.append(curve(sites.with_profile_note(run.name, run.result), points, styles[run.name]))
        panels.append(
            Panel(
                facet.title,
                axis.label,
                facet.y_label,
                curves if axis.by_name else legible(curves),
                ticks=axis.ticks,
                zero=facet.measure != "score",
                by_name=axis.by_name,
                subject=wording.shared_title([run.result for run in runs]),
            )
        )
    return panels


def _facets(result: Result) -> list[_Facet]:
    metric = wording.METRICS[result.metric]
    if result.peaks.selectivity:
        lead = _Facet("selectivity", "Selectivity", f"{metric} − control")
    else:
        lead = _Facet("margin", "Margin", f"{metric} − best baseline")
    return [_Facet("score", metric, metric), lead]
