"""Heat maps in matplotlib: one beneath the other, or side by side on an example sentence. Sizes are in inches."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from layerprobe.report.kit import wording
from layerprobe.report.kit.heat_maps import HeatMap, Sentence
from layerprobe.report.kit.style import (
    SLANT,
    TICK_POINTS,
    TITLE_POINTS,
    PaperFigure,
    draw_titles,
    fitted,
    house_style,
    widest,
)

_SCALE_WIDTH = 1.1  # the room at the right of a map, for its colour bar
_MOST_NUMBERED_COLUMNS, _MOST_NUMBERED_ROWS = 26, 32
_TOP, _LEAST_WIDTH, _WIDEST_TITLE = 0.6, 4.8, 6
_LONGEST_ROW_NAME, _LONGEST_COLUMN_NAME = 80, 28
_TICK_ROOM = 0.26
# Of the maps that stand on a sentence.
_LEFT, _ABOVE, _KEY = 0.7, 0.65, 0.3
_ROW, _LINE = 0.24, 0.15
_NARROWEST, _LOWEST, _WIDEST_FIGURE = 2.8, 1.2, 13
_LONGEST_LINE, _MOST_FLAT_COLUMNS = 12, 14
_UPRIGHT_COLUMN = 0.36


class _Size(NamedTuple):
    left: float
    bottom: float
    width: float
    height: float


def compose_maps(maps: Sequence[HeatMap]) -> Figure:
    return _on_sentence(maps, maps[0].sentence) if maps[0].sentence else _stacked(maps)


def _stacked(maps: Sequence[HeatMap]) -> Figure:
    sizes = [_size(heat_map) for heat_map in maps]
    left = max(size.left for size in sizes)
    titles = min(widest((heat_map.title for heat_map in maps), TITLE_POINTS), _WIDEST_TITLE)
    width = max(left + max(size.width for size in sizes) + _SCALE_WIDTH, left + titles + 0.1, _LEAST_WIDTH)
    height = sum(_TOP + size.height + size.bottom for size in sizes)
    with house_style():
        figure = PaperFigure(figsize=(width, height))
        top = height
        for heat_map, size in zip(maps, sizes, strict=True):
            bottom = top - _TOP - size.height
            axes = figure.add_axes((left / width, bottom / height, size.width / width, size.height / height))
            squares = _draw_squares(axes, heat_map)
            _draw_axes(axes, heat_map, size)
            draw_titles(axes, heat_map.title, heat_map.subject, width - left - 0.05)
            bar = ((left + size.width + 0.15) / width, bottom / height, 0.13 / width, size.height / height)
            _draw_scale(figure.add_axes(bar), squares, heat_map.unit)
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
    row_names = widest(wording.shortened(name, _LONGEST_ROW_NAME) for name in heat_map.rows)
    left, bottom = row_names + (0.55 if heat_map.y_label else 0.3), 0.6
    if not heat_map.ordered:
        slanted = widest(wording.shortened(name, _LONGEST_COLUMN_NAME) for name in heat_map.columns)
        left, bottom = max(left, 0.85 * slanted), bottom + 0.6 * slanted
    return _Size(left, bottom, max(width, 2.4), max(height, 0.9))


def _draw_axes(axes: Axes, heat_map: HeatMap, size: _Size) -> None:
    columns = [wording.shortened(name, _LONGEST_COLUMN_NAME) for name in heat_map.columns]
    if heat_map.ordered:
        step = math.ceil(_TICK_ROOM * len(columns) / size.width)
        axes.set_xticks(range(0, len(columns), step), columns[::step])
    else:
        axes.set_xticks(range(len(columns)), columns, **SLANT)
    axes.set_yticks(
        range(len(heat_map.rows)), [wording.shortened(name, _LONGEST_ROW_NAME) for name in heat_map.rows]
    )
    keys = ["outlined: best on dev"] if heat_map.outlined else []
    if len(heat_map.values) < len(heat_map.rows) * len(heat_map.columns):
        keys.append("grey: not measured")
    x_label = f"{heat_map.x_label} ({'; '.join(keys)})" if keys else heat_map.x_label
    axes.set(xlabel=x_label, ylabel=heat_map.y_label)


def _draw_squares(axes: Axes, heat_map: HeatMap) -> QuadMesh:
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


def _draw_scale(axes: Axes, squares: QuadMesh, unit: str) -> None:
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=3)
    axes.figure.colorbar(squares, cax=axes, ticks=ticks).set_label(unit, fontsize=TICK_POINTS)


def _on_sentence(maps: Sequence[HeatMap], sentence: Sentence) -> Figure:
    words = list(sentence.words.values())
    is_flat = len(words) <= _MOST_FLAT_COLUMNS
    ticks = [_tick(some, is_flat) for some in words]
    longest = widest(ticks)
    below = 0.25 + (_LINE * max(tick.count("\n") + 1 for tick in ticks) if is_flat else longest)
    map_width = max(_NARROWEST, len(ticks) * (max(longest + 0.12, 0.45) if is_flat else _UPRIGHT_COLUMN))
    map_height = max(_LOWEST, _ROW * len(maps[0].rows))
    across = min(len(maps), max(1, int(_WIDEST_FIGURE // (_LEFT + map_width))))
    width = across * (_LEFT + map_width) + _SCALE_WIDTH
    height = math.ceil(len(maps) / across) * (_ABOVE + map_height + below) + _KEY
    with house_style():
        figure = PaperFigure(figsize=(width, height))

        def add_axes(left: float, row: int, inches: float) -> Axes:
            bottom = height - (row + 1) * (_ABOVE + map_height) - row * below
            return figure.add_axes((left / width, bottom / height, inches / width, map_height / height))

        for number, heat_map in enumerate(maps):
            row, column = divmod(number, across)
            axes = add_axes(_LEFT + column * (_LEFT + map_width), row, map_width)
            squares = _draw_squares(axes, heat_map)
            _draw_sentence_axes(axes, heat_map, ticks, is_flat)
            draw_titles(axes, heat_map.title, heat_map.subject, map_width + _LEFT - 0.15)
        bar = add_axes(width - _SCALE_WIDTH + 0.15, 0, 0.13)
        _draw_scale(bar, squares, maps[0].unit)
        key, points = fitted(_key(maps, sentence), width - _LEFT - 0.05, 8)
        figure.text(_LEFT / width, 0.12 / height, key, fontsize=points, color="#555555")
    return figure


def _tick(words: list[str], is_flat: bool) -> str:
    """The base's words, above the source's where they differ."""
    texts = [wording.shortened(text, 2 * _LONGEST_LINE) for text in words]
    if not is_flat:
        return " / ".join(texts)
    return " /\n".join(textwrap.fill(text, _LONGEST_LINE) for text in texts)


def _draw_sentence_axes(axes: Axes, heat_map: HeatMap, ticks: Sequence[str], is_flat: bool) -> None:
    axes.set_xticks(range(len(ticks)), ticks, rotation=0 if is_flat else 90)
    axes.set_yticks(range(len(heat_map.rows)), heat_map.rows)
    axes.set_ylabel(heat_map.y_label)
    for row, column in heat_map.flagged:
        _, ink = heat_map.colours(heat_map.values[row, column].value)
        place = (heat_map.columns.index(column) + 0.4, heat_map.rows.index(row))
        axes.text(*place, "!", ha="center", va="center", fontsize=8, fontweight="bold", color=ink)


def _key(maps: Sequence[HeatMap], sentence: Sentence) -> str:
    ends = (wording.shortened(text.strip(), 20) for text in sentence.continuations)
    key = f"Continuations: {' / '.join(ends)}. Outlined: best on dev."
    return f"{key} ! Outdoes the whole state." if any(heat_map.flagged for heat_map in maps) else key
