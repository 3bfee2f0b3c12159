"""Tables, lines, JSON and CoNLL columns, as people save them."""

import csv
import gzip
import io
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerprobe as lp
from tests.internals import Message, decoding

ROWS = [
    ("The café, it seems, is shut.", "NA"),
    ('She said "no" twice.', "01"),
    ("Nothing came of it.", "None"),
]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def load(name, content, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return lp.read(folder / name, **options)

    return load


def labelled(corpus):
    return [(t.text, {k.lower(): v for k, v in t.columns.items()}.get("label")) for t in corpus.texts]


def written(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **({"lineterminator": "\n"} | dialect)).writerows(rows)
    return out.getvalue()


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


TABLE = [("text", "label"), *ROWS]
CLEAN = written(TABLE)
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
SAVED = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-unmarked.csv": CLEAN.encode("utf-16-be"),
    "windows.csv": CLEAN.replace("\n", "\r\n"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "semicolons.csv": written(TABLE, delimiter=";"),
    "hint.csv": "sep=;\n" + written(TABLE, delimiter=";"),
    "title.csv": "My data, second try\n\n" + CLEAN,
    "padded.csv": written([("Export", "", ""), ("", "", ""), *((*row, "") for row in TABLE)]),
    "blank-rows.csv": CLEAN.replace("\n", "\n\n,\n"),
    "spaces.csv": written(TABLE, quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "header-case.csv": written([(" Text", "LABEL "), *ROWS]),
    "joined.csv": written([*TABLE[:2], TABLE[0], *TABLE[2:]]),
    "total.csv": CLEAN + "Total,3\n",
    "headerless.csv": written(ROWS),
    "index.csv": written([("", *TABLE[0]), *((at, *row) for at, row in enumerate(ROWS))]),
    "no-suffix": CLEAN,
    "quoted.tsv": written(TABLE, delimiter="\t"),
    "unquoted.tsv": "".join("\t".join(row) + "\n" for row in TABLE),
    "label-first.txt": "".join(f"{label}\t{text}\n" for text, label in ROWS),
    "lines.jsonl": jsonl(*RECORDS),
    "lines.json": jsonl(*RECORDS),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
    "columns.json": json.dumps({key: [record[key] for record in RECORDS] for key in TABLE[0]}),
    "json.txt": jsonl(*RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, name):
    assert labelled(load(name, SAVED[name])) == ROWS


def test_whatever_is_left_out_is_counted(load):
    corpus = load("a.csv", "Export\n" + CLEAN + " ,01\ntext,label\nTotal,\n")
    assert corpus.dropped == {"title rows": 1, "empty text": 1, "repeated header rows": 1, "total row": 1}
    assert [text.origin for text in corpus.texts] == [f"a.csv, line {line}" for line in (3, 4, 5)]


def test_unbalanced_quotes_in_a_tsv_are_text(load):
    rows = [('"It opens here', "1"), ("and runs on", "0"), ('to close here"', "1"), ('"All quoted"', "0")]
    assert labelled(load("a.tsv", "".join("\t".join(row) + "\n" for row in [TABLE[0], *rows]))) == rows


def test_a_tsv_row_may_end_in_empty_cells(load):
    assert labelled(load("a.tsv", "text\tlabel\tby\na b\t1\t\nc d\t\t\n")) == [("a b", "1"), ("c d", "")]


def test_only_the_text_cell_keeps_its_spaces(load):
    (text,) = load("a.csv", "text,label\n  two  words , x \n").texts
    assert (text.text, text.columns) == ("two  words", {"text": "  two  words ", "label": "x"})


@pytest.mark.parametrize("first_score", ["4,5", "", "NaN"])
def test_headerless_pairs_with_decimal_commas(load, first_score):
    content = f"A man sings.;A man is singing.;{first_score}\n"
    content += "Dogs run far.;It is cold.;0,2\nI am here.;Here I am.;5,0\n"
    text = load("a.csv", content).texts[0]
    assert (text.text, text.second_text) == ("A man sings.", "A man is singing.")
    assert text.columns["label"] == first_score


def test_numbers_with_spaces_are_not_a_second_text(load):
    rows = [("Paris is large.", "2 102 650"), ("Rome is old.", "2 748 109"), ("Wien is calm.", "2 005 760")]
    assert labelled(load("a.csv", written(rows, delimiter=";"), header=False)) == rows


def test_an_unfamiliar_header_is_told_from_data(load):
    corpus = load("a.csv", "satz,wert\nDas ist gut,1\nDas ist schlecht,0\nEs geht so,1\n")
    assert corpus.texts[0].columns == {"satz": "Das ist gut", "wert": "1"}
    assert labelled(load("a.tsv", "word\tNOUN\nrun\tVERB\ncat\tNOUN\n"))[0] == ("word", "NOUN")


def test_notes_above_an_unfamiliar_header_are_titles(load):
    corpus = load("a.csv", "Umfrage\nStand,2024-01-01\n\nsatz,wert\n" + "Das ist gut,1\nDas nicht,0\n" * 2)
    assert (corpus.texts[0].columns, corpus.dropped) == (
        {"satz": "Das ist gut", "wert": "1"},
        {"title rows": 2},
    )


def test_blank_rows_do_not_turn_a_table_of_unspaced_texts_into_conll(load):
    assert (
        labelled(load("a.tsv", "text\tlabel\n" + "很好\t1\n不好\t0\n\n" * 4))
        == [("很好", "1"), ("不好", "0")] * 4
    )


def test_senteval_rows_may_have_extra_fields(load):
    corpus = load(
        "a.txt", "tr\tPAST\tIt rained hard .\nva\tPRES\tis\tx\tIt is wet .\nte\tPAST\tgot\tIt got dry .\n"
    )
    assert labelled(corpus) == [
        ("It rained hard .", "PAST"),
        ("It is wet .", "PRES"),
        ("It got dry .", "PAST"),
    ]
    assert [text.split for text in corpus.texts] == ["train", "dev", "test"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Yes, it is.", "No, it is not.", "Well, perhaps."],
        ["3 dogs ran home.", "12 men stayed."],
        ["The cat sleeps.", "The cat sleep.", "", "The dog barks.", "The dog bark."],
        ["The cat sleeps", "The cat sleep", "", "The dog sleeps", "The dog sleep"] * 4,
        ["one\u2028line", "text"],
    ],
)
def test_plain_sentences_have_no_columns(load, lines):
    corpus = load("a.txt", "\n".join(lines))
    assert [(text.text, text.columns) for text in corpus.texts] == [(line, {}) for line in lines if line]


def test_a_label_before_each_line(load):
    assert labelled(load("a", "1 fine , thanks\n0 not so\n")) == [("fine , thanks", "1"), ("not so", "0")]
    assert labelled(load("a", "sport a goal\n", delimiter="space")) == [("a goal", "sport")]
    assert labelled(load("a", "1 fine\n0 not\n", delimiter="none"))[0] == ("1 fine", None)


def test_json_values_stay_as_written(load):
    content = '{"text": "a", "x": 1.10, "y": true, "z": null, "n": NaN, "m": {"k": 1e3}}\n{"Text": "b"}'
    first, second = load("a.jsonl", content).texts
    assert first.columns == {"text": "a", "x": "1.10", "y": "true", "z": "", "n": "", "m.k": "1e3"}
    assert (second.text, second.columns["x"]) == ("b", "")


def test_minimal_pairs_become_two_texts_of_one_document(load):
    texts = load("a.jsonl", jsonl(*[{"sentence_good": "It is.", "sentence_bad": "It are."}] * 2)).texts
    assert [(text.text, text.columns["label"]) for text in texts[:2]] == [
        ("It is.", "good"),
        ("It are.", "bad"),
    ]
    assert texts[0].document == texts[1].document != texts[2].document
    assert len({text.id for text in texts}) == 4


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl({"id": 7, "tokens": ["New York", "#1"], "tags": ["LOC", None], "links": []})),
        ("a.csv", written([("id", "tokens", "tags"), (7, ["New York", "#1"], ["LOC", None])])),
    ],
)
def test_word_lists(load, name, content):
    (text,) = load(name, content).texts
    assert (text.text, text.words, text.id) == ("New York #1", ((0, 8), (9, 11)), "7")
    assert text.word_columns == {"form": ("New York", "#1"), "tags": ("LOC", None)}


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize(
    ("words", "tags"),
    [
        ("""["it's", "a b", "..."]""", "[1, 0, null]"),
        ("""["it's", 'a b', '...']""", "[1, 0, nan]"),
        ("""["it's" 'a b'\n '...']""", "[ 1  0 None]"),
    ],
)
def test_word_lists_saved_as_strings(load, name, words, tags):
    rows = [{"tokens": words, "tags": tags}, {"tokens": "", "tags": ""}]
    content = written([rows[0], *(row.values() for row in rows)]) if name == "a.csv" else jsonl(*rows)
    (text,) = load(name, content.replace("\n,\n", "\n,[]\n")).texts
    assert text.word_columns == {"form": ("it's", "a b", "..."), "tags": ("1", "0", None)}


