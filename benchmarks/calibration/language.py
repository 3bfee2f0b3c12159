"""Made-up words: spellings, tags, and documents that use them."""

from dataclasses import dataclass

import numpy as np

from benchmarks.calibration.sampling import zipf

TAGS = 4
DOCUMENT = 20  # words

_SYLLABLES = [consonant + vowel for consonant in "hjklmnprstv" for vowel in "aeiouy"]
_SUFFIXES = (  # those of each tag, after Finnish nouns, verbs, adjectives and adverbs
    ("ssa", "lle", "ksi", "iden"),
    ("vat", "mme", "nut", "taan"),
    ("inen", "kas", "ton", "mpi"),
    ("sti", "ttain", "tse", "kin"),
)


@dataclass(frozen=True)
class Language:
    """Word types are numbered from the commonest down."""

    spellings: np.ndarray  # [types]
    usual_tags: np.ndarray  # [types]
    ambiguity: float = 0.15  # the share of tokens whose tag is drawn afresh

    def documents(self, source, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Each token's type and tag. A document repeats its topic word, so its rows are correlated."""
        rows, types = count * DOCUMENT, len(self.spellings)
        words, topics = (source.choice(types, size, p=zipf(types, 5)) for size in (rows, count))
        words = np.where(source.random(rows) < 0.15, topics.repeat(DOCUMENT), words)
        is_fresh = source.random(rows) < self.ambiguity
        return words, np.where(is_fresh, source.integers(TAGS, size=rows), self.usual_tags[words])


def stems(source, count: int) -> np.ndarray:
    """Distinct spellings of three syllables, which say nothing of a word's tag or frequency."""
    shape = (len(_SYLLABLES),) * 3
    syllables = np.unravel_index(source.choice(np.prod(shape), count, replace=False), shape)
    return np.array(["".join(word) for word in np.array(_SYLLABLES)[np.transpose(syllables)]])


def arbitrary_language(source, types: int) -> Language:
    return Language(stems(source, types), source.integers(TAGS, size=types))


def suffixing_language(source, types: int) -> Language:
    """A word's ending gives its usual tag away."""
    tags = source.integers(TAGS, size=types)
    endings = np.array(_SUFFIXES)[tags, source.integers(len(_SUFFIXES[0]), size=types)]
    return Language(np.char.add(stems(source, types), endings), tags)
