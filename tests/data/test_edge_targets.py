"""Edge-probing records: labelled spans and pairs of spans."""

import pytest

from layerprobe.data.targets.selection import unlabelled_rows
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import TargetSettings
from tests.data.records import CASES, build, covered, read


def records(*targets, **fields):
    return [{"text": f"Otters  chase {n} fish", "targets": list(targets), **fields} for n in range(20)]


AGENT, THEME = {"span1": [0, 1], "label": "agent"}, {"span1": [2, 4], "label": ["theme"], "info": {"n": 2}}


@pytest.mark.parametrize("options", [{}, {"label": "targets"}, {"label": "label"}, {"unit": "pair"}])
def test_span_pairs(options):
    targets = build(CASES / "edges.jsonl", held_out=True, **options)
    assert covered(targets) == [("chase", "Otters"), ("chase", "small fish"), ("sang", "The kettle")]
    assert (targets.unit, targets.labels.tolist()) == ("pair", ["agent", "theme", "agent"])
    assert [len(passage.spans) for passage in targets.passages] == [3, 2]
    assert targets.ids.tolist() == ["1:1", "1:2", "2:1"]


def test_single_spans_are_split_by_text_and_keyed_by_their_words():
    targets = build(records(AGENT, THEME))
    assert covered(targets)[:2] == [("Otters",), ("0 fish",)]
    assert (targets.unit, targets.labels[:2].tolist()) == ("span", ["agent", "theme"])
    assert targets.keys[:2].tolist() == ["Otters", "0 fish"]
    assert targets.split[::2].tolist() == targets.split[1::2].tolist()
    assert not targets.warnings


def test_whole_numbers_may_have_a_zero_fraction():
    assert covered(build(records(AGENT | {"span1": [0.0, 1.0]}), held_out=True))[0] == ("Otters",)


def test_a_targets_fields_are_columns():
    targets = build(records(AGENT, THEME), held_out=True, where="info.n=2")
    assert covered(targets) == [(f"{n} fish",) for n in range(20)]


def test_spans_count_a_word_list_where_there_is_one():
    rows = [{"tokens": ["New York", "sleeps"], "targets": [AGENT]}]
    assert covered(build(rows, held_out=True)) == [("New York",)]


def test_a_label_of_the_text_keeps_its_meaning():
    rows = records(AGENT, THEME, label="true")
    assert build(rows, held_out=True).unit == "sentence"
    assert build(rows, held_out=True, label="targets").labels[:2].tolist() == ["agent", "theme"]


def test_what_is_left_out_or_contradictory_is_counted():
    rows = [
        *records(AGENT, THEME, AGENT | {"label": "other"}, {"span1": [1, 2]}),
        {"text": "Hm", "targets": []},
    ]
    targets = build(rows)
    assert targets.dropped == {"a text with no targets": 1, "no value for label": 20}
    assert "20 texts occur more than once with contradictory labels" in targets.warnings[0]


def test_prediction_needs_no_labels():
    unit, placement = unlabelled_rows(read(records({"span1": [1, 2]})), TargetSettings(unit="span"))
    assert (unit, covered(placement)) == ("span", [("chase",)] * 20)


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ([AGENT | {"span1": [3, 5]}], {}, r"row 1, target 1: the span \[3, 5\].*4 words"),
        ([AGENT | {"span1": [1, 1]}], {}, "marks nothing"),
        ([AGENT | {"span1": [-1, 1]}], {}, "marks nothing"),
        ([AGENT, {"label": "x"}], {}, "target 2: there is no 'span1'"),
        ([AGENT, AGENT | {"span2": [1, 2]}], {}, "some have none"),
        ([AGENT], {"unit": "pair"}, "is a span"),
    ],
)
def test_refusals(targets, options, message):
    with pytest.raises(LayerprobeError, match=message):
        build(records(*targets), **options)
