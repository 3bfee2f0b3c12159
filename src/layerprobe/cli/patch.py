"""The command that patches."""

from typing import Annotated, Any

import typer

import layerprobe as lp
from layerprobe.cli.options import AsJson, ModelArgument, Out, Overwrite, flags_of
from layerprobe.cli.output import show_run
from layerprobe.settings.patch import PatchSettings

PairsArgument = Annotated[
    str,
    typer.Argument(
        metavar="PAIRS", help="Rows of base, source, base_next and source_next, or a SyntaxGym suite."
    ),
]


@flags_of(PatchSettings)
def patch(
    model: ModelArgument,
    pairs: PairsArgument,
    out: Out,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Swap states between paired texts, to map where a difference acts."""
    PatchSettings.of(options)
    from layerprobe.run.folder import check_destination

    check_destination(out, overwrite)
    run = lp.patch(model, pairs, **options)
    run.save(out, overwrite=overwrite)
    show_run(run, as_json)
