"""Turning a settings class into a command's flags, so that each option is declared once."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from layerprobe.settings.base import Settings, flag, is_repeatable

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")]
DataArgument = Annotated[
    str,
    typer.Argument(metavar="DATA", help="A file, a folder of train, dev and test files, ud:NAME or sample:."),
]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A folder that sweep wrote.")]
Out = Annotated[Path, typer.Option("--out", metavar="RUN", help="Folder for the results and the report.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier command wrote there.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
SameModel = Annotated[str | None, typer.Option("--model", help="The run's model, if it has moved.")]
SameData = Annotated[str | None, typer.Option("--data", help="The run's data, if it has moved.")]

_PANELS = {
    "ReadSettings": "Reading the data",
    "TargetSettings": "What to predict",
    "LoadSettings": "The model",
    "ModelSettings": "The model",
    "ProbeSettings": "Probes and evidence",
}


def flags_of(settings: type[Settings]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command's `**options` receive the flags that the user gave, still to be validated."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        fields = settings.options()
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = [_parameter(name, field, _panel(settings, name)) for name, field in fields.items()]

        def with_flags(**arguments: Any) -> None:
            command(**{name: v for name, v in arguments.items() if name not in fields or v not in (None, [])})

        with_flags.__name__, with_flags.__doc__ = command.__name__, command.__doc__
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
        with_flags.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
        return with_flags

    return decorate


def spelling(name: str, field: FieldInfo) -> str:
    """The flag with its negation, if it is a switch that can be on by default."""
    negatable = bool in _types(field.annotation) and field.default is not False
    return f"{flag(name)}/{flag(f'no_{name}')}" if negatable else flag(name)


def choices(field: FieldInfo) -> list[str]:
    """The allowed words, if nothing else is allowed."""
    types = [kind for kind in _types(field.annotation) if kind is not type(None)]
    return list(get_args(types[0])) if len(types) == 1 and get_origin(types[0]) is Literal else []


def default_text(field: FieldInfo) -> str:
    if field.is_required() or field.default in (None, ()) or isinstance(field.default, bool):
        return ""
    return ",".join(map(str, field.default)) if isinstance(field.default, tuple) else str(field.default)


def _parameter(name: str, field: FieldInfo, panel: str | None) -> inspect.Parameter:
    types = _types(field.annotation)
    kind: Any = str
    metavar = "|".join(choices(field)) or ("N" if int in types else "X" if float in types else "TEXT")
    if bool in types:
        kind, metavar = bool, ""
    elif is_repeatable(field):
        kind = list[str]
    elif "pair" in field.metadata:
        kind, metavar = tuple[str, str], "SOURCE TARGET"
    option = typer.Option(
        spelling(name, field),
        help=field.description,
        metavar=metavar or None,
        show_default=default_text(field) or False,
        rich_help_panel=panel,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _types(annotation: Any) -> tuple[Any, ...]:
    return (annotation,) if get_origin(annotation) in (None, Literal, tuple) else get_args(annotation)


def _panel(settings: type[Settings], name: str) -> str | None:
    owners = [kind for kind in settings.__mro__ if name in getattr(kind, "__annotations__", {})]
    return _PANELS.get(owners[-1].__name__)
