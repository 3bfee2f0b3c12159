"""Doubts about the spaces in pairs of texts. To a model, a stray or a missing space is another token."""

from collections.abc import Callable
from typing import NamedTuple
from unicodedata import east_asian_width

from layerprobe.errors import LayerprobeError

_NO_BREAK = "\u00a0"


class Joint(NamedTuple):
    """One side of a pair. A whole sentence is a continuation with no context."""

    context: str
    continuation: str

    @property
    def text(self) -> str:
        return self.context + self.continuation

    @property
    def runs_on(self) -> bool:
        """Whether a word starts with no space before it, in a script that has spaces and not within a number."""
        end, start = seam = self.context[-1:], self.continuation[:1]
        if not start.isalnum() or not (end.isalnum() or end in tuple(".,;:!?)")):
            return False
        return not "".join(seam).isdigit() and all(east_asian_width(mark) not in "WF" for mark in seam)

    def tidied(self) -> "Joint":
        context, continuation = (part.replace(_NO_BREAK, " ").strip(" ") for part in self)
        if context.endswith("\n"):  # what follows may be indented
            return Joint(context, self.continuation.rstrip(" "))
        was_apart = self.context.endswith((" ", _NO_BREAK)) or self.continuation.startswith((" ", _NO_BREAK))
        return Joint(context, " " * bool(context and (was_apart or self.runs_on)) + continuation)


def spaced(one: Joint, other: Joint, origin: str, spacing: str | None) -> tuple[Joint, Joint]:
    """The two sides as the model should read them. `spacing` is the option that settles a doubt."""
    doubt = next((doubt for applies, doubt in _DOUBTS if applies(one, other)), None)
    if doubt is None or spacing == "exact":
        return one, other
    if spacing == "tidy":
        return one.tidied(), other.tidied()
    first, second = (side.context[-40:] + side.continuation[:40] for side in (one, other))
    raise LayerprobeError(
        f"{origin}: {doubt}, so the model would read {first!r} and {second!r}. Give --spacing tidy to drop "
        "stray spaces and put one before each new word, or --spacing exact if this is meant."
    )


def _have_a_wide_gap(*sides: Joint) -> bool:
    gaps = (side.context[-1] + side.continuation[:2] for side in sides if side.context[-1:] not in ("", "\n"))
    return any("  " in gap for gap in gaps)


def _have_a_stray_space(*sides: Joint) -> bool:
    kinds = {(side.text.startswith(" "), _NO_BREAK in side.text) for side in sides}
    return len(kinds) > 1 or any(side.text.endswith(" ") for side in sides)


_DOUBTS: list[tuple[Callable[[Joint, Joint], bool], str]] = [
    (lambda one, other: one.runs_on or other.runs_on, "a continuation has no leading space"),
    (_have_a_wide_gap, "several spaces come before a continuation"),
    (_have_a_stray_space, "a side has a stray space at one end, or a no-break space"),
]
