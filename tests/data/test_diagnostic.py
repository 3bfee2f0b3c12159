import re
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import combinations

import pytest

import layerprobe as lp
from tests.internals import targets_of, text_of_words

SIDES = ("train", "dev", "test")
TASKS = [
    *("sentence_length", "word_content", "tree_depth", "top_constituents", "bigram_shift"),
    *("tense", "subj_number", "obj_number", "odd_man_out", "coordination_inversion"),
]


@pytest.fixture(scope="module")
def ewt(real_data):
    return lp.read(real_data / "ud-english-ewt")


@pytest.fixture(scope="module")
def rows_of(ewt):
    """For a task: each row's side, label, text, and the treebank sentence that it came from."""
    sources = {text.origin: text for text in ewt.texts}

    @cache
    def rows(task):
        targets = targets_of(ewt, task=task)
        assert (targets.unit, targets.label, targets.overlap) == ("sentence", task, 0)
        assert len(targets) + sum(targets.dropped.values()) == len(ewt)
        built = zip(targets.split, targets.labels, targets.passages, strict=True)
        return [(side, label, passage.text, sources[passage.origin]) for side, label, passage in built]

    return rows


def is_balanced(pairs):
    """Whether every label is equally common in every cell of (cell, label) pairs."""
    counts = Counter(pairs)
    labels = {label for _, label in counts}
    return all(len({counts[cell, label] for label in labels}) == 1 for cell, _ in counts)


def is_disjoint(pairs):
    pairs = set(pairs)
    words = {side: {word for where, word in pairs if where == side} for side in SIDES}
    return not any(words[one] & words[other] for one, other in combinations(SIDES, 2))


def words_of(text):
    return re.findall(r"\w+", text)


@pytest.mark.parametrize("task", TASKS)
def test_tasks_are_balanced_and_keep_the_treebank_split(rows_of, task):
    rows = rows_of(task)
    assert is_balanced((side, label) for side, label, _, _ in rows)
    assert min(Counter(side for side, *_ in rows)[side] for side in SIDES) >= 60
    assert all(side == source.split for side, _, _, source in rows)
    assert len({source.text for *_, source in rows}) == len({text for _, _, text, _ in rows}) == len(rows)


@pytest.mark.parametrize(
    ("task", "relation", "feature"),
    [("tense", "root", "Tense"), ("subj_number", "nsubj", "Number"), ("obj_number", "obj", "Number")],
)
def test_deciding_words_give_the_label_and_are_disjoint(rows_of, task, relation, feature):
    used = []
    for side, label, _, source in rows_of(task):
        columns = source.word_columns
        heads = ("0", str(columns["head"].index("0") + 1))
        arcs = enumerate(zip(columns["head"], columns["deprel"], strict=True))
        (word,) = [word for word, (head, name) in arcs if head in heads and name.split(":")[0] == relation]
        assert columns[feature][word] == label
        used += [
            (side, (name, columns[name][word].lower())) for name in ("form", "lemma") if columns[name][word]
        ]
    assert is_disjoint(used)


def test_length_and_word_labels(rows_of):
    for _, label, _, source in rows_of("sentence_length"):
        low, high = map(int, label.split("-"))
        assert low <= len(source.words) <= high
    classes = {label for _, label, _, _ in rows_of("word_content")}
    for _, label, _, source in rows_of("word_content"):
        assert [form for form in map(str.lower, source.word_columns["form"]) if form in classes] == [label]


def test_depth_is_right_and_independent_of_length(rows_of):
    def depth(heads, word):
        return 1 + depth(heads, int(heads[word - 1])) if word else 0

    for _, label, _, source in rows_of("tree_depth"):
        words = [word for word, name in enumerate(source.word_columns["deprel"], 1) if name != "punct"]
        assert max(depth(source.word_columns["head"], word) for word in words) == int(label)
    assert is_balanced(((side, len(source.words)), label) for side, label, _, source in rows_of("tree_depth"))


def test_top_constituents(rows_of):
    labels = {text: label for _, label, text, _ in rows_of("top_constituents")}
    assert len(set(labels.values())) == 20
    assert {"OTHER", "nsubj_ROOT_obj", "nsubj_cop_ROOT"} <= set(labels.values())


