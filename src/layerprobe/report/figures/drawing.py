"""Panels to matplotlib. Layout is by arithmetic: measuring text would cost a drawing pass."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import MaxNLocator, NullLocator

from layerprobe.report import wording
from layerprobe.report.figures.panels import BLACK, Curve, Panel, Style

# Inches. Every panel fills one cell of a grid, legend included, so a page can show cells apart.
CELL_WIDTH = 4.8
_LEFT, _RIGHT, _TOP, _PLOT_HEIGHT, _AXIS_TEXT, _LEGEND_LINE = 0.74, 0.14, 0.36, 2.45, 0.5, 0.185
_SLANT_PER_CHARACTER = 0.04
_MOST_TICKS = 17
_FALLBACK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Noto Sans Arabic", "Noto Sans Devanagari", "Noto Sans Thai"),
    *("Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "WenQuanYi Zen Hei", "Droid Sans Fallback"),
)


@cache
def _settings() -> dict[Any, Any]:
    installed = {font.name for font in fontManager.ttflist}
    return {
        "font.family": [
            "DejaVu Sans",
            *(name for name in _FALLBACK_FONTS if name in installed),
            "sans-serif",
        ],
        "font.size": 9.5,
        "text.parse_math": False,
        "text.usetex": False,
        "pdf.fonttype": 42,
        "ps.fonttype": 42,
        "svg.fonttype": "none",
        "svg.hashsalt": "layerprobe",
        "savefig.bbox": None,
        "figure.autolayout": False,
        "figure.constrained_layout.use": False,
        "figure.facecolor": "white",
        "axes.facecolor": "white",
        "axes.edgecolor": "#555555",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "axes.formatter.useoffset": False,
        "axes.formatter.use_mathtext": False,
        "grid.color": "#E8E8E8",
        "legend.fontsize": 8.5,
        "xtick.labelsize": 8.5,
        "ytick.labelsize": 8.5,
        **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], BLACK),
    }


@contextmanager
def house_style() -> Iterator[None]:
    """Our settings, for the length of a block. A script with no installed font is drawn as boxes."""
    with matplotlib.rc_context(_settings()), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", message="Glyph .* missing from|Matplotlib currently does not support"
        )
        yield


class PaperFigure(Figure):
    """A figure that keeps its fonts and plain text wherever the user later draws or saves it."""

    def draw(self, renderer: Any) -> None:
        with house_style():
            super().draw(renderer)

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with house_style():
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        # Notebooks only know how to show a Figure once pyplot is imported.
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=110)
        return picture.getvalue()


def label(text: str, most: int) -> str:
    """Text that fits, cut in the middle since names tend to differ at their ends."""
    text = wording.printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def grid_shape(panels: int) -> tuple[int, int]:
    """Rows and columns."""
    columns = 3 if panels == 3 else min(panels, 2)
    return math.ceil(panels / columns), columns


def compose(panels: Sequence[Panel]) -> Figure:
    """One figure of equal cells, filled row by row."""
    rows, columns = grid_shape(len(panels))
    below = max(_axis_text_height(panel) + _LEGEND_LINE * _legend_shape(panel)[0] for panel in panels) + 0.12
    cell_height = _TOP + _PLOT_HEIGHT + below
    width, height = columns * CELL_WIDTH, rows * cell_height
    with house_style():
        figure = PaperFigure(figsize=(width, height))
        for index, panel in enumerate(panels):
            row, column = divmod(index, columns)
            left, bottom = column * CELL_WIDTH + _LEFT, (rows - 1 - row) * cell_height + below
            plot_width = CELL_WIDTH - _LEFT - _RIGHT
            box = (left / width, bottom / height, plot_width / width, _PLOT_HEIGHT / height)
            _draw_panel(figure.add_axes(box), panel)
    return figure


def _draw_panel(axes: Axes, panel: Panel) -> None:
    curves = [line for line in panel.curves if line.points]
    # Where each curve is a single point, set them side by side so that their bars do not hide each other.
    lone = all(len(line.points) == 1 for line in curves)
    handles = [
        _draw_curve(axes, line, shift=0.12 * (index - (len(curves) - 1) / 2) if lone and panel.ticks else 0)
        for index, line in enumerate(curves)
    ]
    handles += [axes.axhline(level.value, linewidth=1.2, **_pen(level.style)) for level in panel.levels]
    if panel.chosen is not None:
        handles.append(axes.axvline(panel.chosen, color="#DDDDDD", linewidth=4, zorder=0.6))
    if panel.zero:
        axes.axhline(0, color="#555555", linewidth=0.7, zorder=1)
    # Fixed positions spare matplotlib from measuring every tick label.
    axes.set_title(label(panel.title, 50), loc="left", y=1, pad=9, fontsize=10.5)
    axes.set_xlabel(label(panel.x_label, 52))
    y_label = textwrap.wrap(label(panel.y_label, 76), 42, max_lines=2, placeholder="…")
    axes.set_ylabel("\n".join(y_label), fontsize=8 if len(panel.y_label) > 34 else 9.5)
    axes.xaxis.set_label_coords(0.5, -(_axis_text_height(panel) - 0.22) / _PLOT_HEIGHT)
    axes.yaxis.set_label_coords(-(0.52 if len(y_label) == 1 else 0.44) / (CELL_WIDTH - _LEFT - _RIGHT), 0.5)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.margins(y=0.07)
    axes.grid(visible=False, axis="x")
    axes.grid(visible=True, axis="y")
    _draw_x_axis(axes, panel)
    axes.legend(
        handles,
        _legend_labels(panel),
        loc="upper left",
        bbox_to_anchor=(-0.1, -_axis_text_height(panel) / _PLOT_HEIGHT),
        ncols=_legend_shape(panel)[1],
        frameon=False,
        borderaxespad=0,
        handlelength=2.8,
        columnspacing=1.2,
        labelspacing=0.4,
    )


def _draw_curve(axes: Axes, line: Curve, shift: float) -> Any:
    xs, ys = [x + shift for x, _ in line.points], [y.value for _, y in line.points]
    lows = [math.nan if y.low is None else y.low for _, y in line.points]
    highs = [math.nan if y.high is None else y.high for _, y in line.points]
    colour = line.style.colour
    if line.steps:
        axes.fill_between(xs, ys, step="post", color=colour, alpha=0.18, linewidth=0)
    elif not all(map(math.isnan, lows)):
        if line.bars or len(xs) == 1:
            axes.vlines(xs, lows, highs, color=colour, linewidth=1.2)
        else:
            axes.fill_between(xs, lows, highs, color=colour, alpha=0.18, linewidth=0)
    return axes.plot(
        xs,
        ys,
        marker=line.style.marker,
        markersize=4.5 if len(xs) <= 25 else 2.5,
        linewidth=1.6,
        drawstyle="steps-post" if line.steps else "default",
        zorder=3,
        **_pen(line.style),
    )[0]


def _pen(style: Style) -> dict[str, Any]:
    return {"color": style.colour, "linestyle": (0, style.dashes) if style.dashes else "-"}


def _draw_x_axis(axes: Axes, panel: Panel) -> None:
    if panel.linear_up_to:
        axes.set_yscale("symlog", linthresh=panel.linear_up_to, linscale=3)
        axes.set_yticks([panel.linear_up_to * step for step in (0, 0.25, 0.5, 0.75, 1, 10)])
        axes.yaxis.set_major_formatter("{x:g}")
    if panel.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_locator(NullLocator())
    if not panel.ticks:
        return
    places = sorted(panel.ticks)
    reach = places[-1] - places[0]
    margin = max(0.04 * reach, 0.3) if reach else 0.6
    shown = places[:1]
    for place in places[1:]:
        if place - shown[-1] > reach / _MOST_TICKS:
            shown.append(place)
    slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    names = [label(panel.ticks[place], 16) for place in shown]
    axes.set_xticks(shown, names, **(slant if _slanted_characters(panel) else {}))
    axes.set_xlim(places[0] - margin, places[-1] + margin)


def _slanted_characters(panel: Panel) -> int:
    """The length of the longest tick label, when they are too long to stand level."""
    longest = max((len(label(name, 16)) for name in panel.ticks.values()), default=0)
    return longest if longest > 3 and longest * len(panel.ticks) > 44 else 0


def _axis_text_height(panel: Panel) -> float:
    return _AXIS_TEXT + _SLANT_PER_CHARACTER * _slanted_characters(panel)


def _legend_labels(panel: Panel) -> list[str]:
    names = [line.label for line in panel.curves if line.points] + [level.label for level in panel.levels]
    chosen = [] if panel.chosen is None else ["Best layer on dev"]
    return [textwrap.fill(label(name, 110), 56) for name in names + chosen]


def _legend_shape(panel: Panel) -> tuple[int, int]:
    """Lines and columns: the fewest lines that the longest labels leave room for."""
    labels = _legend_labels(panel)
    lengths = sorted(map(len, labels), reverse=True)
    shapes = [
        (math.ceil(len(labels) / count), count) for count in (2, 3) if sum(lengths[:count]) + 9 * count <= 68
    ]
    return min([(sum(name.count("\n") + 1 for name in labels), 1), *shapes])
