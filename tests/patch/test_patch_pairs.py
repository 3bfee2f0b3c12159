"""Reading counterfactual pairs, from rows and from SyntaxGym suites."""

import csv
import json
from collections import Counter

import pytest

import layerprobe as lp
from tests.internals import PatchSettings, read_counterfactuals

ROW = {"base": "The dog", "source": "The dogs", "base_next": " is", "source_next": " are"}
LISTS = ROW | {"base": ["The", "", "taxi driver"], "source": ["The", "two", "taxi drivers"], "group": "7"}
AGREEMENT = "[(5;%match_sing%) < (5;%mismatch_sing%)] & [(5;%mismatch_plural%) > (5;%match_plural%)]"


def read(given, **options):
    return read_counterfactuals(given, PatchSettings.of(options))


def suite(formula, items):
    def condition(name, regions):
        numbered = [{"region_number": number, "content": text} for number, text in enumerate(regions, 1)]
        return {"condition_name": name, "regions": numbered}

    return {
        "predictions": [{"type": "formula", "formula": formula}],
        "items": [
            {"item_number": number, "conditions": [condition(*entry) for entry in item.items()]}
            for number, item in enumerate(items, 1)
        ],
    }


def agreement(subject, place, other):
    singular, plural = ["The", subject, place, f"{other}s"], ["The", f"{subject}s", place, other]
    return {
        "match_sing": [*singular, "is", "good"],
        "mismatch_sing": [*singular, "are", "good"],
        "match_plural": [*plural, "are", "bad"],
        "mismatch_plural": [*plural, "is", "bad"],
    }


ITEMS = [agreement("dog", "near", "cat"), agreement("cat", "by", "hen"), agreement("cow", "behind", "pig")]


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "tsv"])
@pytest.mark.parametrize("row", [ROW, LISTS])
def test_every_format_gives_the_same_pair(tmp_path, suffix, row):
    path = tmp_path / f"pairs.{suffix}"
    with path.open("w", newline="") as file:
        if suffix.startswith("json"):
            json.dump([row] if suffix == "json" else row, file)
        else:
            csv.writer(file, delimiter="," if suffix == "csv" else "\t").writerows([row, row.values()])
    (pair,) = read(path).pairs
    assert pair.sides == read([row]).pairs[0].sides
    assert pair.base.region_texts == (row["base"] if row is LISTS else ["The", "dog"])
    assert (pair.base.text, pair.source.continuation) == (
        "The taxi driver" if row is LISTS else "The dog",
        " are",
    )


