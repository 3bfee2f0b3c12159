"""Doubts about the spaces in pairs of texts. To a model, a stray or a missing space is another token."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Joint(NamedTuple):
    """One side of a pair. A whole sentence is a continuation with no context."""

    context: str
    continuation: str

    @property
    def text(self) -> str:
        return self.context + self.continuation

    @property
    def seam(self) -> str:
        """The end of the context with the start of the continuation."""
        return self.context[-1:] + self.continuation[:1]


def spacing_warnings(origins: Sequence[str], pairs: Sequence[tuple[Joint, Joint]]) -> list[str]:
    """One for each kind of doubt, with the first pair that raises it."""
    warnings = []
    for applies, doubt, remedy in _DOUBTS:
        if found := [number for number, sides in enumerate(pairs) if applies(*sides)]:
            one, other = (repr(_shortened(side)) for side in pairs[found[0]])
            warnings.append(
                f"In {len(found):,} of {len(pairs):,} pairs {doubt}, as in {one} and {other} "
                f"({origins[found[0]]}). {remedy}"
            )
    return warnings


def _shortened(side: Joint) -> str:
    return side.context[-40:] + side.continuation[:40]


def _run_on(*sides: Joint) -> bool:
    return all(side.context and side.seam.isascii() and side.seam.isalpha() for side in sides)


def _have_a_wide_gap(*sides: Joint) -> bool:
    return any(
        side.context[-1:] not in ("", "\n") and (side.seam == "  " or side.continuation.startswith("  "))
        for side in sides
    )


def _lack_a_context(*sides: Joint) -> bool:
    return all(not side.context and side.continuation.startswith(" ") for side in sides)


def _are_spaced_unlike(one: Joint, other: Joint) -> bool:
    def spacing(text: str) -> tuple[bool, ...]:
        return text.startswith(" "), text.endswith(" "), "\u00a0" in text

    return spacing(one.text) != spacing(other.text)


_DOUBTS: list[tuple[Callable[[Joint, Joint], bool], str, str]] = [
    (_run_on, "both continuations join the last word", "If they are new words, start each with a space."),
    (_have_a_wide_gap, "several spaces come before a continuation", "Unless they are meant, keep one."),
    (
        _lack_a_context,
        "both sides begin with a space and have no prompt",
        "If they continue a text, give it in the column prompt.",
    ),
    (
        _are_spaced_unlike,
        "only one side has a space at an end, or a no-break space",
        "Unless that is the difference to measure, make the sides alike.",
    ),
]
