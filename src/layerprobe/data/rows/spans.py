"""Find spans: from a target word, its index or character offsets, or from BIO tags."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from layerprobe.data.corpus import Text
from layerprobe.data.words import UNSPACED
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Span

_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?")
_NO_SPACES = re.compile(f"[{UNSPACED}]")

_INDEX = re.compile(r"-?\d{1,9}(\.0*)?")
_FEWEST_FOR_A_PATTERN = 3
_OTHER_UNITS = {"UTF-8 bytes": ("utf-8", 1), "UTF-16 units, as JavaScript does": ("utf-16-le", 2)}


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


def find_spans(
    rows: Sequence[SpanRow], column: str, index_from: int | None, is_trained: bool
) -> tuple[list[Span], list[str]]:
    """Each row's span, and warnings. `column` is the first that --span names.

    The rows of a trained probe are counted like those that it learnt from, so they need not show how.
    """
    if len(rows[0].cells) == 2:
        return offset_spans(rows, index_from)
    if index_from is not None:
        return [_indexed_word(row, index_from) for row in rows], []
    if not all(_INDEX.fullmatch(row.cells[0]) for row in rows if row.cells[0]):
        return _target_words(rows), []
    # Numbers that stand in their texts are the target words themselves.
    if 2 * sum(bool(_word_places(row.cells[0], row.content)) for row in rows if row.cells[0]) > len(rows):
        return _numerals(rows, column), []
    spans = [_indexed_word(row, 0) for row in rows]
    if is_trained or any(float(row.cells[0]) == 0 for row in rows):
        return spans, []
    first = rows[0]
    from_0, from_1 = (first.content[slice(*_indexed_word(first, start))] for start in (0, 1))
    raise LayerprobeError(
        f"No row has 0 in {column!r}, so it could count words from 0 or from 1. At {first.text.origin}, word "
        f"{first.cells[0]} is {from_0!r} with `--index-from 0` and {from_1!r} with `--index-from 1`. Give one of them."
    )


def offset_spans(rows: Sequence[SpanRow], index_from: int | None) -> tuple[list[Span], list[str]]:
    """Spans from character offsets, and warnings. A few may be slips, but many show another way to count."""
    spans = [_offset_span(row.cells, row.content, row.text, index_from or 0) for row in rows]
    cut = [(row, span) for row, span in zip(rows, spans, strict=True) if cuts_word(row.content, span)]
    if not cut:
        return spans, []
    row, span = cut[0]
    found = (
        f"{len(cut):,} of {len(rows):,} spans begin or end inside a word, such as "
        f"{row.content[slice(*span)]!r} ({row.text.origin})."
    )
    if index_from is None and (advice := _miscounting([row for row, _ in cut], len(rows))):
        raise LayerprobeError(f"{found} {advice} If they are right as they stand, give `--index-from 0`.")
    return spans, [found]


def tagged_spans(tags: Sequence[str], text: Text) -> list[tuple[int, int, str]]:
    """(first word, last word, type) for each span. An I- tag with nothing to continue opens one."""
    spans: list[tuple[int, int, str]] = []
    is_open = False
    for word, tag in enumerate(tags):
        if tag in {"O", ""}:
            is_open = False
            continue
        match = _TAG.fullmatch(tag)
        if not match:
            raise LayerprobeError(
                f"{text.origin}: word {word + 1} has the tag {tag!r}, "
                "but `--unit span` needs tags like B-person, "
                "I-person and O. Name such a column with `--label`, "
                "or leave out `--unit` to predict each word's tag."
            )
        place, kind = match[1], match[2] or "span"
        first = (
            spans.pop()[0] if is_open and place in "IEL" and spans[-1][2].lower() == kind.lower() else word
        )
        spans.append((first, word, kind))
        is_open = place in "BI"
    return spans


def spaced_words(content: str) -> tuple[Span, ...]:
    """The stretches between white space."""
    return tuple(match.span() for match in re.finditer(r"\S+", content))


def cuts_word(content: str, span: Span) -> bool:
    """Whether the span begins or ends inside a word."""
    return any(0 < edge < len(content) and all(map(_in_word, content[edge - 1 : edge + 1])) for edge in span)


def _in_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LNM" and not _NO_SPACES.match(character)


def _offset_span(cells: Sequence[str], content: str, text: Text, first: int) -> Span:
    """Offsets into the cell as it was in the file, moved onto the stripped text.

    From 0, END is one past the last character. From 1, as in R, it is the last.
    """
    written = (*text.columns.values(), *text.padded_turns)
    as_written = max((cell for cell in written if cell.strip() == content), key=len, default=content)
    if all(re.fullmatch(r"\d{1,12}(\.0*)?", cell) for cell in cells):
        start, end = int(float(cells[0])) - first, int(float(cells[1]))
        chosen = as_written[start:end]
        if start >= 0 and end <= len(as_written) and chosen.strip():
            start += len(chosen) - len(chosen.lstrip()) - as_written.index(content)
            return start, start + len(chosen.strip())
    raise LayerprobeError(
        f"{text.origin}: the offsets {cells[0]!r} and {cells[1]!r} mark nothing in a text of "
        f"{len(as_written):,} characters. They count characters from {first}, and END is "
        f"{'the last' if first else 'one past the last'}."
    )


def _miscounting(cut: Sequence[SpanRow], total: int) -> str | None:
    """Advice, if the rows whose spans cut a word follow a pattern."""
    if len(cut) < _FEWEST_FOR_A_PATTERN:
        return None
    for unit, (encoding, width) in _OTHER_UNITS.items():
        if 2 * sum(_fits_words_in(row, encoding, width) for row in cut) > len(cut):
            return f"The offsets seem to count {unit}. Convert them to characters."
    if 2 * len(cut) > total:
        return (
            "Offsets count characters from 0, and END is one past the last. If yours count from 1, give "
            "`--index-from 1`. If END is the last character, add 1 to it."
        )
    return None


def _fits_words_in(row: SpanRow, encoding: str, width: int) -> bool:
    """Whether its offsets mark whole words when they count units of `width` bytes."""
    encoded = row.content.encode(encoding)
    if len(encoded) == width * len(row.content):
        return False
    start, end = (len(encoded[: width * int(float(cell))].decode(encoding, "ignore")) for cell in row.cells)
    return not cuts_word(row.content, (start, end))


def _target_words(rows: Sequence[SpanRow]) -> list[Span]:
    return [_word_span(row.cells[0], row.content, row.text.origin) for row in rows]


def _word_span(word: str, content: str, origin: str) -> Span:
    """The one place of a target word."""
    if not word:
        raise LayerprobeError(
            f"{origin}: the `--span` column is empty. Fill it in, or leave the row out with `--where`."
        )
    found = _word_places(word, content)
    if len(found) == 1:
        return found[0]
    cause = f"occurs {len(found)} times" if found else "does not occur as a whole word"
    raise LayerprobeError(
        f"{origin}: the target word {word!r} {cause} in the text. "
        "Correct the row, or give character offsets with `--span START,END`."
    )


def _word_places(word: str, content: str) -> list[Span]:
    """Where `word` stands as a whole word, in its own case if it has that anywhere."""
    spellings = {unicodedata.normalize(form, word) for form in ("NFC", "NFD")} | {word}
    pattern = "|".join(r"\s+".join(map(re.escape, spelling.split())) for spelling in sorted(spellings))
    for flags in (re.NOFLAG, re.IGNORECASE):
        matches = (match.span(1) for match in re.finditer(f"(?=({pattern}))", content, flags))
        if found := [span for span in matches if not cuts_word(content, span)]:
            return found
    return []


def _numerals(rows: Sequence[SpanRow], column: str) -> list[Span]:
    advice = f"If {column!r} holds words' indices, give `--index-from 0` or `--index-from 1`."
    try:
        spans = _target_words(rows)
    except LayerprobeError as error:
        raise LayerprobeError(f"{error} {advice}") from None
    if all(0 <= float(row.cells[0]) <= len(row.words) for row in rows):
        raise LayerprobeError(
            f"The numbers in {column!r} occur in their texts, but could also count words. {advice} "
            "If it holds the target words, mark them by character offsets with `--span START,END`."
        )
    return spans


def _indexed_word(row: SpanRow, first: int) -> Span:
    cell, words = row.cells[0], row.words
    if not _INDEX.fullmatch(cell):
        raise LayerprobeError(
            f"{row.text.origin}: the `--span` column has {cell!r}, which is not a word's index. "
            "Correct it, or leave the row out with `--where`."
        )
    position = int(float(cell)) - first
    if 0 <= position < len(words):
        return words[position]
    other_start = 1 - first
    fits_other_start = 0 <= int(float(cell)) - other_start < len(words)
    advice = f"If the column counts from {other_start}, give `--index-from {other_start}`."
    raise LayerprobeError(
        f"{row.text.origin}: there is no word {cell} in a text of {len(words):,} words, counted from {first}. "
        + (
            advice
            if fits_other_start
            else "Correct the row, or give character offsets with `--span START,END`."
        )
    )


def _without_punctuation(content: str, word: Span) -> Span:
    kept = [at for at in range(*word) if not unicodedata.category(content[at]).startswith("P")]
    return (kept[0], kept[-1] + 1) if kept else word
