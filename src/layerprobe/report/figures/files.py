"""Figures as files, and as pictures for a page."""

import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from layerprobe.folders import atomic_file
from layerprobe.report.figures.drawing import compose, grid_shape
from layerprobe.report.figures.panels import Panel
from layerprobe.report.markup import Picture

# No dates, so that one result always gives the same bytes.
_FORMATS: dict[str, dict[str, Any]] = {
    "svg": {"metadata": {"Date": None}},
    "png": {"dpi": 200, "pil_kwargs": {"compress_level": 3}},
    "pdf": {"metadata": {"CreationDate": None}},
}


def pictures(
    figures: Mapping[str, Sequence[Panel] | Figure], folder: Path | None = None, ours: Iterable[str] = ()
) -> dict[str, Picture]:
    """Draw each figure once, for a page.

    With a `folder`, also save each in every format, and remove those of `ours` that are no longer drawn.
    """
    drawn = {}
    for name, content in figures.items():
        figure = content if isinstance(content, Figure) else compose(content)
        titles = [name.replace("_", " ")] if isinstance(content, Figure) else [cell.title for cell in content]
        svg = _encode(figure, "svg")
        drawn[name] = Picture(
            svg, (figure.get_figwidth(), figure.get_figheight()), grid_shape(len(titles)), titles
        )
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            for extension in _FORMATS:
                with atomic_file(folder / f"{name}.{extension}") as scratch:
                    scratch.write_bytes(svg if extension == "svg" else _encode(figure, extension))
    if folder:
        for name, extension in product(set(ours) - set(figures), _FORMATS):
            (folder / f"{name}.{extension}").unlink(missing_ok=True)
    return drawn


def _encode(figure: Figure, extension: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=extension, **_FORMATS[extension])
    return buffer.getvalue()
