"""A treebank sentence's text, rebuilt from its tokens."""

import re
from typing import NamedTuple

from layerprobe.passage import Span

_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|([stnr]))")
_ESCAPED = {"s": " ", "t": "\t", "n": "\n", "r": "\r"}


class Token(NamedTuple):
    """What stands in the text: one word, or a multiword token such as "don't"."""

    form: str
    misc: str
    words: int


def surface_text(tokens: list[Token], forms: tuple[str, ...]) -> tuple[str, tuple[Span, ...]]:
    """The text, and each word's span. Words that do not spell their token share all of it."""
    pieces = []
    spans: list[Span] = []
    start = 0
    for form, misc, words in tokens:
        end = start + len(form)
        if words > 1 and "".join(parts := forms[len(spans) : len(spans) + words]) == form:
            for part in parts:
                spans.append((start, start + len(part)))
                start += len(part)
        else:
            spans += [(start, end)] * words
        gap = " " if misc == "_" else _gap_after(misc)
        pieces += [form, gap]
        start = end + len(gap)
    return "".join(pieces[:-1]), tuple(spans)


def _gap_after(misc: str) -> str:
    attributes = misc.split("|")
    if "SpaceAfter=No" in attributes:
        return ""
    for attribute in attributes:
        if attribute.startswith("SpacesAfter="):
            gap = _ESCAPE.sub(_unescaped, attribute.removeprefix("SpacesAfter=")).replace("\r\n", "\n")
            return gap if gap.isspace() else " "  # some tools keep stripped markup here
    return " "


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else _ESCAPED[escape[2]]
