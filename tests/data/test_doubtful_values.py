"""Values that may not be classes, and advice that works when it is followed."""

from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest

import layerprobe as lp
from tests.data.records import CASES, build, suggested
from tests.internals import targets_of


def rows(name, *values):
    return [{"text": f"Text {n}", "label": "ab"[n % 2], name: values[n % len(values)]} for n in range(60)]


def test_a_comma_that_may_list_classes_is_a_question_with_working_answers():
    path = CASES / "multi_label.tsv"
    with pytest.raises(lp.LayerprobeError, match=r"line 5.*'1,3'.*decimal=.*regression=False") as error:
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
    "values",
    [
        ("joy", "fear", "joy, fear"),
        ("joy", "fear", "joy|fear"),
        ([1], [2], [1, 2]),
        ("1", "2", "3", "1,2,3"),
        (["joy"], ["fear"], []),
        (["D", "N"], ["N", "D"]),
        ("('joy', 'fear')", "joy"),
        ([[0, 4]], [[5, 6]]),
        ([{"name": "joy"}], [{"name": "fear"}]),
    ],
)
def test_other_lists_are_classes_only_on_request(values):
    with pytest.raises(lp.LayerprobeError, match=r"is a list in.*regression=False"):
        build(rows("label", *values))
    assert len(set(build(rows("label", *values), regression=False).labels)) == len(values)


def test_a_list_of_one_class_is_that_class():
    assert build(rows("label", ["joy"], ['a "b"'], "joy")).labels[:3].tolist() == ["joy", 'a "b"', "joy"]


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("plural", "Plural"),
        ("very good", "very  good"),
        ("non-toxic", "non_toxic"),
        ("yes", "Yes."),
        ("yes", '"yes"'),
        ("yes", "yes\u200b"),
        ("café", "cafe\u0301"),
        ("1", "+1"),
        ("true", "1"),
    ],
)
def test_two_spellings_are_one_class_or_two_as_the_user_says(usual, other):
    data = rows("label", usual, "0", usual, other)
    with pytest.raises(lp.LayerprobeError, match=r"merge_labels=True.*merge_labels=False"):
        build(data)
    assert Counter(build(data, merge_labels=True).labels) == {usual: 45, "0": 15}
    assert Counter(build(data, merge_labels=False).labels) == {usual: 30, other: 15, "0": 15}


@pytest.mark.parametrize("values", [("A", "A-", "A+"), ("``", "''", '""'), ("1-2", "12"), ("PRP", "PRP$")])
def test_marks_that_carry_meaning_raise_no_question(values):
    assert set(build(rows("label", *values)).labels) == set(values)


def test_new_data_takes_the_spelling_of_the_probes_classes():
    def labels(*classes):
        return targets_of(lp.read(rows("label", "A", "b")), held_out=True, classes=classes).labels

    assert labels("a", "B")[:2].tolist() == ["a", "B"]
    assert labels("a", "A", "b")[:2].tolist() == ["A", "b"]


def test_merged_labels_of_arrays_score_as_clean_ones():
    labels = ["singular", "plural", "singular", "Plural "] * 50
    states = {0: np.random.default_rng(0).normal(size=(200, 4)) + 9 * (np.arange(200) % 2)[:, None]}
    with pytest.raises(lp.LayerprobeError, match="merge_labels=True"):
        lp.sweep_arrays(states, labels, folds=1)
    result = lp.sweep_arrays(states, labels, merge_labels=True, folds=1).result
    assert (len(result.data.classes), result.judged.score.value) == (2, 1)


def test_a_table_beside_arrays_takes_the_options_that_its_messages_advise(tmp_path):
    sizes = np.arange(1001, 1101)
    np.savez(tmp_path / "states.npz", layer_0=np.stack([sizes, sizes % 7], axis=1).astype(float))
    table = tmp_path / "sizes.csv"
    table.write_text("name;größe\n" + "".join(f"a{size};1,{size % 1000:03}\n" for size in sizes), "cp1252")

    def sweep(**options):
        return lp.sweep_arrays(tmp_path / "states.npz", "größe", table=table, folds=1, **options).result

    with pytest.raises(lp.LayerprobeError, match="encoding"):
        sweep()
    with pytest.raises(lp.LayerprobeError, match="decimal"):
        sweep(encoding="cp1252")
    assert sweep(encoding="cp1252", decimal=",").judged.score.value > 0.99


