"""The words of a text: splitting plain text into them, and the dependency tree over them, checked before use."""

import re
import unicodedata

from layerprobe.data.corpus import Text
from layerprobe.errors import LayerprobeError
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
    """Words as character spans, roughly as Universal Dependencies has them for English.

    Punctuation and clitics (n't, 's) are words of their own.
    """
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


def checked_heads(text: Text) -> list[int]:
    """Each word's head, counted from 1 with 0 for the root. Anything but one tree is refused."""
    cells = text.word_columns.get("head")
    if not cells or not any(cells):
        raise _refusal(text, "it has no heads", "Use a treebank whose HEAD column is filled in.")
    for word, cell in enumerate(cells, 1):
        if not (cell and cell.isdecimal() and int(cell) <= len(cells)):
            found = f"the head {cell!r}, not a number from 0 to {len(cells)}" if cell else "no head"
            raise _refusal(text, f"word {word} has {found}")
    heads = [int(cell or 0) for cell in cells]
    if heads.count(0) != 1:
        raise _refusal(text, f"it has {heads.count(0)} roots")
    if 0 in (levels := depths(heads)):
        raise _refusal(text, f"the heads above word {levels.index(0) + 1} form a cycle")
    return heads


def dependents(heads: list[int]) -> list[list[int]]:
    """Each word's dependents in order, as places counted from 0."""
    below: list[list[int]] = [[] for _ in heads]
    for word, head in enumerate(heads):
        if head:
            below[head - 1].append(word)
    return below


def depths(heads: list[int]) -> list[int]:
    """The words on the path from the root to each word: 1 for the root, 0 where there is no path."""
    below, levels = dependents(heads), [0] * len(heads)
    reached = [heads.index(0)]
    for word in reached:
        levels[word] = levels[heads[word] - 1] + 1 if heads[word] else 1
        reached.extend(below[word])
    return levels


def _refusal(text: Text, cause: str, fix: str = "Correct its HEAD column, or remove it.") -> LayerprobeError:
    name = f"sentence {text.id!r}" if text.id else "the sentence"
    return LayerprobeError(f"{text.origin}: {name} is not a dependency tree: {cause}. {fix}")
