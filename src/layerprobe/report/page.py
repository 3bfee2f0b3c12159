"""The report of one run: its page, its figures and its table of layers."""

import html
from collections.abc import Mapping
from pathlib import Path

from layerprobe.report import markup, wording
from layerprobe.report.figures import FIGURES, available
from layerprobe.report.figures.files import pictures
from layerprobe.report.figures.interventions import erasure_groups, steering_groups
from layerprobe.report.layer_rows import layer_rows
from layerprobe.report.methods import methods_paragraph
from layerprobe.report.picker import picker_data
from layerprobe.report.spreadsheet import write_csv
from layerprobe.results.result import Result


def write_report(result: Result, folder: Path) -> Path:
    """Write report.html, layers.csv and figures/ into `folder`, and return the page's path."""
    drawn = pictures(available(result), folder / "figures", FIGURES)
    rows = layer_rows(result)
    write_csv(folder / "layers.csv", list(rows[0]), (list(row.values()) for row in rows))
    return markup.write_text(folder / "report.html", _page(result, drawn))


def render_report(result: Result) -> str:
    """The page alone: one file that needs no network."""
    figures = available(result)
    del figures["overview"]  # the page shows its panels one by one
    return _page(result, pictures(figures))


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
        picker=picker_data(result),
        methods=methods_paragraph(result),
        erasure_groups=erasure_groups(result),
        steering_groups=steering_groups(result),
    )
