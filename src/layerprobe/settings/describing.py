"""How options are shown to people: in `--help`, in `help()`, in errors and in the manual."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from functools import wraps
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

from pydantic.fields import FieldInfo

from layerprobe.errors import Caller, LayerprobeError, flag
from layerprobe.settings.base import Settings

# The heading for the options that each settings class declares, in the order that they are shown.
_HEADINGS = {
    "ReadSettings": "Reading the data",
    "TargetSettings": "What to predict",
    "LoadSettings": "The model",
    "ModelSettings": "The model",
    "StreamSettings": "The model",
    "ReopenSettings": "The model",
    "ProbeSettings": "Probes and evidence",
}
_FURTHER = "Further options"
_COMMON = "Common options"
_COMMON_OPTIONS = (
    *("label", "source", "target", "name", "show", "layers", "site", "method", "probe"),
    *("group", "where", "limit", "seed", "device"),
)
_METAVAR = "metavar:"

Function = TypeVar("Function", bound=Callable[..., Any])


def grouped(settings: type[Settings], *, common_first: bool = True) -> dict[str, dict[str, FieldInfo]]:
    """Every option, under its heading."""
    options = settings.options()
    common = {name: options[name] for name in _COMMON_OPTIONS if name in options and common_first}
    groups: dict[str, dict[str, FieldInfo]] = {_COMMON: common} | {
        heading: {} for heading in (*_HEADINGS.values(), _FURTHER)
    }
    for name, field in options.items():
        if name not in common:
            groups[_heading(settings, name)][name] = field
    return {heading: fields for heading, fields in groups.items() if fields}


def entry_point(settings: type[Settings] = Settings, **renamed: str) -> Callable[[Function], Function]:
    """For a public function. Its docstring lists every option, and its errors advise only those that it takes.

    `renamed` gives the keyword for each flag that is not spelt like it.
    """

    def decorate(function: Function) -> Function:
        caller = keyword_caller(settings, parameters=inspect.signature(function).parameters, renamed=renamed)

        @wraps(function)
        def called(*arguments: Any, **keywords: Any) -> Any:
            try:
                return function(*arguments, **keywords)
            except LayerprobeError as error:
                error.caller = caller
                raise

        lines = [inspect.cleandoc(function.__doc__ or "")]
        for heading, fields in grouped(settings).items():
            lines += [
                "",
                f"{heading}:",
                *(_docstring_entry(name, field, caller) for name, field in fields.items()),
            ]
        called.__doc__ = "\n".join(lines)
        return cast(Function, called)

    return decorate


def keyword_caller(
    *settings: type[Settings],
    parameters: Mapping[str, inspect.Parameter] | None = None,
    renamed: Mapping[str, str] | None = None,
) -> Caller:
    """One that takes these options as keywords: a function, or a study file."""
    switches = {name: isinstance(given.default, bool) for name, given in (parameters or {}).items()}
    switches |= {name: is_switch(field) for kind in settings for name, field in kind.options().items()}
    keywords = {flag(name): f"{name}=True" if is_one else name for name, is_one in switches.items()}
    keywords |= {flag(f"no_{name}"): f"{name}=False" for name, is_one in switches.items() if is_one}
    return Caller(keywords | {flag(name): keyword for name, keyword in (renamed or {}).items()})


def spellings(name: str, field: FieldInfo) -> list[str]:
    """The flag, and its negation if it is a switch that can be on by default."""
    is_negatable = is_switch(field) and field.default is not False
    return [flag(name), flag(f"no_{name}")] if is_negatable else [flag(name)]


def is_switch(field: FieldInfo) -> bool:
    return bool in alternatives(field.annotation)


def choices(field: FieldInfo) -> list[str]:
    """The allowed words, if nothing else is allowed; or those of the field's own "metavar:a|b|..."."""
    for note in field.metadata:
        if isinstance(note, str) and note.startswith(_METAVAR):
            return note.removeprefix(_METAVAR).strip().split("|")
    types = [kind for kind in alternatives(field.annotation) if kind is not type(None)]
    return list(map(str, get_args(types[0]))) if len(types) == 1 and get_origin(types[0]) is Literal else []


def default_text(field: FieldInfo) -> str:
    """The default as the command line would spell it; empty for a switch, and where there is none."""
    if field.is_required() or field.default in (None, ()) or isinstance(field.default, bool):
        return ""
    return ",".join(map(str, field.default)) if isinstance(field.default, tuple) else str(field.default)


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _heading(settings: type[Settings], name: str) -> str:
    """That of the class which first declared the option."""
    first = next(kind for kind in reversed(settings.__mro__) if name in inspect.get_annotations(kind))
    return _HEADINGS.get(first.__name__, _FURTHER)


def _docstring_entry(name: str, field: FieldInfo, caller: Caller) -> str:
    default = "" if field.is_required() else f"={field.default!r}"
    words = f" ({' | '.join(choices(field))})" if choices(field) else ""
    description = caller.worded(field.description or "")
    return textwrap.fill(
        f"{name}{default}{words}: {description}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8
    )
