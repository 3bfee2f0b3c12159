"""Turn a treebank into the labelled, balanced corpus of one task."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from layerprobe.data.corpus import Corpus, Split, Text
from layerprobe.data.diagnostic import edits, properties
from layerprobe.data.diagnostic.examples import Example, Sentence, balanced
from layerprobe.data.rows.columns import Columns, numbered
from layerprobe.data.rows.places import text_rows
from layerprobe.data.splits.dividing import Division, linked
from layerprobe.data.splits.related_texts import normalised, relate_texts
from layerprobe.errors import LayerprobeError, listing, marked, suggestion
from layerprobe.seeds import stable_hash
from layerprobe.settings.data import TargetSettings

_SHORTEST, _LONGEST = 5, 28
_FEWEST = {"train": 20, "dev": 6, "test": 6}
_TREE = ("head", "deprel")


@dataclass(frozen=True)
class _Task:
    build: Callable[..., list[Example]]
    classes: tuple[str, ...]  # empty when the treebank decides them
    needs: tuple[str, ...] = ()  # word columns
    longest: int = _LONGEST


_TASKS = {
    "sentence_length": _Task(properties.sentence_length, tuple(f"{a}-{b}" for a, b in properties.LENGTHS)),
    "word_content": _Task(properties.word_content, ()),
    "tree_depth": _Task(properties.tree_depth, properties.DEPTHS, _TREE),
    "top_constituents": _Task(properties.top_constituents, (), _TREE),
    "bigram_shift": _Task(edits.bigram_shift, (edits.ORIGINAL, "inverted")),
    "tense": _Task(properties.tense, ("Past", "Pres"), (*_TREE, "upos", "Tense")),
    "subj_number": _Task(properties.subj_number, ("Sing", "Plur"), (*_TREE, "upos", "Number")),
    "obj_number": _Task(properties.obj_number, ("Sing", "Plur"), (*_TREE, "upos", "Number")),
    "odd_man_out": _Task(edits.odd_man_out, (edits.ORIGINAL, "changed"), ("upos",)),
    # Sentences of two whole clauses are rare, and long.
    "coordination_inversion": _Task(edits.coordination_inversion, (edits.ORIGINAL, "inverted"), _TREE, 40),
}


def task_corpus(
    corpus: Corpus, settings: TargetSettings, *, held_out: bool = False, classes: Sequence[str] | None = None
) -> tuple[Corpus, str, Division]:
    """The task's sentences, the column that holds their label, and the split that they inherit."""
    built, name, division, _ = _build(corpus, settings, held_out, classes)
    return built, name, division


def task_pool(corpus: Corpus, settings: TargetSettings) -> tuple[Corpus, str, np.ndarray | None]:
    """The task's sentences with no split, and the column that holds their label.

    For a task that has deciding words, also [sentences] integers that are equal where two share one.
    """
    built, name, _, examples = _build(corpus, settings, held_out=True, classes=None)
    pool = replace(built, texts=tuple(replace(text, split=None) for text in built.texts))
    spellings = [numbered(kind) for kind in zip(*(example.kept_apart for example in examples), strict=True)]
    return pool, name, linked(*spellings) if spellings else None


def _build(
    corpus: Corpus, settings: TargetSettings, held_out: bool, classes: Sequence[str] | None
) -> tuple[Corpus, str, Division, list[Example]]:
    columns = Columns(corpus.texts)
    name, task = _chosen(settings, columns)
    rows = text_rows(columns, "sentence").where(settings.where)
    division = relate_texts(columns, settings).divide(corpus, None if held_out else rows.text, settings.seed)
    dropped = Counter(corpus.dropped) + rows.dropped

    def left_out(reason: str, before: Sequence[object], after: Sequence[object]) -> None:
        dropped.update({reason: len(before) - len(after)})

    texts = [(corpus.texts[index], division.sides[index]) for index in rows.text]
    sized = [(text, side) for text, side in texts if _SHORTEST <= len(text.words) <= task.longest]
    left_out(f"not {_SHORTEST} to {task.longest} words long", texts, sized)
    sentences = _distinct([_sentence(text, side, name, settings.seed) for text, side in sized if side])
    left_out("a repeat of another sentence", sized, sentences)
    examples = task.build(sentences) if task.classes else task.build(sentences, classes or ())
    examples = _unambiguous(examples, corpus)
    left_out(f"not usable for {name}", sentences, examples)
    labels = task.classes or sorted({example.label for example in examples})
    kept = balanced(examples, labels)
    left_out("left out to balance the classes", examples, kept)
    _check_size(name, corpus, kept, labels, ("test",) if held_out else tuple(_FEWEST))
    places = {id(text): place for place, text in enumerate(corpus.texts)}
    kept.sort(key=lambda example: places[id(example.sentence.source)])
    note = f"Built {name}: {len(kept):,} sentences in {len(labels)} balanced classes."
    built = replace(
        corpus,
        texts=tuple(_as_text(example, name) for example in kept),
        dropped=dict(+dropped),
        notes=(*corpus.notes, note),
        warnings=(*corpus.warnings, *division.warnings),
    )
    return built, name, division, kept


