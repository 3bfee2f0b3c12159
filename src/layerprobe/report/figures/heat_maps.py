"""Heat maps to matplotlib, one beneath the other. Sizes are in inches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from layerprobe.report.figures.drawing import SLANT, draw_titles
from layerprobe.report.figures.style import TICK_POINTS, TITLE_POINTS, PaperFigure, house_style, label, widest
from layerprobe.report.heat_maps import HeatMap

_MOST_NUMBERED_COLUMNS, _MOST_NUMBERED_ROWS = 26, 32
SCALE_WIDTH = 1.1  # the room at the right of a map, for its colour bar
_TOP, _LEAST_WIDTH, _WIDEST_TITLE = 0.6, 4.8, 6
_LONGEST_ROW_NAME, _LONGEST_COLUMN_NAME = 80, 28
_TICK_ROOM = 0.26


class _Size(NamedTuple):
    left: float
    bottom: float
    width: float
    height: float


def compose_maps(maps: Sequence[HeatMap]) -> Figure:
    sizes = [_size(heat_map) for heat_map in maps]
    left = max(size.left for size in sizes)
    titles = min(widest((heat_map.title for heat_map in maps), TITLE_POINTS), _WIDEST_TITLE)
    width = max(left + max(size.width for size in sizes) + SCALE_WIDTH, left + titles + 0.1, _LEAST_WIDTH)
    height = sum(_TOP + size.height + size.bottom for size in sizes)
    with house_style():
        figure = PaperFigure(figsize=(width, height))
        top = height
        for heat_map, size in zip(maps, sizes, strict=True):
            bottom = top - _TOP - size.height
            axes = figure.add_axes((left / width, bottom / height, size.width / width, size.height / height))
            squares = draw_squares(axes, heat_map)
            _draw_axes(axes, heat_map, size)
            draw_titles(axes, heat_map.title, heat_map.subject, width - left - 0.05)
            bar = ((left + size.width + 0.15) / width, bottom / height, 0.13 / width, size.height / height)
            draw_scale(figure.add_axes(bar), squares, heat_map.unit)
            top = bottom - size.bottom
    return figure


def _is_numbered(heat_map: HeatMap) -> bool:
    return len(heat_map.columns) <= _MOST_NUMBERED_COLUMNS and len(heat_map.rows) <= _MOST_NUMBERED_ROWS


def _size(heat_map: HeatMap) -> _Size:
    columns, rows = len(heat_map.columns), len(heat_map.rows)
    if _is_numbered(heat_map):
        width, height = 0.42 * columns, 0.3 * rows
    else:
        width, height = 0.2 * columns, 0.18 * rows
    row_names = widest(label(name, _LONGEST_ROW_NAME) for name in heat_map.rows)
    left, bottom = row_names + (0.55 if heat_map.y_label else 0.3), 0.6
    if not heat_map.ordered:
        slanted = widest(label(name, _LONGEST_COLUMN_NAME) for name in heat_map.columns)
        left, bottom = max(left, 0.85 * slanted), bottom + 0.6 * slanted
    return _Size(left, bottom, max(width, 2.4), max(height, 0.9))


def draw_squares(axes: Axes, heat_map: HeatMap) -> QuadMesh:
    values = np.full((len(heat_map.rows), len(heat_map.columns)), np.nan)
    for (row, column), estimate in heat_map.values.items():
        y, x = heat_map.rows.index(row), heat_map.columns.index(column)
        values[y, x] = estimate.value
        if _is_numbered(heat_map):
            _, ink = heat_map.colours(estimate.value)
            axes.text(x, y, f"{estimate.value:z.2f}", ha="center", va="center", fontsize=7.5, color=ink)
        if (row, column) in heat_map.outlined:
            outline = Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, edgecolor="#E69F00", linewidth=2.2)
            axes.add_patch(outline).set(zorder=4, clip_on=False)
    axes.set_facecolor("#D9D9D9")  # not measured
    x_edges, y_edges = np.arange(values.shape[1] + 1) - 0.5, np.arange(values.shape[0] + 1) - 0.5
    palette, low, high = heat_map.scale
    squares = axes.pcolormesh(
        x_edges, y_edges, values, cmap=palette, vmin=low, vmax=high, edgecolors="white", lw=0.5
    )
    axes.set(xlim=(x_edges[0], x_edges[-1]), ylim=(y_edges[-1], y_edges[0]))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return squares


def draw_scale(axes: Axes, squares: QuadMesh, unit: str) -> None:
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=3)
    axes.figure.colorbar(squares, cax=axes, ticks=ticks).set_label(unit, fontsize=TICK_POINTS)


def _draw_axes(axes: Axes, heat_map: HeatMap, size: _Size) -> None:
    columns = [label(name, _LONGEST_COLUMN_NAME) for name in heat_map.columns]
    if heat_map.ordered:
        step = math.ceil(_TICK_ROOM * len(columns) / size.width)
        axes.set_xticks(range(0, len(columns), step), columns[::step])
    else:
        axes.set_xticks(range(len(columns)), columns, **SLANT)
    axes.set_yticks(range(len(heat_map.rows)), [label(name, _LONGEST_ROW_NAME) for name in heat_map.rows])
    keys = ["outlined: best on dev"] if heat_map.outlined else []
    if len(heat_map.values) < len(heat_map.rows) * len(heat_map.columns):
        keys.append("grey: not measured")
    x_label = f"{heat_map.x_label} ({'; '.join(keys)})" if keys else heat_map.x_label
    axes.set(xlabel=x_label, ylabel=heat_map.y_label)
