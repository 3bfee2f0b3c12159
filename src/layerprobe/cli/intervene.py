"""The commands that edit the live model."""

from pathlib import Path
from typing import Annotated, Any

import typer

import layerprobe as lp
from layerprobe.cli.options import AsJson, RunArgument, SameData, SameModel, flags_of
from layerprobe.cli.output import show_run
from layerprobe.settings.reuse import EraseSettings, SteerSettings


@flags_of(EraseSettings)
def erase(
    run: RunArgument, model: SameModel = None, data: SameData = None, as_json: AsJson = False, **options: Any
) -> None:
    """Swap and erase the property, and measure the damage against controls."""
    from layerprobe.report.terminal import erasure_table, plain

    erased = lp.erase(run, model=model, data=data, **options)
    entries = erased.result.erasure
    newest = [entry for entry in entries if entry.settings == entries[-1].settings]
    show_run(erased, as_json, erasure_table(newest), plain(erased.result.findings["erasure"]))


@flags_of(SteerSettings)
def steer(
    run: RunArgument,
    prompts: Annotated[
        Path | None, typer.Option(help="Texts or conversations to continue, in any format.")
    ] = None,
    model: SameModel = None,
    data: SameData = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Push the model from one class toward another, against random directions."""
    from layerprobe.report.terminal import steering_table

    steered = lp.steer(run, prompts=prompts, model=model, data=data, **options)
    entries = steered.result.steering
    show_run(steered, as_json, steering_table([e for e in entries if e.settings == entries[-1].settings]))
