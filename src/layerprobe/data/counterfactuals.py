"""Pairs of texts that differ in one property, and so call for different continuations."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from layerprobe.passage import Span


@dataclass(frozen=True)
class Side:
    """One text of a pair."""

    text: str
    regions: tuple[Span | None, ...]  # None where a region is empty
    continuation: str  # as written, leading space included

    @classmethod
    def of_regions(cls, regions: Iterable[str], continuation: str) -> Self:
        """The regions are joined by single spaces."""
        text = ""
        spans: list[Span | None] = []
        for region in regions:
            if content := region.strip(" "):
                text = f"{text} {content}" if text else content
            spans.append((len(text) - len(content), len(text)) if content else None)
        return cls(text, tuple(spans), continuation)

    @classmethod
    def of_text(cls, written: str, continuation: str) -> Self:
        """Each word is a region. A closing space goes to the continuation, where a tokenizer expects it."""
        text = written.rstrip(" ")
        spans = [word.span() for word in re.finditer(r"\S+", text)]
        if spans:  # the prediction is made at the very end, even after a line break
            spans[-1] = (spans[-1][0], len(text))
        if text != written and not continuation.startswith(" "):
            continuation = written[len(text) :] + continuation
        return cls(text, tuple(spans), continuation)

    @property
    def region_texts(self) -> list[str]:
        return [self.text[slice(*span)] if span else "" for span in self.regions]


@dataclass(frozen=True)
class Counterfactual:
    origin: str
    base: Side
    source: Side
    group: str  # pairs that are not independent share one

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.base, self.source


@dataclass(frozen=True)
class Counterfactuals:
    """Every side has equally many regions."""

    name: str
    source: str | None  # where to read them again; None for Python objects
    pairs: Sequence[Counterfactual]
    group_unit: str  # what a group is, for a sentence
    dropped: dict[str, int]
    notes: Sequence[str]
    warnings: Sequence[str]

    @property
    def regions(self) -> int:
        return len(self.pairs[0].base.regions)
