"""The obvious reading is taken. Where there are two, the message names the option that settles it."""

import csv
from pathlib import Path

import pytest
from PIL import Image

import layerprobe as lp
from tests.data.files import CASES, labelled, load, sentences

TEXT = "The dog by the gate"
WORDS = TEXT.split()


def pictures(root, *folders):
    for shade, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        Image.new("L", (4, 4), shade).save(root / folder / "a b.png")
    return root


@pytest.mark.parametrize(
    "row",
    [
        {"text": TEXT, "good": " is", "bad": " are"},
        {"sentence": TEXT, "grammatical": "It is here.", "ungrammatical": "It are here."},
        {"prompt": TEXT, "good": " is", "bad": " are"},
        {"prefix": TEXT, "good": " is", "bad": " are"},
        {"review": TEXT, "good": True, "bad": False},
        {"text": TEXT, "messages": 3},
        {"text": "s1", "sentence": TEXT},
        {"text": TEXT, "tokens": [{"text": "The", "id": 0}], "spans": [{"start": 0, "end": 3}]},
        {"text": TEXT, "tokens": WORDS, "tags": list("DNPDN")},
        {"id": 1, "data": {"text": TEXT}, "file_upload": "all of my texts.json"},
        (TEXT, {"entities": [(4, 7, "ANIMAL")]}),
    ],
)
def test_other_columns_do_not_displace_the_text(row):
    assert sentences(lp.read([row])) == [TEXT]


@pytest.mark.parametrize(
    ("rows", "column"),
    [
        ([{"text": TEXT, "premise": "It is here.", "hypothesis": "It is near."}], "text"),
        ([{"text": TEXT, "sentence_good": "It is here.", "sentence_bad": "It are here."}], "text"),
        ([{"text": TEXT, "messages": [{"role": "user", "content": "Hi"}]}], "text"),
        ([{"text": TEXT, "statement": "It is by the gate."}], "text"),
        ([{"text": TEXT, "tokens": ["odd", "ones"], "weights": [1, 0]}], "text"),
        ([{"uid": f"u{n}", "lemma": "dog", "label": n} for n in range(3)], "lemma"),
        ([{"word": "dog", "notes": note} for note in ("", "", "not sure of this")], "word"),
        ([{"prompt": TEXT, "tokens": [464, 3290]}], "prompt"),
        ([{"review": TEXT, "sentence": "s1"}], "review"),
        ([{"Sentence #": number, "word": "dog"} for number in ("Sentence: 1", "", "")], "word"),
    ],
)
def test_two_possible_texts_are_not_chosen_between(rows, column):
    with pytest.raises(lp.LayerprobeError, match=r"which column.*`text`"):
        lp.read(rows)
    assert sentences(lp.read(rows, text=column)) == [row[column] for row in rows]


def test_tuples_may_put_the_label_first():
    rows = [(f"Film {n} was fine.", ("pos", "neg")[n % 2]) for n in range(6)]
    assert labelled(lp.read([row[::-1] for row in rows])) == rows


@pytest.mark.parametrize(
    "source",
    [
        ["my data.csv", "missing.jsonl"],
        [Path("my data.csv")],
        ("train", "test"),
        {"train": ["a.csv"], "test": ["b.csv"]},
        {"train": "my data.csv"},
        [{"path": "docs/first one.txt", "label": 1}],
    ],
)
def test_names_of_files_are_not_texts(source, tmp_path, monkeypatch):
    monkeypatch.chdir(pictures(tmp_path, "train", "test"))
    Path("my data.csv").write_text("text\nhello\n")
    with pytest.raises(lp.LayerprobeError, match="holds the names of files"):
        lp.read(source)


def test_texts_may_mention_files_or_be_said_to_be_their_names():
    assert sentences(lp.read(["Summarise notes.txt"])) == ["Summarise notes.txt"]
    assert sentences(lp.read(["a.csv", "b.png"], format="lines")) == ["a.csv", "b.png"]
    assert (
        sentences(lp.read([{"text": "b.png"}])) == sentences(lp.read([{"p": "b.png"}], text="p")) == ["b.png"]
    )


@pytest.mark.parametrize("cell", [Image.new("L", (4, 4)), "un thé".encode("cp1252")])
def test_objects_and_undecodable_bytes_are_not_texts(cell):
    with pytest.raises(lp.LayerprobeError, match=r"row 1: .* is no text"):
        lp.read([{"input": cell, "label": 1}])


