"""A TypedDict for each function's `**options`."""

import json
from collections.abc import Sequence
from datetime import date
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BeforeValidator
from pydantic.fields import FieldInfo

from layerprobe.settings.base import Name, is_repeatable
from layerprobe.settings.describing import alternatives
from scripts.options.functions import SETTINGS, explicit_parameters

_HEADER = '''"""The types of each function's `**options`. `make options` writes this file from the settings classes."""

from collections.abc import Sequence
from datetime import date
from typing import Any, Literal, TypedDict

from layerprobe.settings.base import ConditionsLike, IntegersLike, NameLike, NamesLike, NumbersLike
'''
_PLAIN = {type(None): "None", bool: "bool", int: "int", float: "float", str: "str", date: "date | str"}
_SEVERAL = {"int": "IntegersLike", "float": "NumbersLike", "str": "NamesLike", "NameLike": "NamesLike"}


def typed_dicts() -> str:
    explicit, lines = explicit_parameters(), [_HEADER]
    for function, settings in SETTINGS.items():
        lines.append(f"class {function.title().replace('_', '')}Options(TypedDict, total=False):")
        lines += [
            f"    {name}: {accepted_type(field)}"
            for name, field in settings.options().items()
            if name not in explicit.get(function, ())
        ]
    return "\n".join(lines) + "\n"


def accepted_type(field: FieldInfo) -> str:
    """The source of a type that covers whatever the field's validators take."""
    if is_repeatable(field):
        return "ConditionsLike"
    members = dict.fromkeys(_accepted(field.annotation, field.metadata).split(" | "))
    return "Any" if "Any" in members else " | ".join(members)


def _accepted(annotation: Any, notes: Sequence[Any] = ()) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _accepted(arguments[0], arguments[1:])
    if len(members := alternatives(annotation)) > 1:
        return " | ".join(_accepted(member, notes) for member in members)
    if origin is Literal:  # its words are offered for completion, and a variable that holds one is a str
        return f"Literal[{', '.join(map(json.dumps, arguments))}] | {type(arguments[0]).__name__}"
    if origin is tuple:
        item = _accepted(arguments[0])
        return _SEVERAL.get(item, "Any") if arguments[-1] is ... else f"Sequence[{item}]"
    if annotation is str and get_args(Name)[1] in notes:
        return "NameLike"
    if annotation in (int, float) and any(isinstance(note, BeforeValidator) for note in notes):
        return "float | str"  # such as a size
    return _PLAIN.get(annotation, "Any")
