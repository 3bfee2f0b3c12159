"""Values that may not be classes, columns that may be splits, and advice that works when it is followed."""

from collections import Counter

import numpy as np
import pytest

from layerprobe.data.targets.selection import build_targets
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import TargetSettings
from tests.data.records import CASES, build, read, suggested


def rows(name, *values):
    return [{"text": f"Text {n}", "label": "ab"[n % 2], name: values[n % len(values)]} for n in range(60)]


def test_a_comma_that_may_list_classes_is_a_question_with_working_answers():
    path = CASES / "multi_label.tsv"
    with pytest.raises(LayerprobeError, match=r"line 5.*'1,3'.*decimal=.*regression=False") as error:
        build(path)
    assert build(path, decimal=",").labels[4] == build(path, regression=True).labels[4] == 1.3
    assert set(build(path, regression=False).labels) == {"0", "1", "2", "3", "1,3", "0,2"}
    singles = build(path, where=suggested(error.value.args[0], "--where"))
    assert Counter(singles.labels) == {"0": 5, "1": 5, "2": 10, "3": 10}


def test_a_list_that_ends_in_class_0_is_not_its_first_class():
    data = rows("label", "0", "1", "2", "1,0", "1,2")
    assert len(set(build(data, regression=False).labels)) == 5
    assert set(build(data, where="label=0|1").labels) == {"0", "1"}


@pytest.mark.parametrize("values", [("1,5", "2", "2,5"), ("1,3", "3", "3,3"), ("0,25", "1", "0,05")])
def test_plain_decimal_commas_need_no_question(values):
    assert build(rows("label", *values)).labels[:3, 0].tolist() == [
        float(v.replace(",", ".")) for v in values
    ]


@pytest.mark.parametrize(
    "values", [("joy", "fear", "joy, fear"), ([1], [2], [1, 2]), ("1", "2", "3", "1,2,3")]
)
def test_other_lists_of_classes_are_pointed_out(values):
    (warning,) = build(rows("label", *values)).warnings
    assert "combination" in warning


def test_a_dash_is_pointed_out_and_can_be_left_out():
    path = CASES / "no_consensus.jsonl"
    (warning,) = build(path).warnings
    assert "'-' in 4 of 40 rows" in warning
    targets = build(path, where=suggested(warning, "--where"))
    assert (len(set(targets.labels)), sum(targets.dropped.values()), targets.warnings) == (3, 4, ())
    assert len(build(rows("gold_label", "a", "b"), held_out=True, where="gold_label!=-")) == 60


@pytest.mark.parametrize(
    ("values", "is_doubtful"),
    [
        (("a", "b", "?"), True),
        (("a", "b", "N/A", "--"), True),
        ((0, 1, 2, -1), True),
        ((0, 1, -1), False),
        (("+", "-", "0"), False),
        (("-", "plural"), False),
        (("NN", "VB", ".", ",", "-"), False),
    ],
)
def test_the_kin_of_a_dash(values, is_doubtful):
    assert bool(build(rows("label", *values)).warnings) == is_doubtful


def test_a_column_like_a_split_is_pointed_out():
    path = CASES / "numbered_split.csv"
    (warning,) = build(path).warnings
    assert "Give --split set-0 " in warning
    given = build_targets(read(path, split="set-0"), TargetSettings())
    assert (Counter(given.split), given.warnings) == ({"train": 20, "dev": 10, "test": 10}, ())
    assert not read(path, split="none").warnings


@pytest.mark.parametrize(
    ("name", "values", "is_like_a_split"),
    [
        ("my part", ("Train", "valid"), True),
        ("test", (True, False), True),
        ("vehicle", ("train", "bus", "train"), False),
        ("ok", (True, False), False),
    ],
)
def test_what_looks_like_a_split(name, values, is_like_a_split):
    assert bool(read(rows(name, *values)).warnings) == is_like_a_split


def test_lost_line_breaks_are_counted():
    (warning,) = read(CASES / "last_token_newline.csv").warnings
    assert "2 of 4 texts end in a line break (first at last_token_newline.csv, line 2)" in warning
    corpus = read(["One\n", "Two\n"])
    assert not corpus.warnings
    assert "every text ends in a line break" in corpus.notes[0]


@pytest.mark.parametrize(
    ("values", "where", "kept"),
    [
        (("1.0", "2.0", "10.0"), "x=1", 20),
        (("1", "2", "10"), {"x": 1.0}, 20),
        (("1.0", "2.0", "10.0"), "x!=1|2", 20),
        (("0.50", "0.05", "5"), {"x": 0.5}, 20),
        (("1.10", "1.1"), "x=1.1", 30),
        ((True, False), {"x": True}, 30),
        (("TRUE", "False", "True"), {"x": np.True_}, 40),
        (("a", "b", "c"), {"x": ["a", "b"]}, 40),
        (("a", "b", "a|b", "c"), {"x": {"a|b", "c"}}, 30),
        (("a|b", "c"), "x=a|b", 30),
        ((1, 2, 3), {"x": np.array([1, 3])}, 40),
        (("a", None), {"x": None}, 30),
    ],
)
def test_where_matches_values_however_they_are_spelt(values, where, kept):
    assert len(build(rows("x", *values), held_out=True, where=where)) == kept


def test_where_still_refuses_a_slip():
    with pytest.raises(LayerprobeError, match="no row has '1' as its x"):
        build(rows("x", "01", "02"), where="x=1")
    with pytest.raises(LayerprobeError, match="no row has 'c'"):
        build(rows("x", "a", "b"), where="x!=c")
    with pytest.raises(LayerprobeError, match="at least one value"):
        build(rows("x", "a", "b"), where={"x": []})


def test_columns_of_a_corpus_go_by_name_in_any_case():
    corpus = read([{"Tokens": ["A", "cat"], "TAGS": ["D", "N"], "LABEL": "x"}])
    assert (corpus.per_text("label"), corpus.per_word("label")) == (["x"], ["x", "x"])
    assert corpus.per_word("tags") == ["D", "N"]


def test_a_suggested_column_survives_the_shell():
    data = [{"#1 String": f"One cat saw {n}", "#2 String": f"Two dogs saw {n}"} for n in range(5)]
    with pytest.raises(LayerprobeError) as error:
        read(data)
    assert suggested(error.value.args[0], "as --text") == "#1 String"
