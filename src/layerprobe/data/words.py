"""Split plain text into words, roughly as Universal Dependencies does for English."""

import re
import unicodedata

from layerprobe.passage import Span

_CHINESE_AND_JAPANESE = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_THAI_LAO_AND_KHMER = "\u0e00-\u0eff\u1780-\u17ff"

UNSPACED = _CHINESE_AND_JAPANESE + _THAI_LAO_AND_KHMER
"""The scripts that put no spaces between words, as ranges to put inside a pattern's `[...]`."""

# A Chinese character is about a word. A Thai letter is not, so a run of those stays whole.
_TOKEN = re.compile(
    rf"""
    (?:https?://|www\.)\S*[\w/]
    | \w[\w.+-]{{0,63}}@\w[\w-]*(?:\.[\w-]+)+
    | (?:[A-Za-z]\.){{2,}}(?!\w)
    | (?:Mrs?|Ms|Dr|Prof|St|Jr|Sr|Inc|Ltd|vs)\.
    | \d+(?:[.,:/]\d+)+
    | [{_CHINESE_AND_JAPANESE}]
    | [^\W{_CHINESE_AND_JAPANESE}]+(?:['’][^\W{_CHINESE_AND_JAPANESE}]+)*
    | [.!?]+ | -+
    | \S
    """,
    re.VERBOSE,
)
_CLITIC = re.compile(
    r"(?<=\w)(?:n['’]t|['’](?:s|m|d|re|ve|ll))$|(?<=^can)not$|(?<=^gon|^wan)na$", re.IGNORECASE
)


def split_words(text: str) -> tuple[Span, ...]:
    """Words as character spans. Punctuation and clitics (n't, 's) are words of their own."""
    # Marks and joiners belong to the character before them, but `\w` does not match them.
    attached = [_attaches(character) for character in text]
    places = [
        place for place, skip in enumerate(attached) if not skip or not place or text[place - 1].isspace()
    ]
    bare = "".join(text[place] for place in places)
    places.append(len(text))
    spans = []
    for match in _TOKEN.finditer(bare):
        cuts = [match.end()]
        while clitic := _CLITIC.search(bare[match.start() : cuts[0]]):
            cuts.insert(0, match.start() + clitic.start())
        spans += [
            (places[start], places[end]) for start, end in zip([match.start(), *cuts], cuts, strict=False)
        ]
    return tuple(spans)


def _attaches(character: str) -> bool:
    is_skin_tone = "\U0001f3fb" <= character <= "\U0001f3ff"
    return is_skin_tone or unicodedata.category(character) in {"Mn", "Mc", "Me", "Cf"}
