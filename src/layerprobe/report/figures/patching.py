"""A patching run's figures: maps side by side, each standing on the example sentence. Sizes are in inches."""

import math
import textwrap
from collections.abc import Callable, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from layerprobe.report import patch_maps
from layerprobe.report.figures.drawing import draw_titles
from layerprobe.report.figures.heat_maps import SCALE_WIDTH, compose_maps, draw_scale, draw_squares
from layerprobe.report.figures.style import PaperFigure, fitted, house_style, label, widest
from layerprobe.report.patch_maps import PatchMap
from layerprobe.results.result import Result

_LEFT, _TOP, _KEY = 0.7, 0.65, 0.3
_ROW, _LINE = 0.24, 0.15
_LEAST_WIDTH, _LEAST_HEIGHT, _WIDEST_FIGURE = 2.8, 1.2, 13
_LONGEST_LINE, _MOST_FLAT_COLUMNS = 12, 14
_UPRIGHT_COLUMN = 0.36


def patching_figures(result: Result) -> dict[str, Callable[[], Figure]]:
    """What draws each of the run's figures. `patching` is the overview with its controls."""
    figures = {
        name: partial(
            _over_sentence, result, patch_maps.sentence_maps(result, with_controls=name == "patching")
        )
        for name in ("overview", "patching")
    }
    if heads := patch_maps.head_maps(result, "whole"):
        figures["heads"] = partial(compose_maps, heads)
    return dict(figures)


def _over_sentence(result: Result, maps: Sequence[PatchMap]) -> Figure:
    words = [patch_maps.region_words(result, position) for position in patch_maps.positions(result)]
    is_flat = len(words) <= _MOST_FLAT_COLUMNS
    ticks = [_tick(some, is_flat) for some in words]
    longest = widest(ticks)
    below = 0.25 + (_LINE * max(tick.count("\n") + 1 for tick in ticks) if is_flat else longest)
    map_width = max(_LEAST_WIDTH, len(ticks) * (max(longest + 0.12, 0.45) if is_flat else _UPRIGHT_COLUMN))
    map_height = max(_LEAST_HEIGHT, _ROW * len(maps[0].rows))
    across = min(len(maps), max(1, int(_WIDEST_FIGURE // (_LEFT + map_width))))
    width = across * (_LEFT + map_width) + SCALE_WIDTH
    height = math.ceil(len(maps) / across) * (_TOP + map_height + below) + _KEY
    with house_style():
        figure = PaperFigure(figsize=(width, height))

        def add_axes(left: float, row: int, inches: float) -> Axes:
            bottom = height - (row + 1) * (_TOP + map_height) - row * below
            return figure.add_axes((left / width, bottom / height, inches / width, map_height / height))

        for number, heat_map in enumerate(maps):
            row, column = divmod(number, across)
            axes = add_axes(_LEFT + column * (_LEFT + map_width), row, map_width)
            squares = draw_squares(axes, heat_map)
            _draw_axes(axes, heat_map, ticks, is_flat)
            draw_titles(axes, heat_map.title, heat_map.subject, map_width + _LEFT - 0.15)
        bar = add_axes(width - SCALE_WIDTH + 0.15, 0, 0.13)
        draw_scale(bar, squares, patch_maps.UNIT)
        key, points = fitted(_key(result, maps), width - _LEFT - 0.05, 8)
        figure.text(_LEFT / width, 0.12 / height, key, fontsize=points, color="#555555")
    return figure


def _tick(words: list[str], is_flat: bool) -> str:
    """The base's words, above the source's where they differ."""
    texts = [label(text, 2 * _LONGEST_LINE) for text in words]
    if not is_flat:
        return " / ".join(texts)
    return " /\n".join(textwrap.fill(text, _LONGEST_LINE) for text in texts)


def _draw_axes(axes: Axes, heat_map: PatchMap, ticks: Sequence[str], is_flat: bool) -> None:
    axes.set_xticks(range(len(ticks)), ticks, rotation=0 if is_flat else 90)
    axes.set_yticks(range(len(heat_map.rows)), heat_map.rows)
    axes.set_ylabel(heat_map.y_label)
    for row, column in heat_map.flagged:
        _, ink = heat_map.colours(heat_map.values[row, column].value)
        place = (heat_map.columns.index(column) + 0.4, heat_map.rows.index(row))
        axes.text(*place, "!", ha="center", va="center", fontsize=8, fontweight="bold", color=ink)


def _key(result: Result, maps: Sequence[PatchMap]) -> str:
    example = patch_maps.summary_of(result).example
    ends = (label(text.strip(), 20) for text in (example.base_next, example.source_next))
    key = f"Continuations: {' / '.join(ends)}. Outlined: best on dev."
    return f"{key} ! Outdoes the whole state." if any(heat_map.flagged for heat_map in maps) else key
