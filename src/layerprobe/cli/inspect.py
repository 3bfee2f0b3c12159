"""The first steps of a sweep, as commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

import layerprobe as lp
from layerprobe.cli.options import AsJson, DataArgument, ModelArgument, Overwrite, flags_of
from layerprobe.cli.output import show, show_json, show_line
from layerprobe.errors import listing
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
    """Save hidden states as tensors like layer_0 or layer_1.head_5, with rows in file order."""
    check_new_file(out, overwrite)
    states = lp.extract(model, data, **options)
    states.save(out)
    rows = int(states.kept.sum())
    tensors = [site.key for site in states.sites]
    if as_json:
        counts = {"rows": rows, "skipped": len(states.kept) - rows}
        show_json({"file": str(out), "layers": list(states.layers), "tensors": tensors} | counts)
    else:
        show_line(f"Wrote {len(tensors)} tensors of {rows:,} rows to {out}: {listing(tensors, 3)}")