@pytest.mark.parametrize("write", [json.dumps, str, lambda turns: str(turns).replace("}, ", "}\n ")])
def test_messages_saved_as_strings(load, write):
    cell = write([{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Hello"}])
    table = written([("messages", "label"), (cell, 1), ("", 0)])
    for corpus in (load("a.csv", table), load("a.jsonl", jsonl({"messages": cell, "label": 1}))):
        (text,) = corpus.texts
        assert text.messages == (Message("user", "Hi there"), Message("assistant", "Hello"))


@pytest.mark.parametrize("text", ["[3, 1, 2]", "[1] See also [2]", "[laughs]"])
def test_a_text_in_brackets_is_a_text(load, text):
    assert labelled(load("a.jsonl", jsonl({"text": text, "label": "x"}))) == [(text, "x")]


def test_conll_columns_with_documents(load):
    start = "-DOCSTART- -X- O\n\n"
    texts = load("a.txt", f"{start}Text NN O\n# SYM O\n\nBonn NNP B-LOC\n\n{start}It PRP O\n").texts
    assert texts[0].word_columns == {
        "form": ("Text", "#"),
        "2": ("NN", "SYM"),
        "3": ("O", "O"),
        "label": ("O", "O"),
    }
    assert texts[0].document == texts[1].document != texts[2].document


def test_conll_columns_with_a_header_comments_or_word_numbers(load):
    (text,) = load("a.conll", "pos\tword\nDET\tthe\nNOUN\tcat\n").texts
    assert text.word_columns == {"form": ("the", "cat"), "pos": ("DET", "NOUN")}
    (text,) = load("a.iob2", "# sent_id = s1\n1\tin\tO\n2\tBonn\tB-LOC\n").texts
    assert (text.id, text.text, text.word_columns["label"]) == ("s1", "in Bonn", ("O", "B-LOC"))


@pytest.mark.parametrize("gap", " \t")
def test_conll_comments_are_not_words(load, gap):
    comments = ["# newdoc id = d1\n# sent_id=s1", "# newpar\n#genre=web", "# newdoc", "# newdoc id=d1"]
    texts = load("a.conll", "".join(f"{lines}\n#{gap}O\n#a=b{gap}O\n\n" for lines in comments)).texts
    assert [text.text for text in texts] == ["# #a=b"] * 4
    assert (texts[0].id, texts[0].columns, texts[1].columns) == ("s1", {}, {"genre": "web"})
    assert [text.document == "d1" for text in texts] == [True, True, False, True]
    assert texts[2].document


def test_a_remark_above_tabbed_conll_columns_is_skipped(load):
    assert load("a.conll", "# checked\n# sent_id = 1\t\nBonn\tB-LOC\n").texts[0].text == "Bonn"


@pytest.mark.parametrize(("name", "gap"), [("a.bio", "\t"), ("a.txt", " ")])
@pytest.mark.parametrize("tags", [("O", "B-loc"), ("O", "place")])
def test_tags_before_words_are_not_read_backwards(load, name, gap, tags):
    places = ["Bonn", "Lyon", "Pisa", "Graz", "Oslo", "Bern"]
    content = "".join(f"O{gap}in\nO{gap}old\n{tags[1]}{gap}{place}\n\n" for place in places)
    with pytest.raises(lp.LayerprobeError, match=r"column 1 looks like tags.*text=2"):
        load(name, content)
    text = load(name, content, text="2").texts[0]
    assert (text.text, text.word_columns["label"]) == ("in old Bonn", ("O", *tags))


@pytest.mark.parametrize(("name", "line"), [("a.conll", "a\tO"), ("a.conllu", "1\ta" + "\t_" * 8)])
def test_a_split_comment_is_a_split_column(load, name, line):
    content = f"# split = train\n{line}\n\n# split = test\n{line}\n"
    assert [text.split for text in load(name, content).texts] == ["train", "test"]
    assert [text.split for text in load(name, content, split="none").texts] == [None, None]


def test_conversations(load):
    turns = (Message("system", "Be brief."), Message("user", "Hi there"), Message("assistant", "Hello"))
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    from_list = load("a.jsonl", jsonl({"messages": messages, "label": 1}))
    from_columns = load(
        "a.csv", "s,u,a,label\nBe brief.,Hi there,Hello,1\n", system="s", user="u", assistant="a"
    )
    for (text,) in (from_list.texts, from_columns.texts):
        assert (text.messages, text.text, text.columns["label"]) == (turns, "Hello", "1")
    assert load("a.txt", "Hi there", chat=True).texts[0].messages == turns[1:2]
    assert load("a.csv", "s,text\nBe brief.,Hi there", system="s").texts[0].messages == turns[:2]


def test_split_columns(load):
    def splits(content, **options):
        return [text.split for text in load("test.csv", content, **options).texts]

    assert splits("text,Split\na, Train\nb,validation\nc,te\n") == ["train", "dev", "test"]
    assert splits("text,is_test\na,False\nb,1\n") == ["train", "test"]
    assert splits("text,side\na,train\nb,test\n", split="side") == ["train", "test"]
    assert splits("text,split\na,train\nb,other\n", split="none") == [None, None]
    assert splits("text,set\na,cities\nb,animals\n") == [None, None]


REFUSED = [
    ("a.csv", CLEAN + "one, two,1\n", {}, "line 5: the table has 2 columns, but this row has 3"),
    ("a.csv", CLEAN + "cut short\n", {}, "line 5: the table has 2 columns, but this row has 1"),
    ("a.csv", "text,label,by\n" + "a b,1,me\nc d,you\n" * 3, {}, "line 3: the table has 3 columns"),
    ("a.csv", "tr,1,It is good\ntr,0,Well, it is not\nte,1,So it is\n", {}, "line 2: the table has 3"),
    ("a.tsv", "train\t1\tIt is\ntrain\t0\tWell\tit is not\ntest\t1\tSo it is\n", {}, "line 2: the table"),
    ("a.csv", CLEAN + '"never closed,1\nnext,0\n', {}, "line 5: a quotation mark"),
    ("a.csv", "text,label,Label\na,1,2\n", {}, "line 1: two columns are named"),
    ("a.csv", "text,split\na,train\nb,trian\n", {}, "line 3: unknown split 'trian'.*split=.none"),
    ("a.csv", "cat,dog\nhen,fox\nant,bee\n", {}, "`header=True` or `header=False`"),
    ("a.csv", "prompt,reply,label\nhow are you,I am fine,1\n", {}, "which column.*`text`"),
    ("a.csv", "tokens,label\n['a'],1\n['b'],0\n['c' 'd,1\n", {}, "line 4: 'tokens' must be a list"),
    ("a.csv", "tokens,label\n['a' ... 'z'],1\n", {}, "line 2: 'tokens' looks like a list"),
    ("a.csv", 'words,label\n"[a, cat]",1\n', {}, "line 2: 'words' looks like a list"),
    ("a.csv", CLEAN, {"text": "txet"}, "Did you mean 'text'"),
    ("a.csv", CLEAN, {"encoding": "klingon"}, "Unknown `encoding='klingon'`"),
    ("a.csv", CLEAN, {"delimiter": "::"}, "`delimiter`"),
    ("a.csv", "premise,hypothesis\na b,c d\n", {"chat": True}, "line 2: a text pair"),
    ("a.csv", CLEAN.encode() + b"caf\xe9,1\n", {"encoding": "utf-8"}, "line 5: not valid utf-8"),
    ("a.csv", gzip.compress(CLEAN.encode())[:-9], {}, "unfinished gzip"),
    ("a.csv", "text,label\n", {}, "holds no texts"),
    ("a.zip", b"PK\x03\x04", {}, "Save the sheet as CSV"),
    ("a.parquet", b"PAR1", {}, "not a whole Parquet file"),
    ("a.txt", "1 good\n0 bad\n1 fine\nawful one\n", {}, "line 4: most lines start with a label"),
    ("a.conll", "a O\n# sent_id=2\nc O\n", {}, "line 2: the file has 2 columns, but"),
    ("a.conll", "a\tO\nb\nc\tO\n", {}, "line 2: the file has 2 columns"),
    ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}', {}, "line 2: not valid JSON"),
    ("a.jsonl", '{"text": "a", "text": "b"}', {}, "line 1: the field 'text' is given twice"),
    ("a.jsonl", '{"text": "a"}\n[1]', {}, "line 2: expected a dict"),
    ("a.jsonl", '{"text": "\\ud83d"}', {}, "line 1: half of a character"),
    ("a.json", "[" * 100_000, {}, "nested too deeply"),
    ("a.jsonl", jsonl({"words": ["a", "b"], "labels": ["O"]}), {}, "line 1: 2 words but 1 in 'labels'"),
    (
        "a.jsonl",
        jsonl({"messages": [{"role": "bot", "content": "a"}]}),
        {},
        "line 1, message 1: unknown role",
    ),
    ("a.jsonl", jsonl({"messages": [{"role": "user"}]}), {}, "line 1, message 1: a message needs"),
    ("a.jsonl", jsonl({"messages": ["hello"]}), {}, "line 1, message 1: a message needs"),
]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"), REFUSED, ids=[case[3] for case in REFUSED]
)
def test_a_bad_file_is_refused_with_the_cause(load, name, content, options, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        load(name, content, **options)


def test_limits_on_size(load, monkeypatch):
    monkeypatch.setattr(decoding, "LONGEST_LINE", 100)
    monkeypatch.setattr(decoding, "MOST_BYTES", 1000)
    assert len(load("a.txt", "a" * 100 + "\nb")) == 2
    with pytest.raises(lp.LayerprobeError, match="line 2: longer than the limit"):
        load("a.txt", "a\n" + "b" * 101)
    with pytest.raises(lp.LayerprobeError, match="more than the limit"):
        load("a.txt.gz", gzip.compress(b"a\n" * 1000))


@pytest.mark.parametrize(
    ("folder", "splits", "classes"),
    [
        ("sst2", {"train": 6920, "dev": 872, "test": 1821}, 2),
        ("trec", {"train": 5452, "test": 500}, 6),
        ("rusenteval", {"train": 6233, "dev": 1649, "test": 741}, 2),
        ("xprobe-en/sentence_length", {"dev": 4998, "test": 4998}, 6),
        ("xprobe-en/subj_number", {"dev": 10000, "test": 10000}, 2),
        ("blimp", {None: 8000}, 2),
        ("geometry-of-truth/cities.csv", {None: 1496}, 2),
    ],
)
def test_real_sentence_sets(real_data, folder, splits, classes):
    corpus = lp.read(real_data / folder, encoding="latin-1" if folder == "trec" else None)
    assert Counter(text.split for text in corpus.texts) == splits
    assert len({text.columns["label"] for text in corpus.texts}) == classes
    assert not corpus.dropped


def test_real_pairs_places_and_entities(real_data):
    with (real_data / "stsb/stsb-en-train.csv").open(encoding="utf-8", newline="") as file:
        expected = [[cell.strip() for cell in row] for row in csv.reader(file)]
    pairs = lp.read(real_data / "stsb").texts
    assert [[t.text, t.second_text, t.columns["label"]] for t in pairs if t.split == "train"] == expected
    places = lp.read(real_data / "world-place").texts
    assert Counter(text.split for text in places) == {"train": 31668, "test": 7917}
    assert all(text.text == text.columns["name"].strip() for text in places)
    words = Counter(t.split for t in lp.read(real_data / "wnut17").texts for _ in t.word_columns["label"])
    assert words == {"train": 62730, "dev": 15733, "test": 23394}


awkward = st.text(st.sampled_from("ab é字\"',;|\t\n#\\\u2028\x85"), min_size=1, max_size=12).filter(str.strip)
tables = st.lists(st.tuples(awkward, st.sampled_from(["0", "01", "NA", "None"])), min_size=1, max_size=8)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@given(tables, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), encodings)
def test_what_the_csv_module_writes_is_read_back(load, rows, delimiter, quoting, encoding):
    content = written([TABLE[0], *rows], delimiter=delimiter, quoting=quoting, lineterminator="\r\n")
    assert labelled(load("a.csv", content.encode(encoding))) == [
        (text.strip(), label) for text, label in rows
    ]


@given(tables, encodings)
def test_what_the_json_module_writes_is_read_back(load, rows, encoding):
    content = "\n".join(
        json.dumps({"text": text, "label": label}, ensure_ascii=False) for text, label in rows
    )
    assert labelled(load("a.jsonl", content.encode(encoding))) == [
        (text.strip(), label) for text, label in rows
    ]


tagged = st.tuples(st.text('ab#"_=é', min_size=1, max_size=3), st.sampled_from(["O", "B-X"]))


@given(st.lists(st.lists(tagged, min_size=1, max_size=4), min_size=1, max_size=4), st.sampled_from(" \t"))
def test_conll_columns_are_read_back(load, sentences, gap):
    texts = load("a.conll", f"\n{gap}\n".join("\n".join(map(gap.join, words)) for words in sentences)).texts
    words = [[t.text[start:end] for start, end in t.words] for t in texts]
    assert [
        list(zip(w, t.word_columns["label"], strict=True)) for w, t in zip(words, texts, strict=True)
    ] == sentences


scraps = st.lists(
    st.sampled_from(["text", "label", "words", "tr", "1", "a b", "_", *'\t\t\n\n\r,; "#[]{}:']), max_size=25
)


@given(scraps, st.sampled_from(["a", "a.csv", "a.tsv", "a.json", "a.jsonl", "a.conll", "a.conllu"]))
def test_any_file_gives_texts_or_a_plain_refusal(load, scraps, name):
    try:
        corpus = load(name, "".join(scraps))
    except lp.LayerprobeError as error:
        assert name in str(error)
    else:
        assert corpus.texts and all(text.text.strip() for text in corpus.texts)
