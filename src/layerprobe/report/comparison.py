"""The page, figures and tables that set several runs side by side."""

import os
from functools import partial
from pathlib import Path
from urllib.parse import quote

from layerprobe.report import heat_maps, latex, markup, tables
from layerprobe.report.figures import files
from layerprobe.report.figures.comparison import COMPARISON_FIGURES, comparison_figures
from layerprobe.report.layer_rows import statistics
from layerprobe.report.spreadsheet import write_csv
from layerprobe.results.comparison import Comparison

_HEADER = [
    *("run", "model", "revision", "data", "label", "metric", "layer", "relative_depth", "best_on_dev"),
    *("measure", "value", "low", "high", "site", "index", "offset", "name"),
]


def write_comparison(comparison: Comparison, folder: Path, statistic: str | None = None) -> Path:
    """Write index.html, figures/, comparison.csv and peaks.tex, and return the page's path.

    `statistic` is what the heat map shows, by its name in comparison.csv.
    """
    if statistic is None:
        statistic = heat_maps.comparison_statistic(comparison)
    elif comparison.runs:
        heat_maps.require_measured([run.result for run in comparison.runs], statistic)
    folder.mkdir(parents=True, exist_ok=True)
    maps = heat_maps.choices(partial(heat_maps.runs, comparison), statistic)
    drawn = files.pictures(comparison_figures(comparison), folder / "figures")
    saved_maps = {"heat_map": maps[statistic]} if statistic in maps else {}
    files.save_maps(saved_maps, folder / "figures")
    files.remove(set(COMPARISON_FIGURES) - {*drawn, *saved_maps}, folder / "figures")
    write_csv(folder / "comparison.csv", _HEADER, _tidy(comparison))
    markup.write_text(folder / "peaks.tex", latex.tabular(tables.peaks(comparison)))
    # Quoting also keeps a folder's name from being read as a URL scheme.
    links = {run.name: quote(os.fsencode(run.link)) for run in comparison.runs if run.link}
    page = markup.render("comparison.html", comparison=comparison, pictures=drawn, maps=maps, links=links)
    return markup.write_text(folder / "index.html", page)


def _tidy(comparison: Comparison) -> list[list[object]]:
    """One row for each run, site and measure."""
    rows: list[list[object]] = []
    for run in comparison.runs:
        result, model = run.result, run.result.model
        about = [run.name, model.name, model.revision, result.data.name, result.method.label, result.metric]
        for entry in result.layers:
            depth = entry.layer / model.depth if model.depth and result.ordered else None
            layer = [entry.layer, depth, entry.place == result.verdict.place]
            site = [entry.site, entry.index, entry.offset, entry.name]
            rows += [
                [*about, *layer, name, found.value, found.low, found.high, *site]
                for name, found in statistics(entry).items()
            ]
    return rows
