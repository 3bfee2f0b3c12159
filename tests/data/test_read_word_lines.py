"""Files of one word a line, other than plain CoNLL-U and CoNLL-2003."""

import conllu
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerprobe as lp
from tests.data.files import CASES, labelled, load, sentences
from tests.internals import with_single_spaces

STANDARD = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
PLUS = (CASES / "plus.conllu").read_text()
ZUM = [
    "1 #1 _ X _ _ 4 dep _ _ *",
    "2-3 zum _ _ _ _ _ _ _ _ _",
    "2 zu zu ADP _ _ 4 case _ _ 1:X",
    "3 dem der DET _ Case=Dat 4 det _ _ 1",
    "3.1 geht _ VERB _ _ _ _ _ _ _",
    "4 Bad Bad NOUN _ Case=Dat 0 root _ SpaceAfter=No *",
    "5 ! ! PUNCT _ _ 4 punct _ _ *",
]
ZUM_LINES = "".join(line.replace(" ", "\t") + "\n" for line in ZUM)


def sentence(*forms, misc=()):
    miscs = [*misc, *"_" * len(forms)]
    lines = (f"{at}\t{form}\t_\tX\t_\t_\t0\troot\t_\t{miscs[at - 1]}\n" for at, form in enumerate(forms, 1))
    return "".join(lines) + "\n"


def test_two_tagged_sentences_in_a_tsv_are_not_a_table(tmp_path):
    corpus = load(CASES / "two_sentences.tsv")
    assert sentences(corpus) == ["Otters and herons fish .", "We sell rope or twine ."]
    assert "".join(corpus.per_word("label")) == "BOBOOOOBOBO"
    assert len(load(tmp_path / "a.tsv", "in\tO\nBonn\tB-LOC\n\nwe\tO\nsing\tO\n")) == 2
    assert len(load(tmp_path / "a.tsv", "We\tPRON\n.\tPUNCT\n\nGo\tVERB\n!\tPUNCT\n")) == 2


def test_a_word_list_with_one_empty_row_is_still_a_table(tmp_path):
    corpus = load(tmp_path / "a.tsv", "cat\tNOUN\nrun\tVERB\n\ndog\tNOUN\nsit\tVERB\n")
    assert labelled(corpus) == [("cat", "NOUN"), ("run", "VERB"), ("dog", "NOUN"), ("sit", "VERB")]


@pytest.mark.parametrize("name", ["a.conllu", "a.cupt", "a.txt", "a.conll"])
def test_conllu_plus_agrees_with_the_conllu_package(tmp_path, name):
    corpus = load(tmp_path / name, PLUS)
    words = [word for tree in conllu.parse(PLUS) for word in tree]
    for column in ("form", "upos", "head", "deprel", "PARSEME:MWE"):
        assert corpus.per_word(column) == [str(word[column.lower()]) for word in words]
    assert (len(words), corpus.warnings, corpus.texts[0].columns) == (7, (), {})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("treebanks")


@given(st.permutations([*STANDARD, "MWE"]), st.sets(st.sampled_from(["LEMMA", "XPOS", "HEAD", "DEPS"])))
def test_declared_columns_may_come_in_any_order(folder, order, absent):
    columns = [column for column in order if column not in absent]
    rows = [dict(zip([*STANDARD, "MWE"], line.split(), strict=True)) for line in ZUM]
    lines = ["\t".join(row[column] for column in columns) for row in rows]
    content = f"# global.columns = {' '.join(columns)}\n# sent_id = s\n" + "\n".join(lines)
    (text,) = load(folder / "a.conllu", content).texts
    assert (text.id, text.text) == ("s", "#1 zum Bad!")
    assert text.word_columns["form"] == ("#1", "zu", "dem", "Bad", "!")
    assert text.word_columns["MWE"] == ("*", "1:X", "1", "*", "*")
    assert text.word_columns["Case"] == (None, None, "Dat", "Dat", None)
    assert ("head" in text.word_columns) == ("HEAD" not in absent)


def test_a_declaration_needs_words_but_no_ids(tmp_path):
    corpus = load(tmp_path / "a.conllu", "# global.columns = UPOS FORM\nDET\tthe\nNOUN\tcat\n")
    assert corpus.texts[0].word_columns == {"form": ("the", "cat"), "upos": ("DET", "NOUN")}
    with pytest.raises(lp.LayerprobeError, match=r"line 1: global\.columns must name"):
        load(tmp_path / "a.conllu", "# global.columns = ID UPOS\n1\tDET\n")


def test_undeclared_columns_go_by_position_with_a_warning(tmp_path):
    corpus = load(tmp_path / "a.conllu", ZUM_LINES)
    assert (sentences(corpus), corpus.per_word("11")) == (["#1 zum Bad!"], ["*", "1:X", "1", "*", "*"])
    assert corpus.per_word("head") == ["4", "4", "4", "0", "4"]
    assert "11 columns and no `# global.columns`" in corpus.warnings[0]