@pytest.mark.parametrize("header", ["path,label\n", "image,label\n", "File Path,label\n", ""])
def test_any_column_may_name_the_pictures(tmp_path, header):
    pictures(tmp_path, "x", "y", "z")
    corpus = load(tmp_path / "list.csv", header + "x/a b.png,cat\ny/a b.png,dog\nz/a b.png,cat\n")
    assert [text.file.path for text in corpus.texts] == [str(tmp_path / f / "a b.png") for f in "xyz"]
    assert corpus.per_text("label") == ["cat", "dog", "cat"]


def test_a_list_of_pictures_and_two_columns_of_them(tmp_path):
    paths = sorted(pictures(tmp_path, "x", "y").glob("*/*"))
    assert [text.file.path for text in lp.read(paths).texts] == list(map(str, paths))
    with pytest.raises(lp.LayerprobeError, match="names files in image, mask"):
        lp.read([{"image": paths[0], "mask": paths[1]}])


@pytest.mark.parametrize(
    "splits",
    [
        ("training_set", "test_set"),
        ("train_images", "test_images"),
        ("train-clean-100", "test-clean"),
        ("TrainData", "Testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_split_folders_are_not_classes(tmp_path, splits):
    corpus = lp.read(pictures(tmp_path, *(f"{split}/{kind}" for split in splits for kind in ("cat", "dog"))))
    assert corpus.per_text("label") == ["cat", "dog"] * 2
    assert corpus.per_text("split") == ["train", "train", "test", "test"]


@pytest.mark.parametrize(
    "folders",
    [
        "train/cat train/dog holdout/cat holdout/dog",
        "train/cat train/dog other/cat",
        "fit/cat fit/dog score/cat score/dog",
        "train-clean-100/19 train-clean-360/14 dev-clean/84",
        "train holdout",
        "fold1 fold2 fold3",
        "bullet_train test_tube",
    ],
)
def test_folders_that_may_be_splits_or_classes(tmp_path, folders):
    with pytest.raises(lp.LayerprobeError, match=r"splits or classes.*`test`.*split=.none"):
        lp.read(pictures(tmp_path, *folders.split()))
    classes = lp.read(tmp_path, split="none").per_text("label")
    assert classes == sorted(folder.split("/")[0] for folder in folders.split())


def test_a_few_classes_may_have_a_split_in_their_names(tmp_path):
    classes = ["bullet_train", "cat", "dog", "hen", "test_tube"]
    assert lp.read(pictures(tmp_path, *classes)).per_text("label") == classes


@pytest.mark.parametrize(
    ("lines", "tags"),
    [
        (["1 Mira B-PER - x", "2 flew O - -"], ["B-PER", "O"]),
        (["1 Mira B-PER - ann", "2 flew O - ann"], ["B-PER", "O"]),
        (["Mira B-PER ann", "flew O bob"], ["B-PER", "O"]),
        (["Mira NNP B-NP B-PER", "flew VBD B-VP O"], ["B-PER", "O"]),
        (["Mira mira PROPN", "flew fly VERB"], ["PROPN", "VERB"]),
        (["1 Mira B-PER B-PER", "2 flew O O"], None),
        (["Mira B-PER NNP", "flew O VBD"], None),
        (["Mira NNP ann", "flew VBD ann"], None),
    ],
)
def test_the_label_of_a_word_is_its_tag_or_must_be_named(tmp_path, lines, tags):
    (text,) = load(tmp_path / "a.iob2", "\n".join(lines).replace(" ", "\t")).texts
    assert (text.text, text.word_columns.get("label")) == ("Mira flew", tags and tuple(tags))


def test_universal_ner(real_data):
    for path in (real_data / "uner-english-ewt").glob("*.iob2"):
        lines = [line.split("\t") for line in path.read_text("utf-8").split("\n") if line[:1].isdigit()]
        assert lp.read(path).per_word("label") == [cells[2] for cells in lines]
    assert {"B-PER", "I-LOC", "O"} < set(lp.read(real_data / "uner-english-ewt").per_word("label"))


@pytest.mark.parametrize(
    "lines",
    [
        ["2 dogs are near the gate"],
        ["1 dog is near the gate"],
        ["True love waits"],
        ["2 dogs are near the gate", "3 cats sleep", "2 hens lay"],
        ["1 dog is near the gate", "2 dogs are near the gate"],
        ["2 dogs ran", "2 cats ran", "2 hens ran", "The fox ran"],
    ],
)
def test_a_line_keeps_its_first_word(tmp_path, lines):
    assert sentences(load(tmp_path / "a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize(
    "lines",
    [
        ["1 dog is here", "2 dogs are here", "1 cat is here"],
        ["0 dogs are here", "1 dog is here", "2 dogs are here"],
        ["1 dog is here", "1 cat is here"],
        ["2.5 million came", "1.5 million left"],
        ["Positive results came", "Negative results came"],
    ],
)
def test_a_first_word_that_may_be_a_label(tmp_path, lines):
    with pytest.raises(lp.LayerprobeError, match=r"delimiter=.space.*delimiter=.none"):
        load(tmp_path / "a.txt", "\n".join(lines))
    assert sentences(load(tmp_path / "a.txt", delimiter="none")) == lines
    assert load(tmp_path / "a.txt", delimiter="space").per_text("label") == [x.split()[0] for x in lines]


@pytest.mark.parametrize(
    "lines",
    [["5 A fine film", "2 Dull", "5 Grand"], ["pos fine", "neg dull"], ["__label__a x", "__label__b y"]],
)
def test_plain_labels_need_no_option(tmp_path, lines):
    assert load(tmp_path / "a.txt", "\n".join(lines)).per_text("label") == [x.split()[0] for x in lines]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"It opens,1\nit closes",0\nanother one,1\n',
        'label,text\npos,"It opens\nneg,it goes on\nneg,it closes"\nneg,another one\n',
        'id,text\na1,"It opens\na2,it closes"\na3,another one\n',
        'text,score\n"It opens,0.25\nit closes",0.75\nanother one,0.50\n',
        'text\n"It opens\nit closes"\nanother one\n',
    ],
)
def test_rows_between_stray_quotation_marks_are_not_merged(tmp_path, content):
    with pytest.raises(lp.LayerprobeError, match=r"line 2: a quoted cell.*format=.csv"):
        load(tmp_path / "a.csv", content)
    assert len(load(tmp_path / "a.csv", format="csv")) == 2


def test_texts_of_several_lines_are_read(tmp_path):
    rows = [("Dear all,\nit costs 5,000\nor so", "1"), ("On May 5, 2020\nwe met", "0"), ("Fine", "1")]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    assert labelled(load(tmp_path / "a.csv")) == rows


def test_empty_rows_can_be_traced(tmp_path):
    assert lp.read(["a", "", None, float("nan"), "b"]).empty_rows == tuple(
        f"data, row {n}" for n in (2, 3, 4)
    )
    assert load(tmp_path / "a.csv", 'text\na\n""\nb\n').empty_rows == ("a.csv, line 3",)
    for name, gap in (("a.csv", ","), ("a.tsv", "\t")):
        corpus = load(tmp_path / name, "Title,\n,\ntext,id\na,1\n,\n\nb,3\n,\n".replace(",", gap))
        assert (sentences(corpus), corpus.empty_rows) == (["a", "b"], (f"{name}, line 5",))


def test_a_column_like_a_split_is_used_or_ignored_only_when_told():
    with pytest.raises(lp.LayerprobeError, match="a split in 'set-0'"):
        load(CASES / "numbered_split.csv")
    splits = load(CASES / "numbered_split.csv", split="set-0").per_text("split")
    assert [splits.count(split) for split in ("train", "dev", "test")] == [20, 10, 10]
    assert set(load(CASES / "numbered_split.csv", split="none").per_text("split")) == {None}


@pytest.mark.parametrize(("name", "values"), [("my part", ("Train", "valid")), ("test", (True, False))])
def test_what_looks_like_a_split(name, values):
    rows = [{"text": TEXT, name: value} for value in values]
    with pytest.raises(lp.LayerprobeError, match="seems to have a split"):
        lp.read(rows)
    assert lp.read({"train": rows, "test": rows}).per_text("split") == ["train", "train", "test", "test"]


@pytest.mark.parametrize(("name", "values"), [("vehicle", ("train", "bus", "train")), ("ok", (True, False))])
def test_what_does_not_look_like_a_split(name, values):
    assert set(lp.read([{"text": TEXT, name: value} for value in values]).per_text("split")) == {None}


def test_a_stripped_ending_is_remembered():
    assert [(text.text, text.ending) for text in lp.read([" One \n", "Two"]).texts] == [
        ("One", " \n"),
        ("Two", ""),
    ]


def test_a_held_out_part_is_not_replaced_by_a_random_split(tmp_path):
    for name in ("train.csv", "holdout.csv"):
        (tmp_path / name).write_text("text,label\nfine,1\n")
    with pytest.raises(lp.LayerprobeError, match="which the test set"):
        lp.read(tmp_path)
    with pytest.raises(lp.LayerprobeError, match="which split 'eval' is"):
        lp.read({"train": ["a"], "eval": ["b"]})


def test_the_header_of_one_column_is_no_title(tmp_path):
    with pytest.raises(lp.LayerprobeError, match="line 2: the table has 1 columns"):
        load(tmp_path / "a.csv", "text\nYes, it is here.\nNo, it is not here.\n")