def test_a_text_is_kept_as_written_but_for_a_closing_space():
    (pair,) = read([ROW | {"base": "The  dog\n", "source": "The dogs ", "source_next": "are"}]).pairs
    assert (pair.base.text, pair.base.region_texts) == ("The  dog\n", ["The", "dog\n"])
    assert (pair.source.text, pair.source.continuation) == ("The dogs", " are")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "holds no pairs"),
        ([{"base": "a", "source": "b"}], "lacks base_next, source_next"),
        ([ROW, ROW | {"source": "The two dogs"}], "2: the two sides do not align. The base has 2 .* has 3"),
        ([ROW | {"source_next": " is"}], "the continuation is the same on both sides"),
        ([ROW | {"source": "The dog"}], "the same text"),
        ([ROW | {"base_next": None}], "base_next must be one string"),
        ([ROW | {"base": ["", ""]}], "base is empty"),
        ([ROW | {"base": [["The"], "dog"]}], "base must be a text, or a list of texts"),
        ([ROW | {"base": '["The", "dog'}], "looks like a list"),
        ([ROW | {"group": "a"}, ROW], "has no group"),
        (suite("(5;%match_sing%) < (5;%mismatch_sing%)", ITEMS), "cannot be made into pairs"),
        (suite(AGREEMENT.replace("[", "[(1;%a%) - "), ITEMS), "cannot be made into pairs"),
        ({"items": [{"conditions": []}]}, "not a whole SyntaxGym suite: predictions"),
    ],
)
def test_bad_pairs_are_refused(rows, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        read(rows)


def test_a_reversed_copy_is_held_out_with_its_original():
    reverse = {"base": "The dogs", "source": "The dog", "base_next": " are", "source_next": " is"}
    rows = [
        ROW | {"group": "dog"},
        reverse | {"group": "dogs"},
        ROW | {"source": "The cats", "group": "cats"},
    ]
    assert [pair.group for pair in read(rows).pairs] == ["dog", "dog", "cats"]


def test_columns_can_be_named(tmp_path):
    row = {"clean": "The dog", "corrupted": "The dogs", "answer": " is", "wrong": " are", "noun": "dog"}
    with pytest.raises(
        lp.LayerprobeError, match=r"Its columns are clean.*Name the column for each.*source_next"
    ):
        read([row])
    (pair,) = read(
        [row], base="clean", source="Corrupted", base_next="answer", source_next=4, group="noun"
    ).pairs
    assert (pair.sides, pair.group) == (read([ROW]).pairs[0].sides, "dog")
    (tmp_path / "bare.csv").write_text("The dog,The dogs, is, are\n")
    options = {"base": 1, "source": 2, "base_next": 3, "source_next": 4, "header": False}
    assert read(tmp_path / "bare.csv", **options).pairs[0].sides == pair.sides


def test_pairs_of_different_lengths_are_lined_up_where_they_differ():
    texts = ["The dog{} near me", "The big dog{} here", "A dog{}"]
    data = read([ROW | {"base": text.format(""), "source": text.format("s")} for text in texts])
    assert [pair.source.region_texts for pair in data.pairs] == [
        ["The", "", "dogs", "near", "me"],
        ["The", "big", "dogs", "", "here"],
        ["A", "", "", "", "dogs"],
    ]


def test_pairs_of_different_lengths_share_their_last_position():
    data = read([ROW, ROW | {"base": "A big dog", "source": "A big dogs"}])
    assert [pair.base.region_texts for pair in data.pairs] == [["The", "", "dog"], ["A", "big", "dog"]]
    assert "do not align with one another" in data.warnings[0]


def test_pairs_that_share_a_text_are_one_group_and_a_limit_takes_from_each():
    rows = [ROW | {"source": f"The dogs{number}"} for number in range(9)]
    rows.append(ROW | {"base": "A cat", "source": "A cats"})
    assert [pair.group for pair in read(rows).pairs] == ["1"] * 9 + ["2"]
    assert [pair.group for pair in read(rows, limit=2).pairs] == ["1", "2"]


def test_a_suite_is_recombined_with_its_second_noun_held_fixed(tmp_path):
    path = tmp_path / "suite.json"
    path.write_text(json.dumps(suite(AGREEMENT, [*ITEMS, {"match_sing": ["Alone"]}])))
    data = read(path)
    for pair in data.pairs:
        article, subject, *rest = pair.base.region_texts
        assert pair.source.region_texts == [article, f"{subject}s", *rest] and not rest[-1].startswith(
            subject
        )
        assert (pair.base.continuation, pair.source.continuation) == (" is", " are")
    assert Counter(pair.group for pair in data.pairs) == {"dog / dogs": 6, "cat / cats": 4, "cow / cows": 6}
    assert sum(data.dropped.values()) == 1
    assert [pair.base.text for pair in read(path, limit=2).pairs] == ["The dog near cats", "The cat by hens"]


@pytest.mark.parametrize(
    ("name", "base", "source", "groups"),
    [
        ("number_prep", "The author next to the senators is", "The authors next to the senators are", 19),
        ("fgd_subject", "I know that our", "I know who grabbed", 24),
        ("subordination", "The doctor studied the book.", "As the doctor studied the book,", 23),
    ],
)
def test_real_suites(real_data, name, base, source, groups):
    pairs = read(real_data / f"syntaxgym/{name}.json").pairs
    assert [side.text + side.continuation for side in pairs[0].sides] == [base, source]
    assert len({pair.group for pair in pairs}) == groups


def test_a_suite_with_one_continuation_cannot_be_paired(real_data):
    with pytest.raises(lp.LayerprobeError, match="cannot be made into pairs"):
        read(real_data / "syntaxgym/npi_src_any.json")
