"""What the tasks share: sentences in, labelled examples out, and the ways of thinning them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from layerprobe.data.corpus import Text
from layerprobe.data.words import checked_heads, dependents


@dataclass(frozen=True, eq=False)
class Sentence:
    """A treebank sentence with its side of the split. Words go by place, counted from 0."""

    source: Text
    side: str
    luck: int  # a hash of the seed and the text: the source of every random choice about this sentence

    def __len__(self) -> int:
        return len(self.source.words)

    @cached_property
    def forms(self) -> list[str]:
        spans = enumerate(self.source.words)
        return [self.cell("form", word) or self.source.text[start:end] for word, (start, end) in spans]

    @cached_property
    def heads(self) -> list[int]:
        return checked_heads(self.source)

    @cached_property
    def below(self) -> list[list[int]]:
        return dependents(self.heads)

    @property
    def root(self) -> int:
        return self.heads.index(0)

    def cell(self, column: str, word: int) -> str:
        values = self.source.word_columns.get(column)
        return (values[word] or "") if values else ""

    def lemma(self, word: int) -> str:
        return (self.cell("lemma", word) or self.forms[word]).casefold()

    def relation(self, word: int) -> str:
        """The word's relation to its head, without the subtype."""
        return self.cell("deprel", word).partition(":")[0]

    def attached(self, head: int, *relations: str) -> list[int]:
        """The head's dependents with one of these relations."""
        return [word for word in self.below[head] if self.relation(word) in relations]


@dataclass(frozen=True)
class Example:
    """One candidate row."""

    sentence: Sentence
    label: str
    word: str = ""  # the word that decides the label
    rewritten: str | None = None
    stratum: Hashable = None  # classes are balanced within each stratum, so that it cannot predict them
    kept_apart: tuple[str, ...] = ()  # the spellings of the deciding word, which no two sides may share

    @property
    def text(self) -> str:
        return self.rewritten or self.sentence.source.text


def home_sides(uses: Iterable[tuple[str, str]]) -> dict[str, str]:
    """From (word, side) uses, give each word to the side of whose uses it makes up the largest share."""
    counts = Counter(uses)
    totals = Counter(side for _, side in counts.elements())
    ranked = sorted(counts, key=lambda use: (counts[use] / totals[use[1]], use[1]))
    return dict(ranked)


def disjoint(examples: list[Example], key: Callable[[Example], str]) -> list[Example]:
    """Keep each key on one side."""
    homes = home_sides((key(example), example.sentence.side) for example in examples)
    return [example for example in examples if homes[key(example)] == example.sentence.side]


def every_other(sentences: Iterable[Sentence], likeness: Callable[[Sentence], int] = len) -> set[Sentence]:
    """A random half of each side: one from every two sentences that are most alike."""
    ordered = sorted(sentences, key=lambda sentence: (sentence.side, likeness(sentence), sentence.luck))
    pairs = zip(ordered[::2], ordered[1::2], strict=False)
    return {pair[(pair[0].luck + pair[1].luck) % 2] for pair in pairs}


def balanced(examples: Sequence[Example], classes: Sequence[str]) -> list[Example]:
    """Equally many of each class in each stratum of each side."""
    cells: dict[Hashable, dict[str, list[Example]]] = defaultdict(lambda: {label: [] for label in classes})
    for example in sorted(examples, key=lambda example: example.sentence.luck):
        cells[example.sentence.side, example.stratum][example.label].append(example)
    # zip stops at the smallest class.
    return [
        example for cell in cells.values() for row in zip(*cell.values(), strict=False) for example in row
    ]
