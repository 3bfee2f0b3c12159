"""Tasks that label sentences as they stand."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

from layerprobe.data.diagnostic.examples import Example, Sentence, disjoint
from layerprobe.data.words import depths

LENGTHS = ((5, 8), (9, 12), (13, 16), (17, 20), (21, 25), (26, 28))
DEPTHS = ("3", "4", "5")
OTHER = "OTHER"
_MOST_SEQUENCES = 19
_MOST_WORDS = 1000
_SENTENCES_FOR_A_WORD = 500
_COMMONEST_WORDS = 100
_SHORTEST_WORD = 4
_FEWEST_OF_A_CLASS = 3


def sentence_length(sentences: list[Sentence]) -> list[Example]:
    return [
        Example(sentence, f"{low}-{high}")
        for sentence in sentences
        for low, high in LENGTHS
        if low <= len(sentence) <= high
    ]


def word_content(sentences: list[Sentence], classes: Sequence[str] = ()) -> list[Example]:
    """Which of some mid-frequency words the sentence holds. It holds exactly one, once."""
    words = {sentence: [form.lower() for form in sentence.forms] for sentence in sentences}
    chosen = set(classes)
    if not chosen:
        counts = Counter(word for forms in words.values() for word in forms)
        common = set(sorted(counts, key=lambda word: (-counts[word], word))[:_COMMONEST_WORDS])
        uses = [
            Example(sentence, word)
            for sentence, forms in words.items()
            for place, word in enumerate(forms)
            if word.isalpha()
            and len(word) >= _SHORTEST_WORD
            and word not in common
            and sentence.cell("upos", place) in {"NOUN", "VERB", "ADJ", ""}
        ]
        chosen = set(_best_spread(uses, min(max(len(sentences) // _SENTENCES_FOR_A_WORD, 5), _MOST_WORDS)))
    found = {sentence: [word for word in forms if word in chosen] for sentence, forms in words.items()}
    examples = [Example(sentence, held[0], held[0]) for sentence, held in found.items() if len(held) == 1]
    usable = set(classes or _best_spread(examples, len(chosen)))
    return [example for example in examples if example.label in usable]


def tree_depth(sentences: list[Sentence]) -> list[Example]:
    """Words on the longest path from the root, without punctuation. Classes match in length."""
    examples = []
    for sentence in sentences:
        levels = enumerate(depths(sentence.heads))
        depth = str(max((level for word, level in levels if sentence.relation(word) != "punct"), default=0))
        if depth in DEPTHS:
            examples.append(Example(sentence, depth, stratum=len(sentence)))
    return examples


def top_constituents(sentences: list[Sentence], classes: Sequence[str] = ()) -> list[Example]:
    """The relations of the root's dependents in order, for the commonest sequences."""
    examples = []
    for sentence in sentences:
        words = sorted([sentence.root, *sentence.below[sentence.root]])
        parts = ["ROOT" if word == sentence.root else sentence.relation(word) for word in words]
        examples.append(Example(sentence, "_".join(part for part in parts if part != "punct")))
    named = set(classes or _best_spread(examples, _MOST_SEQUENCES))
    return [example if example.label in named else Example(example.sentence, OTHER) for example in examples]


def tense(sentences: list[Sentence]) -> list[Example]:
    """The tense of a main verb that is finite and has no auxiliary."""
    verbs = {
        sentence: sentence.root
        for sentence in sentences
        if sentence.cell("upos", sentence.root) == "VERB"
        and sentence.cell("VerbForm", sentence.root) in {"Fin", ""}
        and sentence.cell("Mood", sentence.root) in {"Ind", ""}
        and not sentence.attached(sentence.root, "aux")
    }
    return _feature_of(verbs, "Tense", ("Past", "Pres"))


def _argument_number(relation: str, sentences: list[Sentence]) -> list[Example]:
    """The number of the main clause's one subject or object: a common noun, not coordinated."""
    nouns = {}
    for sentence in sentences:
        found = sentence.attached(sentence.root, relation)
        if (
            len(found) == 1
            and sentence.cell("upos", found[0]) == "NOUN"
            and not sentence.attached(found[0], "conj")
        ):
            nouns[sentence] = found[0]
    return _feature_of(nouns, "Number", ("Sing", "Plur"))


subj_number = partial(_argument_number, "nsubj")
obj_number = partial(_argument_number, "obj")


def _feature_of(deciding: dict[Sentence, int], feature: str, values: Sequence[str]) -> list[Example]:
    examples = []
    for sentence, word in deciding.items():
        if (value := sentence.cell(feature, word)) in values:
            form = sentence.forms[word].lower()
            examples.append(Example(sentence, value, form, kept_apart=(form, sentence.lemma(word))))
    examples = disjoint(examples, lambda example: example.sentence.lemma(deciding[example.sentence]))
    return disjoint(examples, lambda example: example.word)  # one form can have two lemmas


def _best_spread(examples: Iterable[Example], most: int) -> list[str]:
    """The labels that are commonest on the side where they are rarest, since balancing cuts to that."""
    counts = Counter((example.label, example.sentence.side) for example in examples)
    totals = Counter(side for _, side in counts.elements())
    shares = {
        label: min(counts[label, side] / total for side, total in totals.items())
        for label, _ in counts
        if all(counts[label, side] >= _FEWEST_OF_A_CLASS for side in totals)
    }
    return sorted(shares, key=lambda label: (-shares[label], label))[:most]
