"""The report of a patching run: its page, its figures and its CSV table."""

from pathlib import Path

from layerprobe.report import markup, patch_maps
from layerprobe.report.figures import files
from layerprobe.report.figures.patching import patching_figures
from layerprobe.report.methods.patching import patching_paragraph
from layerprobe.report.spreadsheet import write_records
from layerprobe.report.tables.patching import chosen_cells, patching_rows
from layerprobe.results.result import Result

PATCHING_FILES = ("patching.csv", *(f"figures/{name}" for name in files.file_names(["patching"])))


def write_patching_report(result: Result, folder: Path) -> Path:
    for name, draw in patching_figures(result).items():
        files.save_figure(draw(), folder / "figures", name)
    write_records(folder / "patching.csv", patching_rows(result))
    return markup.write_text(folder / "report.html", patching_page(result))


def patching_page(result: Result) -> str:
    summary = patch_maps.summary_of(result)
    return markup.render(
        "patching.html",
        result=result,
        summary=summary,
        patch_maps=patch_maps,
        maps=patch_maps.sentence_maps(result, with_controls=True),
        head_maps={chosen.method: patch_maps.head_maps(result, chosen.method) for chosen in summary.chosen},
        chosen=chosen_cells(result),
        methods=patching_paragraph(result),
    )
