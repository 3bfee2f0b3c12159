"""The one exception that a user's mistake raises, and help for wording it."""

from collections.abc import Iterable
from difflib import get_close_matches


class LayerprobeError(ValueError):
    """Bad input or an impossible request. The message names the cause and the fix."""


def listing(names: Iterable[object], most: int = 20) -> str:
    """Join names for a message, cutting a long list short."""
    shown = [str(name) for name in names]
    rest = f", and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest match, with a leading space; empty when nothing is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
