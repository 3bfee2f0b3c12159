"""A treebank sentence's text, rebuilt from its tokens."""

import re
from dataclasses import replace
from typing import NamedTuple

from layerprobe.data.corpus import Corpus, Text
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


def with_single_spaces(corpus: Corpus) -> Corpus:
    """The corpus without `SpacesAfter`, which is how a run saved in format 1 saw it."""
    return replace(corpus, texts=tuple(_single_spaced(text) if text.words else text for text in corpus.texts))


def _single_spaced(text: Text) -> Text:
    rebuilt = ""
    moved: dict[Span, Span] = {}
    previous_end = 0
    for start, end in dict.fromkeys(text.words):  # the words of a multiword token may share a span
        if start > previous_end:
            rebuilt += " "
        moved[start, end] = (len(rebuilt), len(rebuilt) + end - start)
        rebuilt += text.text[start:end]
        previous_end = end
    return replace(text, text=rebuilt, words=tuple(moved[span] for span in text.words))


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
