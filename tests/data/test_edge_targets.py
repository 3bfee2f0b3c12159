"""Records that list their own rows: edge-probing targets, and the spans of annotation tools."""

import pandas as pd
import pytest

import layerprobe as lp
from tests.data.records import CASES, build, covered
from tests.internals import rows_of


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
    rows = rows_of(lp.read(records({"span1": [1, 2]})), unit="span")
    assert (rows.unit, covered(rows)) == ("span", [("chase",)] * 20)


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
    with pytest.raises(lp.LayerprobeError, match=message):
        build(records(*targets), **options)


TEXT, SPANS = " Míra flew to San José", [(1, 5, "PER"), (14, 22, "LOC")]
STUDIO = [
    {"start": start, "end": end, "text": TEXT[start:end], "labels": [kind]} for start, end, kind in SPANS
]
PRODIGY = [{"start": start, "end": end, "token_start": 0, "label": kind} for start, end, kind in SPANS]
ANNOTATION = {
    "result": [*({"value": value} for value in STUDIO), {"type": "relation"}],
    "was_cancelled": False,
}
EXPORTS = {
    "doccano": {"text": TEXT, "label": SPANS},
    "doccano with relations": {
        "text": TEXT,
        "entities": [{"id": 7, "label": kind, "start_offset": a, "end_offset": b} for a, b, kind in SPANS],
    },
    "spaCy": {"text": TEXT, "entities": SPANS},
    "spaCy's tuples": (TEXT, {"entities": SPANS}),
    "label first": {"text": TEXT, "labels": [(kind, start, end) for start, end, kind in SPANS]},
    "Prodigy": {"text": TEXT, "tokens": [{"text": "Míra", "id": 0}], "spans": PRODIGY, "answer": "accept"},
    "Label Studio, minimal": {"text": TEXT, "label": STUDIO, "annotator": 1},
    "Label Studio": {"id": 1, "data": {"text": TEXT}, "annotations": [ANNOTATION, ANNOTATION]},
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_an_annotation_tools_spans_are_rows(tool):
    targets = build([EXPORTS[tool]], held_out=True)
    assert (targets.unit, covered(targets)) == ("span", [("Míra",), ("San José",)])
    assert (targets.labels.tolist(), targets.warnings) == (["PER", "LOC"], ())


def test_spans_survive_a_csv_file(tmp_path):
    pd.DataFrame({"text": [TEXT, "Nobody"], "marks": [SPANS, []]}).to_csv(tmp_path / "a.csv", index=False)
    targets = build(tmp_path / "a.csv", held_out=True, label="marks")
    assert (covered(targets), targets.dropped) == ([("Míra",), ("San José",)], {"a text with no spans": 1})


def test_spans_beside_a_label_of_the_text_are_rows_on_request():
    rows = [{"text": TEXT, "label": "travel", "spans": PRODIGY}]
    assert build(rows, held_out=True).labels.tolist() == ["travel"]
    assert build(rows, held_out=True, label="spans").labels.tolist() == ["PER", "LOC"]


def test_rejected_annotations_are_left_out():
    rows = [{"text": TEXT, "spans": PRODIGY, "answer": answer} for answer in ("accept", "reject", "ignore")]
    targets = build(rows, held_out=True)
    assert (len(targets), sum(targets.dropped.values())) == (2, 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": TEXT, "label": [SPANS[0], "LOC"]}, "entry 2 of 'label' is not a span"),
        ({"text": TEXT, "label": [(14, 23, "LOC")]}, "mark nothing"),
        ({"text": TEXT, "label": [(1, 4, "PER")]}, "inside a word"),
        ({"text": TEXT, "label": [STUDIO[0] | {"end": 10}]}, "'Míra', but its offsets mark 'Míra flew'"),
        ({"tokens": ["I", "flew"], "entities": [{"start": 0, "end": 1, "type": "PER"}]}, "a list of words"),
    ],
)
def test_doubtful_spans_are_refused(row, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        build([row] * 3, held_out=True)


def test_a_probe_of_listed_spans_reads_new_ones(tiny_gpt2):
    rows = [{"text": f"{TEXT} {n}", "entities": SPANS} for n in range(40)]
    run = lp.sweep(tiny_gpt2, rows, layers=[1], untrained=False, folds=1)
    assert (run.result.method.unit, run.result.judged.score.value) == ("span", 1)
    (prediction,) = run.probe(1).predict([{"text": TEXT, "entities": [{"start": 14, "end": 22}]}])
    assert (prediction.text, prediction.label) == ("San José", "LOC")