def test_undeclared_columns_in_another_order_get_no_standard_names(tmp_path):
    moved = [[*cells[:2], cells[-1], *cells[2:-1]] for cells in map(str.split, ZUM)]
    (text,) = load(tmp_path / "a.conllu", "\n".join(map("\t".join, moved))).texts
    assert "upos" not in text.word_columns
    assert text.word_columns["5"] == ("X", "ADP", "DET", "NOUN", "PUNCT")


@pytest.mark.parametrize("options", [{}, {"format": "conll"}, {"format": "conll", "text": "2"}])
def test_ranges_and_empty_nodes_are_not_words_in_plain_columns(tmp_path, options):
    assert sentences(load(tmp_path / "a.conll", ZUM_LINES, **options)) == ["#1 zu dem Bad !"]


def test_features_without_names(tmp_path):
    corpus = load(CASES / "bare_features.conllx")
    assert corpus.per_word("head") == ["2", "0", "2", "2", "0", "2", "0"]
    assert corpus.per_word("feats") == ["sg|nom"] * 7
    (text,) = load(tmp_path / "a.conll", "1\ta\t_\tX\t_\tdef|num=s\t0\troot\t_\t_\n").texts
    assert (text.word_columns["feats"], text.word_columns["num"]) == (("def",), ("s",))


def test_spaces_after(tmp_path):
    gaps = [
        r"SpacesAfter=\s\s",
        r"X=1|SpacesAfter=\r\n",
        r"SpacesAfter=\u00A0",
        "SpacesAfter=<p>",
        r"SpacesAfter=\n",
    ]
    (text,) = load(tmp_path / "a.conllu", sentence(*"abcde", misc=gaps)).texts
    assert text.text == "a  b\nc\xa0d e"
    assert [text.text[start:end] for start, end in text.words] == list("abcde")


@pytest.mark.parametrize("options", [{}, {"format": "conll", "text": "4"}])
def test_ontonotes(options):
    corpus = load(CASES / "story.gold_conll", **options)
    assert sentences(corpus) == ["Otters swim", "Hello !"]
    assert corpus.per_word("5") == ["NNS", "VBP", "UH", "."]
    assert corpus.per_word("last") == ["(0)", "-", "-", "-"]
    assert corpus.per_text("document") == ["story", "story"]


@pytest.mark.parametrize("options", [{}, {"format": "conll", "text": "2"}])
def test_semantic_dependencies(options):
    corpus = load(CASES / "graphs.sdp", **options)
    assert [(text.id, text.text) for text in corpus.texts] == [
        ("1", "Otters swim"),
        ("2", "Old kettles sing"),
    ]
    assert corpus.per_word("9") == [None, None, "_", "ARG1", "_"]


@pytest.mark.parametrize("case", ["story.gold_conll", "graphs.sdp"])
def test_numbered_words_are_recognised_under_any_name(tmp_path, case):
    corpus = load(tmp_path / "a.txt", (CASES / case).read_text())
    assert (len(corpus), sentences(corpus)[0]) == (2, "Otters swim")


def test_a_line_that_lost_a_column_is_not_taken_for_a_predicates_column(tmp_path):
    with pytest.raises(lp.LayerprobeError, match="this line fills"):
        load(tmp_path / "a.sdp", (CASES / "graphs.sdp").read_text().replace("\tARG1\tARG1", "\tARG1"))


@pytest.mark.parametrize("options", [{}, {"format": "conll", "text": "2"}])
def test_a_treebank_without_its_text_is_refused(tmp_path, options):
    with pytest.raises(lp.LayerprobeError, match="distributed without its text"):
        load(tmp_path / "a.conllu", sentence(*"___") + sentence("____", "_"), **options)


def test_sentences_without_their_text_are_left_out_and_counted(tmp_path):
    corpus = load(tmp_path / "a.conllu", sentence(*"____") + sentence("a", "_"))
    assert (sentences(corpus), corpus.dropped) == (["a _"], {"text withheld": 1})
    assert "1 of 2 sentences" in corpus.warnings[0]
    assert len(load(tmp_path / "a.conllu", sentence("______") + sentence("a", "b"))) == 2


def test_single_spaces_give_the_text_that_older_runs_were_made_on(tmp_path):
    spaced = load(tmp_path / "a.conllu", ZUM_LINES.replace("dep\t_\t_", "dep\t_\tSpacesAfter=\\s\\n"))
    assert sentences(spaced) == ["#1 \nzum Bad!"]
    assert with_single_spaces(spaced) == load(tmp_path / "a.conllu", ZUM_LINES)


def test_sentences_exported_as_csv_need_their_format(tmp_path):
    content = (CASES / "two_sentences.tsv").read_text().replace("\t", ";")
    with pytest.raises(lp.LayerprobeError, match=r"""format="conll"` `delimiter=';'"""):
        load(tmp_path / "a.csv", content)
    assert len(load(tmp_path / "a.csv", format="csv")) == 11
    assert len(load(tmp_path / "a.csv", format="conll", delimiter=";")) == 2


def test_a_header_may_call_the_word_numbers_hash(tmp_path):
    corpus = load(tmp_path / "a.conll", "#\tword\ttag\n1\tin\tO\n2\tBonn\tB-LOC\n")
    assert corpus.per_word("tag") == ["O", "B-LOC"]
