"""Find spans: from BIO tags, a target word, or character offsets."""

import re
import unicodedata
from collections.abc import Sequence

from layerprobe.data.corpus import Text
from layerprobe.data.words import UNSPACED
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Span

_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?")
_NO_SPACES = re.compile(f"[{UNSPACED}]")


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


def word_places(word: str, content: str) -> list[Span]:
    """Where `word` stands as a whole word, in its own case if it has that anywhere."""
    spellings = {unicodedata.normalize(form, word) for form in ("NFC", "NFD")} | {word}
    pattern = "|".join(r"\s+".join(map(re.escape, spelling.split())) for spelling in sorted(spellings))
    for flags in (re.NOFLAG, re.IGNORECASE):
        matches = (match.span(1) for match in re.finditer(f"(?=({pattern}))", content, flags))
        if found := [span for span in matches if not cuts_word(content, span)]:
            return found
    return []


def word_span(word: str, content: str, origin: str) -> Span:
    """The one place of a target word."""
    if not word:
        raise LayerprobeError(
            f"{origin}: the `--span` column is empty. Fill it in, or leave the row out with `--where`."
        )
    found = word_places(word, content)
    if len(found) == 1:
        return found[0]
    cause = f"occurs {len(found)} times" if found else "does not occur as a whole word"
    raise LayerprobeError(
        f"{origin}: the target word {word!r} {cause} in the text. "
        "Correct the row, or give character offsets with `--span START,END`."
    )


def offset_span(cells: Sequence[str], content: str, text: Text, first: int) -> Span:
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


def cuts_word(content: str, span: Span) -> bool:
    """Whether the span begins or ends inside a word."""
    return any(0 < edge < len(content) and all(map(_in_word, content[edge - 1 : edge + 1])) for edge in span)


def _in_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LNM" and not _NO_SPACES.match(character)
