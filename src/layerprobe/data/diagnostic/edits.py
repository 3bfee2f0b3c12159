"""Tasks that alter half of the sentences. Both halves are sentences that could have been altered."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

from layerprobe.data.diagnostic.examples import Example, Sentence, every_other, home_sides
from layerprobe.data.rows.spans import cuts_word
from layerprobe.seeds import stable_hash

ORIGINAL = "original"
Choice = TypeVar("Choice")
_NOT_INFLECTION = {"form", "lemma", "head", "deprel"}


def bigram_shift(sentences: list[Sentence]) -> list[Example]:
    """Swap two neighbouring words. Spaces and punctuation stay where they are."""
    swaps = {}
    for sentence in sentences:
        forms = sentence.forms
        pairs = [
            (a, b)
            for a, b in pairwise(_movable(sentence))
            if b == a + 1 and forms[a].lower() != forms[b].lower()
        ]
        if pairs:
            first, second = _pick(pairs, sentence, "swap")
            swaps[sentence] = {first: forms[second], second: forms[first]}
    altered = every_other(swaps)
    return [
        Example(sentence, "inverted", rewritten=_replaced(sentence, swap))
        if sentence in altered
        else Example(sentence, ORIGINAL)
        for sentence, swap in swaps.items()
    ]


def odd_man_out(sentences: list[Sentence]) -> list[Example]:
    """Replace a noun or verb by a like one, drawn from the words that other sentences could lose."""
    candidates = {
        sentence: [
            word
            for word in _movable(sentence)
            if sentence.cell("upos", word) in {"NOUN", "VERB"} and not sentence.forms[word][1:].isupper()
        ]
        for sentence in sentences
    }
    uses = [
        (sentence.forms[word].lower(), sentence.side)
        for sentence, words in candidates.items()
        for word in words
    ]
    homes, frequencies = home_sides(uses), Counter(form for form, _ in uses)
    pools: dict[Hashable, list[tuple[str, str]]] = defaultdict(list)
    targets = {}
    for sentence, words in candidates.items():
        if at_home := [word for word in words if homes[sentence.forms[word].lower()] == sentence.side]:
            word = _pick(at_home, sentence, "target")
            pool = pools[_likeness(sentence, word, frequencies)]
            pool.append((sentence.forms[word], sentence.lemma(word)))
            targets[sentence] = word, pool
    replacements = {}
    for sentence, (word, pool) in targets.items():
        own_form, own_lemma = sentence.forms[word], sentence.lemma(word)
        if others := [form for form, lemma in pool if lemma != own_lemma and form != own_form]:
            replacements[sentence] = word, _pick(others, sentence, "replacement")
    altered = every_other(replacements)
    examples = [
        Example(sentence, "changed", form.lower(), _replaced(sentence, {word: form}))
        if sentence in altered
        else Example(sentence, ORIGINAL, sentence.forms[word].lower())
        for sentence, (word, form) in replacements.items()
    ]
    return [replace(example, kept_apart=(example.word,)) for example in examples]


def _likeness(sentence: Sentence, word: int, frequencies: Mapping[str, int]) -> Hashable:
    """What a replacement must share with the word, so that only its meaning gives it away."""
    form = sentence.forms[word]
    tags = {
        (name, sentence.cell(name, word)) for name in sentence.source.word_columns.keys() - _NOT_INFLECTION
    }
    takes_an = form[0].lower() in "aeiou"
    band = frequencies[form.lower()].bit_length() // 2
    return sentence.side, frozenset(tag for tag in tags if tag[1]), form[0].isupper(), takes_an, band


@dataclass(frozen=True)
class _Coordination:
    """Two clauses, each beginning as it would in the middle of a sentence."""

    clauses: tuple[str, str]
    link: str
    ending: str
    lead: int  # how many more words the first clause has

    def render(self, *, inverted: bool) -> str:
        text = self.link.join(reversed(self.clauses) if inverted else self.clauses) + self.ending
        return text[0].title() + text[1:]


def coordination_inversion(sentences: list[Sentence]) -> list[Example]:
    """Swap two coordinated main clauses. Which one is longer says nothing about the label."""
    found = {sentence: parts for sentence in sentences if (parts := _coordination(sentence))}
    altered = every_other(found, lambda sentence: found[sentence].lead)
    examples = []
    for sentence, parts in found.items():
        inverted = sentence in altered
        lead = -parts.lead if inverted else parts.lead
        label, longer = "inverted" if inverted else ORIGINAL, (lead > 0) - (lead < 0)
        examples.append(Example(sentence, label, rewritten=parts.render(inverted=inverted), stratum=longer))
    return examples


def _coordination(sentence: Sentence) -> _Coordination | None:
    root, text, spans = sentence.root, sentence.source.text, sentence.source.words
    conjuncts = sentence.attached(root, "conj")
    if (
        len(conjuncts) != 1
        or sentence.attached(root, "cc", "parataxis")
        or any(mark in text for mark in '"“”„«»()[]')
    ):
        return None
    links = sentence.attached(conjuncts[0], "cc")
    if len(links) != 1 or not all(
        sentence.attached(head, "nsubj", "csubj", "expl") for head in (root, *conjuncts)
    ):
        return None
    second = [conjuncts[0]]
    for word in second:
        second.extend(sentence.below[word])
    words = [word for word in range(len(sentence)) if sentence.relation(word) != "punct"]
    before, after = [word for word in words if word < links[0]], [word for word in words if word > links[0]]
    if not before or not after or before[0] != 0 or set(before) & set(second) or set(after) - set(second):
        return None
    first_end, second_start, second_end = spans[before[-1]][1], spans[after[0]][0], spans[after[-1]][1]
    if cuts_word(text, (first_end, second_start)):  # the conjunction is written as part of a word
        return None
    clauses = _mid_sentence(sentence, 0, first_end), _mid_sentence(sentence, after[0], second_end)
    return _Coordination(clauses, text[first_end:second_start], text[second_end:], len(before) - len(after))


def _mid_sentence(sentence: Sentence, word: int, end: int) -> str:
    """The text from a word on, with a capital only if the word has one of its own."""
    text, form = sentence.source.text[sentence.source.words[word][0] : end], sentence.forms[word]
    has_capital = sentence.cell("lemma", word)[:1].isupper() or (
        form in {"I", "i"} and sentence.lemma(word) == "i"
    )
    if has_capital or sentence.cell("upos", word) == "PROPN" or form[1:].isupper():
        return text[0].title() + text[1:]
    return text[0].lower() + text[1:]


def _movable(sentence: Sentence) -> list[int]:
    """Words of letters that stand alone, after the one that takes the sentence's capital."""
    text, spans = sentence.source.text, sentence.source.words
    shared = Counter(spans)
    opening = next((word for word, form in enumerate(sentence.forms) if any(map(str.isalpha, form))), 0)
    return [
        word
        for word, (start, end) in enumerate(spans)
        if word > opening
        and shared[start, end] == 1
        and all(unicodedata.category(character)[0] in "LMZ" for character in text[start:end])
        and text[start:end].strip()
        and not cuts_word(text, (start, end))
        and not set(text[start - 1 : start] + text[end : end + 1]) & set("'’-")
    ]


def _pick(choices: Sequence[Choice], sentence: Sentence, purpose: str) -> Choice:
    return choices[stable_hash(sentence.luck, purpose) % len(choices)]


def _replaced(sentence: Sentence, forms: Mapping[int, str]) -> str:
    text = sentence.source.text
    for word in sorted(forms, reverse=True):
        start, end = sentence.source.words[word]
        text = text[:start] + forms[word] + text[end:]
    return text
