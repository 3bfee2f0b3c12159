"""Turning a settings class into a command's flags, so that each option is declared once."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from layerprobe.errors import unmarked
from layerprobe.settings.base import Settings, is_repeatable
from layerprobe.settings.describing import alternatives, choices, default_text, grouped, is_switch, spellings

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")]
DataArgument = Annotated[
    str,
    typer.Argument(metavar="DATA", help="A file, a folder of train, dev and test files, ud:NAME or sample:."),
]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A folder that sweep wrote.")]
Out = Annotated[Path, typer.Option("--out", metavar="RUN", help="Folder for the results and the report.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier command wrote there.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Statistic = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="What heat maps show: a measure in layers.csv, like margin."),
]
SameModel = Annotated[str | None, typer.Option("--model", help="The run's model, if it has moved.")]
SameData = Annotated[str | None, typer.Option("--data", help="The run's data, if it has moved.")]


def flags_of(settings: type[Settings]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command's `**options` receive the flags that the user gave, still to be validated."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        fields = settings.options()
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = [
            _parameter(name, field, heading)
            for heading, group in grouped(settings).items()
            for name, field in group.items()
        ]

        def with_flags(**arguments: Any) -> None:
            command(**{name: v for name, v in arguments.items() if name not in fields or v not in (None, [])})

        with_flags.__name__, with_flags.__doc__ = command.__name__, command.__doc__
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
        with_flags.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
        return with_flags

    return decorate


def _parameter(name: str, field: FieldInfo, heading: str) -> inspect.Parameter:
    kind: Any
    kind, metavar = _value_of(field)
    option = typer.Option(
        "/".join(spellings(name, field)),
        help=unmarked(field.description or ""),
        metavar=metavar,
        show_default=default_text(field) or False,
        rich_help_panel=heading,
    )
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _value_of(field: FieldInfo) -> tuple[Any, str | None]:
    """What the flag parses, and what `--help` calls it. Text stays text, for the settings to validate."""
    if is_switch(field):
        return bool, None
    if "pair" in field.metadata:
        return tuple[str, str], "SOURCE TARGET"
    types = alternatives(field.annotation)
    metavar = "|".join(choices(field)) or ("N" if int in types else "X" if float in types else "TEXT")
    return list[str] if is_repeatable(field) else str, metavar
