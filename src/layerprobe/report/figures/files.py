"""Figures as files, and as pictures for a page."""

import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from layerprobe.folders import atomic_file
from layerprobe.report.figures.drawing import compose, grid_shape
from layerprobe.report.figures.heat_maps import compose_maps
from layerprobe.report.figures.panels import Panel
from layerprobe.report.heat_maps import HeatMap
from layerprobe.report.markup import Picture

# No dates, so that one result always gives the same bytes.
_FORMATS: dict[str, dict[str, Any]] = {
    "svg": {"metadata": {"Date": None}},
    "png": {"dpi": 200, "pil_kwargs": {"compress_level": 3}},
    "pdf": {"metadata": {"CreationDate": None}},
}


def pictures(charts: Mapping[str, Sequence[Panel]], folder: Path | None = None) -> dict[str, Picture]:
    """Draw each chart once, for a page. With a `folder`, also save each in every format."""
    drawn = {}
    for name, panels in charts.items():
        figure = compose(panels)
        svg = _encode(figure, "svg")
        inches = (figure.get_figwidth(), figure.get_figheight())
        drawn[name] = Picture(svg, inches, grid_shape(len(panels)), [panel.title for panel in panels])
        if folder:
            _save(figure, svg, folder, name)
    return drawn


def save_maps(maps: Mapping[str, Sequence[HeatMap]], folder: Path) -> None:
    for name, parts in maps.items():
        save_figure(compose_maps(parts), folder, name)


def save_figure(figure: Figure, folder: Path, name: str) -> None:
    _save(figure, _encode(figure, "svg"), folder, name)


def file_names(figures: Iterable[str]) -> list[str]:
    return [f"{name}.{extension}" for name in figures for extension in _FORMATS]


def remove(figures: Iterable[str], folder: Path) -> None:
    for name in file_names(figures):
        (folder / name).unlink(missing_ok=True)


def _save(figure: Figure, svg: bytes, folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for extension in _FORMATS:
        with atomic_file(folder / f"{name}.{extension}") as scratch:
            scratch.write_bytes(svg if extension == "svg" else _encode(figure, extension))


def _encode(figure: Figure, extension: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=extension, **_FORMATS[extension])
    return buffer.getvalue()
