"""Figures of several runs."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from layerprobe.report import wording
from layerprobe.report.figures.drawing import PaperFigure, house_style, label
from layerprobe.report.figures.panels import Curve, Panel, curve, nth_style
from layerprobe.results.comparison import Compared, Comparison
from layerprobe.results.result import Result

COMPARISON_FIGURES = ("by_layer", "by_depth", "heat_map")
_MOST_NUMBERED_COLUMNS = 26
_MOST_CURVES = 6


def comparison_figures(comparison: Comparison) -> dict[str, Sequence[Panel] | Figure]:
    if not comparison.runs:
        return {}
    figures: tuple[Sequence[Panel] | Figure, ...] = (
        _overlay(comparison, relative=False),
        _overlay(comparison, relative=True),
        _heat_map(comparison),
    )
    return {name: figure for name, figure in zip(COMPARISON_FIGURES, figures, strict=True) if figure}


def _headline(result: Result) -> str:
    return "selectivity" if result.peaks.selectivity else "margin"


def _overlay(comparison: Comparison, *, relative: bool) -> list[Panel]:
    """One panel for each measure, so that none shares an axis; with many runs, for each property too."""
    facets: dict[str, list[Compared]] = {}
    for run in comparison.runs:
        crowded = len(comparison.runs) > _MOST_CURVES
        facets.setdefault(f": {run.result.method.label}" if crowded else "", []).append(run)
    curves: dict[tuple[str, str, bool], list[Curve]] = {}
    for facet, runs in facets.items():
        for index, run in enumerate(runs):
            result, metric = run.result, wording.METRICS[run.result.metric]
            if not (scale := result.model.depth if relative else 1):
                continue
            headline = _headline(result)
            lead = f"{metric} − {'control' if headline == 'selectivity' else 'best baseline'}"
            for measure, title, y_label in [
                ("score", metric, metric),
                (headline, headline.capitalize(), lead),
            ]:
                points = ((entry.layer / scale, getattr(entry, measure)) for entry in result.layers)
                panel = curves.setdefault((title + facet, y_label, measure != "score"), [])
                panel.append(curve(run.name, points, nth_style(index)))
    x_label = "Relative depth (layer / last layer)" if relative else "Layer"
    ticks: dict[float, str] = {} if relative else {layer: str(layer) for layer in _layers(comparison)}
    return [
        Panel(title, x_label, y_label, lines, ticks=ticks, zero=is_lead)
        for (title, y_label, is_lead), lines in curves.items()
    ]


def _layers(comparison: Comparison) -> list[int]:
    return sorted({entry.layer for run in comparison.runs for entry in run.result.layers})


def _heat_map(comparison: Comparison) -> Figure:
    """Each run's selectivity, or margin where it has none, with its best layer on dev outlined."""
    runs, layers = comparison.runs, _layers(comparison)
    values = np.full((len(runs), len(layers)), np.nan)
    for row, run in zip(values, runs, strict=True):
        for entry in run.result.layers:
            if found := getattr(entry, _headline(run.result)):
                row[layers.index(entry.layer)] = found.value
    kinds = sorted({_headline(run.result) for run in runs}, reverse=True)
    names = [
        label(run.name, 70) + (" (margin)" if len(kinds) > 1 and _headline(run.result) == "margin" else "")
        for run in runs
    ]
    reach = max(float(np.nanmax(np.abs(values))), 0.01)
    numbered = len(layers) <= _MOST_NUMBERED_COLUMNS
    left, top, bottom, right = 0.3 + 0.075 * max(map(len, names)), 0.45, 0.6, 0.9  # inches
    plot_width = max(len(layers) * 0.42 if numbered else 7, 2.4)
    plot_height = max(0.32 * len(runs), 0.9)
    width, height = left + plot_width + right, top + plot_height + bottom
    with house_style():
        figure = PaperFigure(figsize=(width, height))
        axes = figure.add_axes((left / width, bottom / height, plot_width / width, plot_height / height))
        axes.set_facecolor("#D9D9D9")  # not probed
        edges = np.arange(len(layers) + 1) - 0.5, np.arange(len(runs) + 1) - 0.5
        colours, lowest = ("RdBu", -reach) if np.nanmin(values) < 0 else ("Blues", 0)
        cells = axes.pcolormesh(
            *edges, values, cmap=colours, vmin=lowest, vmax=reach, edgecolors="white", lw=0.5
        )
        for (y, x), value in np.ndenumerate(values):
            if numbered and not np.isnan(value):
                colour = "white" if abs(value) > 0.6 * reach else "black"
                axes.text(x, y, f"{value:.2f}", ha="center", va="center", fontsize=7.5, color=colour)
        for y, run in enumerate(runs):
            x = layers.index(run.result.verdict.layer)
            corners = x + 0.46 * np.array([-1, 1, 1, -1]), y + 0.45 * np.array([-1, -1, 1, 1])
            axes.fill(*corners, fill=False, edgecolor="black", linewidth=1.4)
        step = 1 + len(layers) // (_MOST_NUMBERED_COLUMNS + 1)
        axes.set_xticks(range(0, len(layers), step), map(str, layers[::step]))
        axes.set_yticks(range(len(runs)), names)
        axes.set(xlim=edges[0][[0, -1]], ylim=edges[1][[-1, 0]], xlabel="Layer (outlined: best on dev)")
        axes.set_title(" or ".join(kinds).capitalize(), loc="left", y=1, pad=9, fontsize=10.5)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        scale = ((left + plot_width + 0.15) / width, bottom / height, 0.13 / width, plot_height / height)
        figure.colorbar(cells, cax=figure.add_axes(scale))
    return figure
