"""Treebanks that are distributed without their words, for reasons of copyright."""

import re

from layerprobe.data.corpus import Text
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.errors import LayerprobeError

_PLACEHOLDER = re.compile(r"_+|\[WORD\]")
_FEWEST_WORDS = 3  # a shorter sentence may really be a rule drawn with underscores
_REMEDY = "The data was distributed without its text; its README should say how to restore the words."


def with_their_words(texts: list[Text], name: str, reading_log: ReadingLog) -> list[Text]:
    """The sentences that have words. Those with placeholders are counted, and a file of them is refused."""
    blanks = [text for text in texts if _is_blank(text)]
    if len(blanks) == len(texts) and sum(len(text.words) for text in blanks) > 1:
        raise LayerprobeError(f"{blanks[0].origin}: every word is a placeholder such as _. {_REMEDY}")
    if not any(len(text.words) >= _FEWEST_WORDS for text in blanks):
        return texts
    reading_log.dropped["text withheld"] += len(blanks)
    reading_log.warnings.append(
        f"{name}: left out {len(blanks):,} of {len(texts):,} sentences in which every word is a placeholder "
        f"such as _ (first at {blanks[0].origin}). {_REMEDY}"
    )
    return [text for text in texts if not _is_blank(text)]


def _is_blank(text: Text) -> bool:
    return all(_PLACEHOLDER.fullmatch(form or "") for form in text.word_columns["form"])
