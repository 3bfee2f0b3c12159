"""The page, figures and tables that set several runs side by side."""

from pathlib import Path
from urllib.parse import quote

from layerprobe.report import latex, markup, tables
from layerprobe.report.figures.comparison import COMPARISON_FIGURES, comparison_figures
from layerprobe.report.figures.files import pictures
from layerprobe.report.layer_rows import measures
from layerprobe.report.spreadsheet import write_csv
from layerprobe.results.comparison import Comparison

_HEADER = ["run", "model", "revision", "data", "label", "metric", "layer", "relative_depth", "best_on_dev"]


def write_comparison(comparison: Comparison, folder: Path) -> Path:
    """Write index.html, figures/, comparison.csv and peaks.tex, and return the page's path."""
    folder.mkdir(parents=True, exist_ok=True)
    drawn = pictures(comparison_figures(comparison), folder / "figures", COMPARISON_FIGURES)
    write_csv(folder / "comparison.csv", [*_HEADER, "measure", "value", "low", "high"], _tidy(comparison))
    markup.write_text(folder / "peaks.tex", latex.tabular(tables.peaks(comparison)))
    # Quoting also keeps a folder's name from being read as a URL scheme.
    links = {run.name: quote(run.link) for run in comparison.runs if run.link}
    page = markup.render("comparison.html", comparison=comparison, pictures=drawn, links=links)
    return markup.write_text(folder / "index.html", page)


def _tidy(comparison: Comparison) -> list[list[object]]:
    """One row for each run, layer and measure."""
    rows: list[list[object]] = []
    for run in comparison.runs:
        result, model = run.result, run.result.model
        about = [run.name, model.name, model.revision, result.data.name, result.method.label, result.metric]
        for entry in result.layers:
            depth = entry.layer / model.depth if model.depth else None
            place = [entry.layer, depth, entry.layer == result.verdict.layer]
            rows += [
                [*about, *place, name, found.value, found.low, found.high]
                for name, found in measures(entry).items()
                if name != "threshold"  # a setting of one probe, on a scale of its own
            ]
    return rows
