"""The commands that make a RUN."""

from pathlib import Path
from typing import Annotated, Any

import typer

import layerprobe as lp
from layerprobe.cli.new_run import check_request, save_and_show, sweep_and_save
from layerprobe.cli.options import AsJson, DataArgument, ModelArgument, Out, Overwrite, flags_of
from layerprobe.cli.output import show_json, show_line
from layerprobe.errors import unmarked
from layerprobe.folders import size_text
from layerprobe.settings.sweep import ArraySettings, StructureSettings, SweepSettings

OutUnlessDry = Annotated[
    Path | None,
    typer.Option(
        "--out", metavar="RUN", help="Folder for the results and the report. Required, but for --dry-run."
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the memory, disk and path that it would take.")]


@flags_of(SweepSettings)
def sweep(
    model: ModelArgument,
    data: DataArgument,
    out: OutUnlessDry = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Probe each layer for a property, beside controls and baselines."""
    if dry_run:
        _show_plan(lp.sweep(model, data, dry_run=True, **options), as_json)
        return
    out = _required(out)
    check_request(SweepSettings, options, out, overwrite)
    sweep_and_save(lambda: lp.sweep(model, data, **options), out, overwrite, as_json)


@flags_of(StructureSettings)
def structure(
    model: ModelArgument,
    data: DataArgument,
    out: OutUnlessDry = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Fit structural probes for dependency trees at each layer."""
    if dry_run:
        _show_plan(lp.structure(model, data, dry_run=True, **options), as_json)
        return
    out = _required(out)
    check_request(StructureSettings, options, out, overwrite)
    sweep_and_save(lambda: lp.structure(model, data, **options), out, overwrite, as_json)


@flags_of(ArraySettings)
def sweep_arrays(
    states: Annotated[
        Path, typer.Argument(metavar="STATES", help="A .safetensors or .npz file of rows x width arrays.")
    ],
    out: Out,
    table: Annotated[
        Path | None, typer.Option(help="CSV or TSV with a header and one line for each row.")
    ] = None,
    label: Annotated[
        str, typer.Option(help="The array, or column of --table, that holds the labels.")
    ] = "labels",
    group: Annotated[str | None, typer.Option(help="Likewise, what stays on one side of the split.")] = None,
    control_key: Annotated[str | None, typer.Option(help="Likewise, what a probe could memorise.")] = None,
    split: Annotated[str | None, typer.Option(help="Likewise, train, dev or test.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Probe states that were saved from anywhere."""
    check_request(ArraySettings, options, out, overwrite)
    run = lp.sweep_arrays(states, label, groups=group, keys=control_key, split=split, table=table, **options)
    save_and_show(run, out, overwrite, as_json)


def _required(out: Path | None) -> Path:
    if out is None:
        raise typer.BadParameter("Missing option: give a folder for the results.", param_hint="'--out'")
    return out


def _show_plan(plan: "lp.SweepPlan", as_json: bool) -> None:
    if as_json:
        show_json(plan)
        return
    path = "streamed, block by block" if plan.path == "streamed" else "stored: all the states, then the fits"
    show_line(f"Path:    {path}")
    show_line(f"Model:   {size_text(plan.weights)} in {plan.dtype}, on {plan.device}")
    show_line(f"States:  about {size_text(plan.states)} in all")
    show_line(f"Memory:  about {size_text(plan.memory)}, of {size_text(plan.free_memory)} free")
    show_line(f"Disk:    about {size_text(plan.disk)}")
    for note in plan.notes:
        show_line(unmarked(note))
