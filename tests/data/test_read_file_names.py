"""What a folder's file names add: classes, and labels in a file of their own."""

import pytest

import layerprobe as lp
from tests.data.files import CASES, labelled, load, sentences


def fill(folder, files):
    for name, content in files.items():
        (folder / name).write_text(content)
    return folder


def test_a_files_name_gives_its_class():
    corpus = load(CASES / "class_by_split")
    assert [(text.text, text.split, text.columns["label"]) for text in corpus.texts] == [
        ("Pass the salt.", "train", "blunt"),
        ("Please pass the salt.", "train", "polite"),
        ("Shut the gate.", "dev", "blunt"),
        ("Could you shut the gate?", "dev", "polite"),
        ("Give me a pen.", "test", "blunt"),
        ("May I borrow a pen?", "test", "polite"),
    ]


@pytest.mark.parametrize("pattern", ["{split}.{kind}", "films-{kind}-{split}.txt", "{split}_{kind}.txt"])
def test_a_class_is_what_the_names_do_not_share(tmp_path, pattern):
    names = [pattern.format(split=split, kind=kind) for split in ("train", "test") for kind in ("neg", "pos")]
    corpus = load(fill(tmp_path, dict.fromkeys(names, "Some words.\n")))
    assert corpus.per_text("label") == corpus.per_text("file") == ["neg", "pos"] * 2


def test_a_name_never_replaces_the_files_own_labels(tmp_path):
    names = ["de_train.csv", "en_train.csv", "de_test.csv", "en_test.csv"]
    corpus = load(fill(tmp_path, dict.fromkeys(names, "text,sentiment\nfine,1\n")))
    assert [text.columns for text in corpus.texts[:1]] == [{"text": "fine", "sentiment": "1", "file": "de"}]


@pytest.mark.parametrize(
    "names",
    [
        ["train_1.csv", "train_2.csv", "test_1.csv", "test_2.csv"],
        ["train.csv", "train.tsv", "test.csv", "test.tsv"],
        ["a_train.csv", "b_train.csv", "a_test.csv", "c_test.csv"],
        ["train.words", "train.pos", "test.words", "test.pos"],
        ["X_train.csv", "y_train.csv", "X_test.csv", "y_test.csv"],
    ],
    ids=["folds", "formats", "other classes", "words and tags", "inputs and outputs"],
)
def test_names_that_may_not_be_classes_are_refused(tmp_path, names):
    with pytest.raises(lp.LayerprobeError, match=r"several \w+ files"):
        load(fill(tmp_path, dict.fromkeys(names, "text\nfine\n")))


@pytest.mark.parametrize("source", ["paired", "paired/test.label"])
def test_paired_files(source):
    corpus = load(CASES / source)
    assert sentences(corpus) == ["Otters swim fast .", "The kettle sang .", "We sell rope ."]
    assert " ".join(corpus.per_word("label")) == "NNS VBP RB . DT NN VBD . PRP VBP NN ."
    assert corpus.per_text("split") == [None] * 3


def test_the_texts_of_a_pair_can_be_read_alone():
    corpus = load(CASES / "paired/test.in")
    assert not corpus.texts[0].words
    assert any("test.label" in note for note in corpus.notes)


@pytest.mark.parametrize(
    "pair", [("{}.in", "{}.label"), ("{}.words.txt", "{}.tags.txt"), ("{}.txt", "{}.out")]
)
def test_a_pair_for_each_split(tmp_path, pair):
    splits = ["train", "dev", "test"]
    for split in splits:
        fill(
            tmp_path, {pair[0].format(split): f"\nthe {split}\n", pair[1].format(split): f"\nDT {split}\n\n"}
        )
    corpus = load(tmp_path)
    assert corpus.per_text("split") == splits
    assert corpus.per_word("label") == ["DT", "train", "DT", "dev", "DT", "test"]


def test_a_pair_with_one_label_a_line(tmp_path):
    files = {"text.txt": "I like it a lot\nNo\nSo so\n", "labels.txt": "very good\nbad\nbad\n"}
    assert labelled(load(fill(tmp_path, files))) == [
        ("I like it a lot", "very good"),
        ("No", "bad"),
        ("So so", "bad"),
    ]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("A B\nA B C\nA B C\n", "line 3: 4 words, but 3 labels"),
        ("A B C\nA B C D\nA B\n", "line 1: 2 words, but 3 labels"),
        ("A B\nA B C\n", "line 3: a.label has nothing"),
    ],
)
def test_a_pair_that_is_out_of_step_is_refused(tmp_path, labels, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        load(fill(tmp_path, {"a.in": "a b\na b c\na b c d\n", "a.label": labels}))


def test_two_files_of_texts_are_no_pair(tmp_path):
    corpus = load(fill(tmp_path, {"in_domain.txt": "One here.\n", "out_domain.txt": "Two there.\n"}))
    assert corpus.per_text("file") == ["in_domain.txt", "out_domain.txt"]
