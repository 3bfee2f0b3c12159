"""The fonts, settings and titles of every figure, which never touch matplotlib's global ones."""

import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.textpath import text_to_path

from layerprobe.report.kit import wording
from layerprobe.report.kit.panels import BLACK

SLANT: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
TITLE_POINTS, TICK_POINTS, _SMALLEST_POINTS = 10.5, 8.5, 7.5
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
        "text.hinting": "no_hinting",  # so that text is as wide as measured, at any resolution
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
        "xtick.labelsize": TICK_POINTS,
        "ytick.labelsize": TICK_POINTS,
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


def widest(texts: Iterable[str], points: float = TICK_POINTS) -> float:
    """The width in inches of the longest line among these."""
    lines = {line for text in texts for line in text.split("\n") if line}
    return max(map(_width_per_point, lines), default=0) * points


@lru_cache(4096)
def _width_per_point(line: str) -> float:
    with house_style():
        width, _, _ = text_to_path.get_text_width_height_descent(line, FontProperties(size=1), ismath=False)
    return 1.03 * width / 72  # with room for a viewer's own font


def fitted(text: str, inches: float, points: float) -> tuple[str, float]:
    """One line that fits, and its size: the type is made smaller first, and then the text is cut."""
    most = min(len(wording.printable(text)), 200)
    while most > 3 and widest([wording.shortened(text, most)], _SMALLEST_POINTS) > inches:
        most -= 1 + most // 30
    line = wording.shortened(text, most)
    return line, min(points, inches / widest([line], 1)) if line else points


def draw_titles(axes: Axes, title: str, subject: str, inches: float, indent: float = 0) -> None:
    """The title, beneath the property and the model. Both start `indent` left of the axes, and fit in `inches`."""
    line, points = fitted(title, inches, TITLE_POINTS)
    axes.set_title(
        line, loc="left", x=-indent * axes.figure.dpi / axes.bbox.width, y=1, pad=9, fontsize=points
    )
    line, points = fitted(subject, inches, TICK_POINTS)
    axes.annotate(
        line,
        (0, 1),
        xycoords="axes fraction",
        xytext=(-72 * indent, 23),
        textcoords="offset points",
        fontsize=points,
        color="#555555",
    )