@pytest.mark.parametrize(
    "values", [("1.1", "1.2", "1.10"), ("1.1", "1.2", "2.1", "2.2"), ("3.7", "3.70"), ("2.4", "7.10", "9.3")]
)
def test_fractions_that_may_be_codes_are_a_question(values):
    with pytest.raises(lp.LayerprobeError, match=r"codes of classes.*regression=False"):
        build(rows("label", *values))
    assert set(build(rows("label", *values), regression=False).labels) == set(values)


@pytest.mark.parametrize(
    "values", [("1.5", "2.5", "3.5"), ("0.1", "0.2", "0.3"), ("1.0", "1.1", "1.2"), ("1.10", "1.25", "2.50")]
)
def test_plain_quantities_are_no_question(values):
    assert build(rows("label", *values)).is_regression


def test_a_number_that_stands_for_a_missing_quantity():
    data = rows("label", "0.5", "1.75", "-999", "3")
    with pytest.raises(lp.LayerprobeError, match="'-999' in 15 of 60") as error:
        build(data)
    assert build(data, where=suggested(error.value.args[0], "--where")).labels.min() == 0.5
    assert build(data, keep_placeholders=True).labels.min() == -999


@pytest.mark.parametrize("names", [("neg", "pos"), ("-1",)])
def test_a_test_set_with_other_class_names_is_refused(names):
    test = [row | {"text": f"Other {row['text']}"} for row in rows("label", *names)]
    with pytest.raises(lp.LayerprobeError, match="No label of test"):
        build({"train": rows("label", "0", "1"), "test": test})


def test_a_finished_run_is_not_asked_again():
    data = [row | {"at": 1} for row in rows("label", "a", "A", "?")]
    assert set(targets_of(lp.read(data), settled=True, span="at").labels) == {"a", "A", "?"}


def test_a_dash_is_a_question_with_working_answers():
    path = CASES / "no_consensus.jsonl"
    with pytest.raises(lp.LayerprobeError, match=r"'-' in 4 of 40 rows.*keep_placeholders=True") as error:
        build(path)
    assert "-" in build(path, keep_placeholders=True).labels
    targets = build(path, where=suggested(error.value.args[0], "--where"))
    assert (len(set(targets.labels)), sum(targets.dropped.values()), targets.warnings) == (3, 4, ())
    assert len(build(rows("gold_label", "a", "b"), held_out=True, where="gold_label!=-")) == 60


@pytest.mark.parametrize(
    ("values", "is_doubtful"),
    [
        (("a", "b", "?"), True),
        (("a", "b", "N/A", "--"), True),
        ((0, 1, 2, -1), True),
        ((1.0, 2.0, -1.0), True),
        ((0, 1, -100), True),
        ((0, 1, -1), False),
        ((1, -1), False),
        (("NA", "EU", "AS"), False),
        (("+", "-", "0"), False),
        (("-", "plural"), False),
        (("NN", "VB", ".", ",", "-"), False),
    ],
)
def test_the_kin_of_a_dash(values, is_doubtful):
    with pytest.raises(lp.LayerprobeError, match="has no label") if is_doubtful else nullcontext():
        assert len(set(build(rows("label", *values)).labels)) == len(values)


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
    with pytest.raises(lp.LayerprobeError, match="no row has '1' as its x"):
        build(rows("x", "01", "02"), where="x=1")
    with pytest.raises(lp.LayerprobeError, match="no row has 'c'"):
        build(rows("x", "a", "b"), where="x!=c")
    with pytest.raises(lp.LayerprobeError, match="at least one value"):
        build(rows("x", "a", "b"), where={"x": []})


def test_columns_of_a_corpus_go_by_name_in_any_case():
    corpus = lp.read([{"Tokens": ["A", "cat"], "TAGS": ["D", "N"], "LABEL": "x"}])
    assert (corpus.per_text("label"), corpus.per_word("label")) == (["x"], ["x", "x"])
    assert corpus.per_word("tags") == ["D", "N"]


def test_a_suggested_column_survives_the_shell():
    data = [{"#1 String": f"One cat saw {n}", "#2 String": f"Two dogs saw {n}"} for n in range(5)]
    with pytest.raises(lp.LayerprobeError) as error:
        lp.read(data)
    assert suggested(error.value.args[0], "as --text") == "#1 String"
