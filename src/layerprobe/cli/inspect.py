"""The first steps of a sweep, as commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

import layerprobe as lp
from layerprobe.cli.options import AsJson, DataArgument, ModelArgument, Overwrite, flags_of
from layerprobe.cli.output import show, show_json, show_line
from layerprobe.folders import check_new_file
from layerprobe.settings.sweep import AlignSettings, StatesSettings


@flags_of(AlignSettings)
def align(model: ModelArgument, data: DataArgument, as_json: AsJson = False, **options: Any) -> None:
    """Show words beside their pieces, and count the odd cases."""
    from layerprobe.report.terminal import alignment_view

    alignment = lp.align(model, data, **options)
    if as_json:
        show_json(alignment)
    else:
        show(alignment_view(alignment))


@flags_of(StatesSettings)
def extract(
    model: ModelArgument,
    data: DataArgument,
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="The .safetensors file to write.")],
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Save hidden states as tensors layer_0, layer_1, ..., with rows in file order."""
    check_new_file(out, overwrite)
    states = lp.extract(model, data, **options)
    states.save(out)
    rows = int(states.kept.sum())
    if as_json:
        show_json(
            {"file": str(out), "layers": list(states), "rows": rows, "skipped": len(states.kept) - rows}
        )
    else:
        show_line(f"Wrote {len(states)} layers of {rows:,} rows to {out}")
