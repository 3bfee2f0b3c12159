"""The spaces in pairs of texts. To a model, a stray or a missing space is another token."""

from typing import NamedTuple
from unicodedata import east_asian_width

from layerprobe.data.readers.table import ReadingLog
from layerprobe.errors import LayerprobeError

_NO_BREAK = "\u00a0"
_TIDIED = "spaces were tidied, here and wherever else a pair needed it (`--spacing exact` keeps them)."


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

    @property
    def has_spare_spaces(self) -> bool:
        """At its end, or several before a continuation that does not start a line."""
        gap = "" if self.context[-1:] in ("", "\n") else self.context[-1] + self.continuation[:2]
        return "  " in gap or self.text.endswith(" ")

    def tidied(self) -> "Joint":
        context, continuation = (part.replace(_NO_BREAK, " ").strip(" ") for part in self)
        if context.endswith("\n"):  # what follows may be indented
            return Joint(context, self.continuation.rstrip(" "))
        was_apart = self.context.endswith((" ", _NO_BREAK)) or self.continuation.startswith((" ", _NO_BREAK))
        return Joint(context, " " * bool(context and (was_apart or self.runs_on)) + continuation)


def spaced(
    one: Joint, other: Joint, origin: str, spacing: str | None, log: ReadingLog
) -> tuple[Joint, Joint]:
    """The two sides as the model should read them. Only `spacing` can tell a new word from a word's ending."""
    runs_on = one.runs_on or other.runs_on
    if runs_on and spacing is None:
        first, second = (side.context[-40:] + side.continuation[:40] for side in (one, other))
        raise LayerprobeError(
            f"{origin}: a continuation has no leading space, so the model would read {first!r} and {second!r}. "
            "Give `--spacing tidy` to put one before each new word, or `--spacing exact` if this is meant."
        )
    are_unlike = len({(side.text.startswith(" "), _NO_BREAK in side.text) for side in (one, other)}) > 1
    if spacing == "exact" or not (runs_on or are_unlike or one.has_spare_spaces or other.has_spare_spaces):
        return one, other
    log.notes.setdefault(_TIDIED, [origin])
    return one.tidied(), other.tidied()
