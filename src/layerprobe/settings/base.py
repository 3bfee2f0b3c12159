"""What every settings class shares: validation with plain messages, and list-valued options."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Self, SupportsIndex, TypeVar

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from layerprobe.errors import LayerprobeError, marked, suggestion

_MOST_LAYERS = 10_000

PathArgument = str | PathLike[str]
ModelSource = PathArgument | tuple[Any, Any] | Any
"""A Hugging Face name, a folder, a loaded (model, tokenizer) pair or a Network. Token ids need no tokenizer."""
NameLike = str | int | PathLike[str]
"""A path, a class, or a column by name or position."""
NamesLike = str | int | Iterable[NameLike]
"""One name, several, or several in one string with commas between."""
IntegersLike = str | SupportsIndex | Iterable[SupportsIndex | str]
"""Such as `6`, `[0, 6]`, `range(4)` or `"0,6"`."""
NumbersLike = str | float | Iterable[float]
ConditionsLike = str | Iterable[str] | Mapping[str, Any]
"""Such as `"upos=NOUN"`, a list of those, or `{"upos": "NOUN"}`."""


class Settings(BaseModel):
    """A frozen set of options. A field's description is its help text.

    A string in a field's `Annotated` shapes its flag: "repeatable", "pair", or "metavar:a|b|...".
    After changing a field, run `make options`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    not_applicable: ClassVar[frozenset[str]] = frozenset()  # inherited fields that are not on offer

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        return {name: field for name, field in cls.model_fields.items() if name not in cls.not_applicable}

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Validate a user's options."""
        for name in options:
            if name not in cls.options():
                raise LayerprobeError(f"Unknown option {name!r}.{suggestion(name, cls.options())}")
        try:
            return cls(**options)
        except ValidationError as error:
            raise LayerprobeError(_plain_message(error, options)) from None

    @classmethod
    def of_call(cls, options: Mapping[str, Any], **explicit: Any) -> Self:
        """Validate a function's `**options` and explicit keywords. One left at its default is not given."""
        given = {
            name: value for name, value in explicit.items() if not _is_default(value, cls.model_fields[name])
        }
        return cls.of({**given, **options})

    def part(self, kind: type["Part"]) -> "Part":
        """The options that belong to a narrower settings class."""
        return kind.of({name: getattr(self, name) for name in self.model_fields_set & set(kind.model_fields)})


Part = TypeVar("Part", bound=Settings)


def is_repeatable(field: FieldInfo) -> bool:
    """Whether its flag is given once for each value, since a value may hold commas."""
    return "repeatable" in field.metadata


def _is_default(value: Any, field: FieldInfo) -> bool:
    default = None if field.is_required() else field.default
    return type(value) is type(default) and value == default  # an array has no one answer to ==


def _plain_message(error: ValidationError, options: Mapping[str, Any]) -> str:
    problems = error.errors()
    place = problems[0]["loc"][:1]
    causes = [p["msg"].removeprefix("Value error, ") for p in problems if p["loc"][:1] == place]
    if not place:
        return causes[0]
    name = str(place[0])
    if name not in options:
        return f"{marked(name)} is required."
    cause = "; or ".join(dict.fromkeys(cause[0].lower() + cause[1:] for cause in causes))
    return f"Bad value {options[name]!r} for {marked(name)}: {cause}."


def parse_layers(given: Any) -> Any:
    """`"0,6,9-12"`, a number, or any collection of numbers, as a sorted tuple."""
    if given is None:
        return None
    parts = given.split(",") if isinstance(given, str) else given if hasattr(given, "__iter__") else [given]
    layers: set[int] = set()
    for part in parts:
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", str(part))
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= _MOST_LAYERS:
            raise ValueError("write layers as numbers from 0 and rising ranges, like 0,6,9-12")
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    if not layers:
        raise ValueError("name at least one layer")
    return tuple(sorted(layers))


def parse_size(given: Any) -> Any:
    """`"4GB"` or `"500 MB"` as bytes."""
    if not isinstance(given, str):
        return given
    # ByteSize ignores whatever follows its match, and so would read "1,5GB" as one byte.
    if ByteSize.byte_string_re.fullmatch(given.strip()):
        with suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(given))
    raise ValueError("write a size like 500MB or 4GB")


def _comma_separated(given: Any) -> Any:
    if isinstance(given, str):
        return tuple(part.strip() for part in given.split(","))
    return (given,) if isinstance(given, int | float) else given


def _as_text(given: Any) -> Any:
    if isinstance(given, bool):  # as a label is read
        return str(given).lower()
    return str(given) if isinstance(given, PurePath | int) else given


def _one_or_many(given: Any) -> Any:
    return (given,) if isinstance(given, str) else given


Name = Annotated[str, BeforeValidator(_as_text)]
"""A path, a class, or a column by name or position."""
Names = Annotated[tuple[Name, ...], BeforeValidator(_comma_separated)]
Integers = Annotated[tuple[int, ...], BeforeValidator(_comma_separated)]
Numbers = Annotated[tuple[float, ...], BeforeValidator(_comma_separated)]
Repeatable = Annotated[tuple[str, ...], BeforeValidator(_one_or_many), "repeatable"]
Layers = Annotated[tuple[int, ...] | None, BeforeValidator(parse_layers)]
Size = Annotated[int | None, BeforeValidator(parse_size)]
