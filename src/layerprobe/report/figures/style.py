"""The fonts and settings of every figure, which never touch matplotlib's global ones."""

import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.textpath import text_to_path

from layerprobe.report import wording
from layerprobe.report.figures.panels import BLACK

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


def label(text: str, most: int) -> str:
    """Text that fits, cut in the middle since names tend to differ at their ends."""
    text = wording.printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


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
    while most > 3 and widest([label(text, most)], _SMALLEST_POINTS) > inches:
        most -= 1 + most // 30
    line = label(text, most)
    return line, min(points, inches / widest([line], 1)) if line else points
