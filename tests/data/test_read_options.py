"""An explicit option is never overruled, and a file that is not Unicode needs one."""

import pytest

import layerprobe as lp
from tests.data.files import labelled, load, sentences


def test_header_means_the_first_row(tmp_path):
    content = "wort,art\nHund,tier\nRose,pflanze\nText,Name\nKatze,tier\n"
    corpus = load(tmp_path / "a.csv", content, header=True, text="wort")
    assert (sentences(corpus), corpus.dropped) == (["Hund", "Rose", "Text", "Katze"], {})


def test_a_header_may_leave_its_index_column_unnamed(tmp_path):
    corpus = load(tmp_path / "a.csv", ",satz\n0,Das ist gut\n1,Das nicht\n", header=True)
    assert corpus.per_text("satz") == ["Das ist gut", "Das nicht"]


def test_no_header_keeps_a_first_row_with_an_empty_cell(tmp_path):
    corpus = load(tmp_path / "a.csv", "not yet rated,\nquite good,1\nrather bad,0\n", header=False)
    assert labelled(corpus) == [("not yet rated", ""), ("quite good", "1"), ("rather bad", "0")]


@pytest.mark.parametrize("title", ["Umfrage\n", "Umfrage,\n"])
def test_a_line_that_cannot_be_the_header_is_still_a_title(tmp_path, title):
    corpus = load(tmp_path / "a.csv", title + "satz,wert\nDas ist gut,1\nDas nicht,0\n", header=True)
    assert (corpus.per_text("wert"), corpus.dropped) == (["1", "0"], {"title rows": 1})


def test_header_is_obeyed_with_a_warning_where_it_looks_wrong(tmp_path):
    corpus = load(tmp_path / "a.csv", "Mine, again\n\ntext,label\nso good,1\n", header=True, text="1")
    assert sentences(corpus) == ["text", "so good"]
    assert "line 3 looks like a header" in corpus.warnings[0]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('{"a": 1}\n{"a": 2}', {"delimiter": "none"}),
        ("1\ta\t_\tX\t_\t_\t0\troot\t_\t_", {"delimiter": "none"}),
        ("PAR1 is a gene, like PAR1", {"format": "lines"}),
        ("sep=;\none;two", {"format": "lines"}),
    ],
)
def test_delimiter_and_format_outrank_the_content(tmp_path, content, options):
    assert sentences(load(tmp_path / "a.txt", content, **options)) == content.split("\n")


def test_a_given_delimiter_is_the_only_one_in_conll_columns(tmp_path):
    with pytest.raises(lp.LayerprobeError, match="line 2: the file has 2 columns"):
        load(tmp_path / "a.conll", "in\tO\nNew York\nnow\tO\n", delimiter="tab")


def test_a_given_encoding_is_used_though_utf8_would_fit(tmp_path):
    corpus = load(tmp_path / "a.txt", "é", encoding="cp1251")
    assert (sentences(corpus), corpus.warnings) == (["Г©"], ())


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16"])
def test_an_encoding_that_the_files_mark_contradicts_is_refused(tmp_path, marked):
    with pytest.raises(lp.LayerprobeError, match=r"line 1: .*`encoding`"):
        load(tmp_path / "a.txt", "é".encode(marked), encoding="cp1251")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "text", ["é", "café", "Déjà vu!", "ÉTÉ ÀÉÎ", "° , ±", "“x” – €5…", "yhdeksäntoistasataakolmekymmentä"]
)
def test_short_and_odd_files_are_decoded(tmp_path, text, encoding):
    given = encoding if encoding == "cp1252" else None
    corpus = load(tmp_path / "a.txt", f"{text}\n".encode(encoding), delimiter="none", encoding=given)
    assert (sentences(corpus), corpus.warnings) == ([text], ())


@pytest.mark.parametrize(
    ("text", "encodings"),
    [
        ("déjà vu", "cp1252 mac_roman cp850"),
        ("привет всем", "cp1251 koi8_r"),
        ("żółta łódź", "cp1250 iso8859_2"),
        ("καλή μέρα", "cp1253"),
        ("猫が寝る", "shift_jis euc_jp iso2022_jp"),
        ("猫在睡觉", "gb18030"),
        ("고양이", "euc_kr"),
    ],
)
def test_any_other_encoding_is_refused_until_it_is_named(tmp_path, text, encodings):
    for encoding in encodings.split():
        with pytest.raises(lp.LayerprobeError, match=r"line 3: .*`encoding`"):
            load(tmp_path / "a.csv", f"text,label\nplain,0\n{text},1\n".encode(encoding))
        assert sentences(load(tmp_path / "a.csv", encoding=encoding)) == ["plain", text]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_damaged_byte_is_named_by_its_line(tmp_path, mark, end):
    with pytest.raises(lp.LayerprobeError, match="line 3: not valid utf-8"):
        load(tmp_path / "a.csv", f"{mark}text,label{end}café,a{end}".encode() + b"\xe9t\xe9,b")


def test_one_stray_byte_in_a_long_file(real_data):
    with pytest.raises(lp.LayerprobeError, match="line 66: not valid utf-8"):
        load(real_data / "trec/TREC.train.all")


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_stray_nul_is_named(tmp_path, end):
    with pytest.raises(lp.LayerprobeError, match="line 2: a NUL byte"):
        load(tmp_path / "a.csv", "text,label\ncafé\0,1" + end)
