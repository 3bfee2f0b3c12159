"""The commands that work on many runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from layerprobe.cli.options import AsJson
from layerprobe.cli.output import show, show_json, show_line, warn
from layerprobe.folders import size_text

if TYPE_CHECKING:
    from layerprobe.results.comparison import Comparison

OutFolder = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="Folder for the index page and tables.")
]


def run(
    study: Annotated[Path, typer.Argument(metavar="STUDY.toml", help="The grid of models, data and labels.")],
    out: OutFolder,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to work on.")
    ] = None,
    cell: Annotated[int | None, typer.Option(metavar="N", help="Run only this cell, counted from 0.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells and their disk cost.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a study grid. Running it again does only what is missing."""
    from layerprobe.grid.execution import disk_costs, run_study
    from layerprobe.grid.study_file import read_study

    cells = read_study(study)
    if dry_run:
        costs = disk_costs(cells, out)
        if as_json:
            show_json(costs)
            return
        for cost in costs:
            show_line(f"{cost['cell']:>4}  {size_text(cost['bytes']):>9}  {cost['name']}  {cost['state']}")
        show_line(f"{len(costs)} cells; {size_text(sum(cost['bytes'] for cost in costs))} of new states.")
        return
    comparison, failed = run_study(cells, out, cluster=cluster, only=cell)
    _show(comparison, out, as_json)
    if failed:
        raise typer.Exit(1)


def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Folders that sweep or structure wrote.")
    ],
    out: OutFolder,
    as_json: AsJson = False,
) -> None:
    """Put several runs side by side."""
    from layerprobe.grid.comparing import compare_folders

    _show(compare_folders(runs, out), out, as_json)


def _show(comparison: "Comparison", out: Path, as_json: bool) -> None:
    from layerprobe.report.terminal import comparison_table

    warn(comparison.warnings)
    if as_json:
        show_json(comparison)
    else:
        show(comparison_table(comparison))
        show_line(f"\nIndex: {out / 'index.html'}")
