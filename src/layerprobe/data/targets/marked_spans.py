"""`--span`: the span of each row, from a target word, a word's index or character offsets."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from layerprobe.data.corpus import Text
from layerprobe.data.targets.spans import cuts_word, offset_span, spaced_words, word_places, word_span
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Span

_INDEX = re.compile(r"-?\d{1,9}(\.0*)?")


@dataclass(frozen=True)
class SpanRow:
    """One row's `--span` cells, and what they point into."""

    cells: tuple[str, ...]
    content: str  # the text, or the content of a conversation's pooled turn
    text: Text

    @property
    def words(self) -> tuple[Span, ...]:
        """What an index counts: the data's own words, or else those between spaces, less punctuation."""
        if self.text.words and self.text.text == self.content:
            return self.text.words
        return tuple(_without_punctuation(self.content, word) for word in spaced_words(self.content))


def find_spans(rows: Sequence[SpanRow], column: str, index_from: int | None) -> tuple[list[Span], list[str]]:
    """Each row's span, and warnings. `column` is the first that --span names."""
    if len(rows[0].cells) == 2:
        spans = [offset_span(row.cells, row.content, row.text) for row in rows]
        return spans, _cut_word_warnings(rows, spans)
    if index_from is not None:
        return [_indexed_word(row, index_from) for row in rows], []
    if not all(_INDEX.fullmatch(row.cells[0]) for row in rows if row.cells[0]):
        return _target_words(rows), []
    # Numbers that stand in their texts are the target words themselves.
    if 2 * sum(bool(word_places(row.cells[0], row.content)) for row in rows if row.cells[0]) > len(rows):
        return _numerals(rows, column)
    spans = [_indexed_word(row, 0) for row in rows]
    if any(float(row.cells[0]) == 0 for row in rows):
        return spans, []
    first = rows[0]
    return spans, [
        f"{column!r} is read as a word's index from 0, so {first.cells[0]} is "
        f"{first.content[slice(*spans[0])]!r} at {first.text.origin}. No row has 0: if it counts from 1, "
        "give --index-from 1, and otherwise --index-from 0."
    ]


def _target_words(rows: Sequence[SpanRow]) -> list[Span]:
    return [word_span(row.cells[0], row.content, row.text.origin) for row in rows]


def _numerals(rows: Sequence[SpanRow], column: str) -> tuple[list[Span], list[str]]:
    advice = f"If {column!r} holds words' indices, give --index-from 0 or --index-from 1."
    try:
        spans = _target_words(rows)
    except LayerprobeError as error:
        raise LayerprobeError(f"{error} {advice}") from None
    could_be_indices = all(0 <= float(row.cells[0]) <= len(row.words) for row in rows)
    warning = f"The numbers in {column!r} occur in their texts, so they are read as target words. {advice}"
    return spans, [warning] if could_be_indices else []


def _indexed_word(row: SpanRow, first: int) -> Span:
    cell, words = row.cells[0], row.words
    if not _INDEX.fullmatch(cell):
        raise LayerprobeError(
            f"{row.text.origin}: the --span column has {cell!r}, which is not a word's index. "
            "Correct it, or leave the row out with --where."
        )
    position = int(float(cell)) - first
    if 0 <= position < len(words):
        return words[position]
    other_start = 1 - first
    fits_other_start = 0 <= int(float(cell)) - other_start < len(words)
    advice = f"If the column counts from {other_start}, give --index-from {other_start}."
    raise LayerprobeError(
        f"{row.text.origin}: there is no word {cell} in a text of {len(words):,} words, counted from {first}. "
        + (
            advice
            if fits_other_start
            else "Correct the row, or give character offsets with --span START,END."
        )
    )


def _without_punctuation(content: str, word: Span) -> Span:
    kept = [at for at in range(*word) if not unicodedata.category(content[at]).startswith("P")]
    return (kept[0], kept[-1] + 1) if kept else word


def _cut_word_warnings(rows: Sequence[SpanRow], spans: list[Span]) -> list[str]:
    cut = [(row, span) for row, span in zip(rows, spans, strict=True) if cuts_word(row.content, span)]
    if not cut:
        return []
    row, span = cut[0]
    return [
        f"{len(cut):,} of {len(rows):,} spans begin or end inside a word, such as "
        f"{row.content[slice(*span)]!r} ({row.text.origin}). "
        "Offsets count characters from 0, and END is one past the last."
    ]
