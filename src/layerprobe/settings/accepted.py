"""What Python callers may pass for an option, which is more than the type that it is validated into."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, SupportsIndex

PathArgument = str | PathLike[str]
ModelSource = PathArgument | tuple[Any, Any]
"""A Hugging Face name, a folder, or a loaded (model, tokenizer) pair."""
NameLike = str | int | PathLike[str]
"""A path, a class, or a column by name or position."""
NamesLike = str | int | Iterable[NameLike]
"""One name, several, or several in one string with commas between."""
IntegersLike = str | SupportsIndex | Iterable[SupportsIndex | str]
"""Such as `6`, `[0, 6]`, `range(4)` or `"0,6"`."""
NumbersLike = str | float | Iterable[float]
ConditionsLike = str | Iterable[str] | Mapping[str, Any]
"""Such as `"upos=NOUN"`, a list of those, or `{"upos": "NOUN"}`."""