@pytest.mark.parametrize(("task", "changes"), [("bigram_shift", 2), ("odd_man_out", 1)])
def test_edits_change_words_and_nothing_around_them(rows_of, task, changes):
    replacements = []
    for side, label, text, source in rows_of(task):
        assert re.sub(r"\w+", "w", text) == re.sub(r"\w+", "w", source.text)
        old, new = words_of(source.text), words_of(text)
        places = [place for place in range(len(old)) if old[place] != new[place]]
        assert len(places) == (0 if label == "original" else changes)
        assert 0 not in places
        if len(places) == 2:
            assert new[places[0] : places[1] + 1] == [old[places[1]], old[places[0]]]
        elif places:
            assert old[places[0]][0].isupper() == new[places[0]][0].isupper()
            replacements.append((side, new[places[0]].lower()))
    assert is_disjoint(replacements)


def coordinations():
    """Sentences whose first clause is the longer in a third of the cases."""
    for n in range(300):
        first, second = (" quite" * (n % 3 == 0), " quite" * (n % 3 != 0))
        words = f"They{first} won{n} , but Ann{second} lost{n} .".split()
        root, conjunct = words.index(f"won{n}") + 1, words.index(f"lost{n}") + 1
        arcs = [(root, "nsubj"), *[(root, "advmod")] * bool(first), (0, "root"), (conjunct, "punct")]
        arcs += [(conjunct, "cc"), (conjunct, "nsubj"), *[(conjunct, "advmod")] * bool(second)]
        heads, relations = zip(*arcs, (root, "conj"), (root, "punct"), strict=True)
        columns = {"head": list(map(str, heads)), "deprel": relations, "lemma": ["they", *words[1:]]}
        yield text_of_words(words, columns, f"f, line {n}")


def test_inverted_clauses_leave_no_trace_in_capitals_or_length():
    targets = targets_of(lp.Corpus(tuple(coordinations()), "f"), task="coordination_inversion")
    shapes = {"original": r"They( quite)? won\d+ , but Ann( quite)? lost\d+ \."}
    shapes["inverted"] = r"Ann( quite)? lost\d+ , but they( quite)? won\d+ \."
    found = [
        re.fullmatch(shapes[label], p.text) for label, p in zip(targets.labels, targets.passages, strict=True)
    ]
    assert all(found)
    assert is_balanced(zip([match[1] for match in found], targets.labels, strict=True))


@pytest.mark.parametrize("task", ["bigram_shift", "odd_man_out", "subj_number"])
def test_the_seed_decides_and_row_order_does_not(ewt, task):
    def built(texts, seed):
        targets = targets_of(replace(ewt, texts=texts), task=task, seed=seed)
        return set(zip([passage.text for passage in targets.passages], targets.split, strict=True))

    texts = ewt.texts[-4000:]
    assert built(texts, 0) == built(texts[::-1], 0) != built(texts, 1)


def test_a_held_out_treebank_keeps_the_known_classes(ewt):
    classes = ["OTHER", "nsubj_ROOT_obj"]
    targets = targets_of(
        replace(ewt, texts=ewt.texts[:999]), task="top_constituents", held_out=True, classes=classes
    )
    assert (set(targets.split), set(targets.labels)) == ({"test"}, set(classes))


def test_a_chat_turn_holds_the_edited_text(real_data):
    corpus = lp.read(real_data / "ud-german-gsd", chat=True)
    targets = targets_of(corpus, task="bigram_shift")
    originals = {text.text for text in corpus.texts}
    seen = [passage.messages[-1].content in originals for passage in targets.passages]
    assert seen == (targets.labels == "original").tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "subject_number"}, "Did you mean 'subj_number'"),
        ({"task": "tense", "label": "upos"}, "Leave out `label`"),
        ({"task": "tense", "unit": "word"}, "Leave out `unit`"),
        ({"task": "tense"}, "needs upos"),
        ({"task": "sentence_length"}, "too small"),
        ({"task": "word_content"}, "too small"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        targets_of(lp.Corpus(tuple(coordinations()), "f"), **options)


def test_plain_texts_are_no_treebank():
    with pytest.raises(lp.LayerprobeError, match="CoNLL-U"):
        targets_of(lp.Corpus((lp.Text("Hello", "f"),), "f"), task="tense")
