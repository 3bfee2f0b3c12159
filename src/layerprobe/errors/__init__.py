"""The one exception that a user's mistake raises, and help for wording it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches

from layerprobe.errors.spelling import Flag, for_reader


class LayerprobeError(ValueError):
    """Bad input or an impossible request. The message names the cause and the fix.

    Write options in it as flags. Python callers read them as keywords.
    """

    renamed: Mapping[str, str] = {}  # the keywords that are not spelt like their flag

    def __str__(self) -> str:
        return for_reader(super().__str__(), self.renamed)


@contextmanager
def array_keywords() -> Iterator[None]:
    """For the functions that take a column's values, where the command line takes its name."""
    try:
        yield
    except LayerprobeError as error:
        error.renamed = {"label": "labels", "group": "groups", "control_key": "keys"}
        raise


def listing(names: Iterable[object], most: int = 20) -> str:
    """Join names for a message, cutting a long list short."""
    shown = list(map(_listed, names))
    rest = f", and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest match, with a leading space; empty when nothing is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def _listed(name: object) -> str:
    """Quoted if it could be taken for a flag."""
    is_ambiguous = not isinstance(name, Flag) and re.search(r"(^|[ (])--[a-z]", str(name))
    return repr(str(name)) if is_ambiguous else str(name)
