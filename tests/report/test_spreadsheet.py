import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerprobe as lp
from tests.internals import read_csv, write_csv

CELLS = st.text(alphabet="'=+-@\t\r\n\",1.a名 ", max_size=5)


def test_formulas_are_guarded_and_numbers_are_not(tmp_path):
    path = tmp_path / "rows.csv"
    write_csv(path, ["=head"], [["=1+1", "+x", "-1+2", "@a", "\tb", "\rc", -0.5, "-1", 3, None, "it's"]])
    with path.open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [
            ["'=head"],
            ["'=1+1", "'+x", "'-1+2", "'@a", "'\tb", "'\rc", "-0.5", "-1", "3", "", "it's"],
        ]


@given(rows=st.lists(st.lists(CELLS, min_size=1, max_size=4), min_size=1, max_size=4))
def test_reading_undoes_writing(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_csv(path, rows[0], rows[1:])
    assert read_csv(path) == (rows[0], rows[1:])


def test_a_very_long_cell_is_read_back_and_the_csv_limit_is_restored(tmp_path):
    limit = csv.field_size_limit()
    write_csv(tmp_path / "long.csv", ["text"], [["x" * 200_000]])
    assert read_csv(tmp_path / "long.csv")[1] == [["x" * 200_000]]
    assert csv.field_size_limit() == limit


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(lp.LayerprobeError, match=r"gone\.csv"):
        read_csv(tmp_path / "gone.csv")