def _chosen(settings: TargetSettings, columns: Columns) -> tuple[str, _Task]:
    name = (settings.task or "").strip().lower().replace("-", "_")
    if name not in _TASKS:
        raise LayerprobeError(
            f"There is no `--task` {settings.task!r}.{suggestion(name, _TASKS)} The tasks are: "
            f"{listing(_TASKS)}."
        )
    for option in ("label", "span", "regression", "unit"):
        if getattr(settings, option) and (option, settings.unit) != ("unit", "sentence"):
            raise LayerprobeError(
                f"`--task` makes its own sentences and classes. Leave out {marked(option)}, or `--task`."
            )
    if not columns.word_names:
        raise LayerprobeError(
            f"`--task {name}` is built from a CoNLL-U treebank, and this data has no words. "
            "For a ready-made SentEval file, leave out `--task`."
        )
    for needed in _TASKS[name].needs:
        if not any(any(text.word_columns.get(needed, ())) for text in columns.texts):
            raise LayerprobeError(
                f"`--task {name}` needs {needed}, which no word of this data has. "
                "Choose another task or treebank."
            )
    return name, _TASKS[name]


def _sentence(text: Text, side: str, task: str, seed: int) -> Sentence:
    return Sentence(text, side, stable_hash(seed, task, text.text))


def _distinct(sentences: list[Sentence]) -> list[Sentence]:
    """One sentence for each bag of words, in a seeded order, so that no reordering meets its original."""
    by_bag: dict[str, Sentence] = {}
    for sentence in sorted(sentences, key=lambda s: (s.side != "train", s.luck, s.side, s.source.id)):
        by_bag.setdefault(" ".join(sorted(normalised(form).casefold() for form in sentence.forms)), sentence)
    return list(by_bag.values())


def _unambiguous(examples: list[Example], corpus: Corpus) -> list[Example]:
    """Leave out any edit that gives a real sentence, or the same as another edit."""
    real = {normalised(text.text).casefold() for text in corpus.texts}
    names = [normalised(example.text).casefold() for example in examples]
    uses = Counter(names)
    return [
        example
        for example, name in zip(examples, names, strict=True)
        if uses[name] == 1
        and (example.rewritten is None or example.label == edits.ORIGINAL or name not in real)
    ]


def _check_size(
    name: str, corpus: Corpus, kept: list[Example], labels: Sequence[str], sides: Sequence[str]
) -> None:
    counts = Counter(example.sentence.side for example in kept)
    if len(labels) < 2 or any(counts[side] < _FEWEST[side] for side in sides):
        has_classes = len(labels) > 1  # the rows of a single class are of no use
        found = listing(f"{counts[side] if has_classes else 0:,} in {side}" for side in sides)
        raise LayerprobeError(
            f"{corpus.name} is too small for `--task {name}`. With the classes balanced, its {len(corpus):,} "
            f"sentences give {found}; the task needs {listing(_FEWEST[side] for side in sides)}. "
            "Use a larger treebank, or loosen any `--limit` or `--where`."
        )


def _as_text(example: Example, name: str) -> Text:
    source = example.sentence.source
    columns = {**source.columns, name: example.label} | ({"word": example.word} if example.word else {})
    side = cast(Split, example.sentence.side)
    turns = (*source.messages[:-1], *(replace(turn, content=example.text) for turn in source.messages[-1:]))
    return Text(
        example.text,
        source.origin,
        source.id,
        columns=columns,
        messages=turns,
        document=source.document,
        split=side,
    )
