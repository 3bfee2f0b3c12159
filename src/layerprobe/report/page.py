"""The report of one run: its page, its figures and its CSV tables."""

import html
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from layerprobe.report import heat_maps, markup, slices, wording
from layerprobe.report.erasure_rows import erasure_rows
from layerprobe.report.feature_examples import feature_examples
from layerprobe.report.figures import FIGURES, available, available_maps, check_statistic, files
from layerprobe.report.figures.interventions import erasure_groups, steering_groups
from layerprobe.report.layer_rows import cross_validation_rows, layer_rows, slice_rows, sparse_rows
from layerprobe.report.methods import methods_paragraph
from layerprobe.report.patch_page import PATCHING_FILES, patching_page, write_patching_report
from layerprobe.report.picker import picker_data
from layerprobe.report.spreadsheet import write_records
from layerprobe.report.tokens import shade
from layerprobe.results.result import Result

_CSV_FILES = {
    "layers.csv": layer_rows,
    "slices.csv": slice_rows,
    "sparse.csv": sparse_rows,
    "cross_validation.csv": cross_validation_rows,
    "erasure.csv": erasure_rows,
}
_FIGURE_NAMES = (*FIGURES, *heat_maps.MAPS)
# Whatever `write_report` may write, by its path within the folder.
REPORT_FILES = (
    "report.html",
    *_CSV_FILES,
    *PATCHING_FILES,
    *(f"figures/{name}" for name in files.file_names(_FIGURE_NAMES)),
)


def write_report(result: Result, folder: Path) -> Path:
    """Write report.html, the CSV tables and figures/ into `folder`, and return the page's path."""
    if result.patching:
        return write_patching_report(result, folder)
    drawn, maps = files.pictures(available(result), folder / "figures"), available_maps(result)
    files.save_maps(maps, folder / "figures")
    files.remove(set(_FIGURE_NAMES) - {*drawn, *maps}, folder / "figures")
    for name, flatten in _CSV_FILES.items():
        write_records(folder / name, flatten(result))
    return markup.write_text(folder / "report.html", _page(result, drawn))


def write_maps(result: Result, folder: Path, statistic: str) -> None:
    """Draw the heat maps in the run's figures/ again, showing another statistic."""
    check_statistic(result, statistic)
    files.save_maps(available_maps(result, statistic), folder / "figures")


def render_report(result: Result) -> str:
    """The page alone: one file that needs no network."""
    if result.patching:
        return patching_page(result)
    figures = available(result)
    del figures["overview"]  # the page shows its panels one by one
    return _page(result, files.pictures(figures))


def notebook_html(result: Result) -> str:
    """The page in a sandboxed frame, so that its styles and scripts stay out of the notebook."""
    return (
        f'<iframe title="{html.escape(wording.title(result))}" sandbox="allow-scripts" '
        'style="width:100%;height:720px;border:1px solid #ddd;background:#fff;resize:vertical" '
        f'srcdoc="{html.escape(render_report(result))}"></iframe>'
    )


def _page(result: Result, drawn: Mapping[str, markup.Picture]) -> str:
    return markup.render(
        "report.html",
        result=result,
        pictures={name: picture for name, picture in drawn.items() if name != "overview"},
        maps={
            name: heat_maps.choices(partial(make, result), "score") for name, make in heat_maps.MAPS.items()
        },
        slices=slices.by_column(result),
        feature_examples=feature_examples(result),
        shade=shade,
        picker=picker_data(result),
        methods=methods_paragraph(result),
        erasure_groups=erasure_groups(result),
        steering_groups=steering_groups(result),
    )
