"""The command that patches."""

from typing import Annotated, Any

import typer

import layerprobe as lp
from layerprobe.cli.new_run import check_request, save_and_show
from layerprobe.cli.options import AsJson, ModelArgument, Out, Overwrite, flags_of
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
    check_request(PatchSettings, options, out, overwrite)
    save_and_show(lp.patch(model, pairs, **options), out, overwrite, as_json)
