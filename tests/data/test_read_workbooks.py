"""Excel workbooks read like their CSV exports."""

import datetime
import io
import zipfile

import pytest
from openpyxl import Workbook

import layerprobe as lp
from tests.data.files import labelled, load, sentences
from tests.internals import workbooks

ROWS = [("A fine film.", "1"), ("A dull, long\nfilm.", "0"), ("So so.", "0")]
TABLE = [("text", "label"), *((text, int(label)) for text, label in ROWS)]


def book_of(**sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved(book, old=b"", new=b""):
    """The workbook's bytes, with a change to its XML where another program would write it otherwise."""
    first, second = io.BytesIO(), io.BytesIO()
    book.save(first)
    with zipfile.ZipFile(first) as source, zipfile.ZipFile(second, "w") as target:
        assert any(old in source.read(member) for member in source.namelist())
        for member in source.namelist():
            target.writestr(member, source.read(member).replace(old, new))
    return second.getvalue()


@pytest.mark.parametrize(("name", "options"), [("a.xlsx", {}), ("a", {}), ("a.csv", {"format": "xlsx"})])
def test_a_sheet_is_read_and_named(tmp_path, name, options):
    corpus = load(tmp_path / name, saved(book_of(Empty=[], Films=TABLE)), **options)
    assert (labelled(corpus), corpus.warnings) == (ROWS, ())
    assert f"{name}: read the sheet 'Films'." in corpus.notes


def test_titles_margins_empty_rows_and_totals(tmp_path):
    rows = [("My films",), (), *TABLE[:2], (), *TABLE[2:], ("Total", 1)]
    corpus = load(tmp_path / "a.xlsx", saved(book_of(A=[(None, *row) for row in rows])))
    assert (labelled(corpus), corpus.dropped) == (ROWS, {"title rows": 1, "total row": 1})
    assert (corpus.texts[0].origin, corpus.texts[0].header) == ("a.xlsx, line 4", ("text", "label"))


def test_values_are_spelt_as_in_an_export(tmp_path):
    values = [
        2.0,
        0.1 + 0.2,
        True,
        datetime.date(2024, 2, 1),
        datetime.datetime(2024, 2, 1, 9, 30),
        "01",
        None,
        7,
    ]
    book = book_of(A=[TABLE[0], *(("Some words.", value) for value in values)])
    book["A"]["B9"].number_format = "000"
    expected = ["2", "0.3", "TRUE", "2024-02-01", "2024-02-01 09:30:00", "01", "", "007"]
    corpus = load(tmp_path / "a.xlsx", saved(book))
    assert (corpus.per_text("label"), corpus.warnings) == (expected, ())


def test_a_formula_gives_its_saved_value_or_a_warning(tmp_path):
    book = book_of(A=[*TABLE, ("More words.", "=1+1"), ("Yet more.", "#N/A")])
    corpus = load(tmp_path / "a.xlsx", saved(book))
    assert corpus.per_text("label")[3:] == ["", ""]
    assert "B6" in corpus.warnings[0] and "no saved value were read as empty, in B5" in corpus.warnings[1]
    corpus = load(tmp_path / "a.xlsx", saved(book, b"</f><v />", b"</f><v>2</v>"))
    assert (corpus.per_text("label")[3], len(corpus.warnings)) == ("2", 1)


def test_a_wrong_stated_size_loses_no_rows(tmp_path):
    assert labelled(load(tmp_path / "a.xlsx", saved(book_of(A=TABLE), b'ref="A1:B4"', b'ref="A1"'))) == ROWS


def test_other_sheets_are_pointed_out_or_are_splits(tmp_path):
    book = book_of(Old=[("x",)], Films=TABLE, Notes=[("Rated in May.",)])
    book["Old"].sheet_state = "hidden"
    corpus = load(tmp_path / "a.xlsx", saved(book))
    assert labelled(corpus) == ROWS and "left out the sheets 'Notes'" in corpus.warnings[0]
    corpus = load(tmp_path / "a.xlsx", saved(book_of(Test=TABLE[:2], Train=TABLE)))
    assert corpus.per_text("split") == ["train"] * 3 + ["test"]


def test_workbooks_in_a_folder(tmp_path):
    for name in ("train.xlsx", "test.xlsx"):
        (tmp_path / name).write_bytes(saved(book_of(A=TABLE[:2])))
    (tmp_path / "~$train.xlsx").write_bytes(b"Excel's lock")
    assert load(tmp_path).per_text("split") == ["train", "test"]


def test_a_csv_that_is_named_like_a_workbook(tmp_path):
    assert sentences(load(tmp_path / "a.xlsx", "text,label\nfine,1\n")) == ["fine"]


def test_damaged_empty_and_vast_workbooks_are_refused(tmp_path, monkeypatch):
    book = book_of(A=TABLE)
    for content in (saved(book)[:-100], saved(book, b"</sheetData>", b"")):
        with pytest.raises(lp.LayerprobeError, match=r"not a whole \.xlsx workbook"):
            load(tmp_path / "a.xlsx", content)
    with pytest.raises(lp.LayerprobeError, match="holds no texts"):
        load(tmp_path / "a.xlsx", saved(book_of(A=[])))
    monkeypatch.setattr(workbooks, "MOST_CELLS", 100)
    book["A"]["ZZ2"] = "stray"
    with pytest.raises(lp.LayerprobeError, match="limit of 100 cells"):
        load(tmp_path / "a.xlsx", saved(book))


@pytest.mark.parametrize("header", [("text", "label"), ("satz", "wert")])
def test_a_cover_sheet_is_passed_over(tmp_path, header):
    book = book_of(About=[("My films",), ("Rated in May",)], Films=[header, *TABLE[1:]])
    assert labelled(load(tmp_path / "a.xlsx", saved(book)), header[1]) == ROWS


def test_two_sheets_of_data_are_not_chosen_between(tmp_path):
    with pytest.raises(lp.LayerprobeError, match="which of the sheets 'Draft', 'Final'"):
        load(tmp_path / "a.xlsx", saved(book_of(Draft=TABLE, Final=TABLE)))
