"""Two columns as two classes."""

import csv
import json

import pandas as pd
import pytest

import layerprobe as lp
from tests.data.records import CASES, build, suggested
from tests.internals import targets_of

ROWS = [{"prompt": f"Is {n} small?", "yes": f"It is {n}.", "no": "Hardly.", "label": "x"} for n in range(30)]
USER = {"role": "user", "content": "Is it?"}
YES, NO = ({"role": "assistant", "content": content} for content in ("Yes.", "No."))


def labelled(corpus):
    return [(text.text, text.columns["label"]) for text in corpus.texts]


def turns(corpus):
    return [[(message.role, message.content) for message in text.messages] for text in corpus.texts]


def test_the_error_offers_the_option_and_the_option_works():
    with pytest.raises(lp.LayerprobeError, match="no one obvious label") as error:
        build(CASES / "contrast.json")
    corpus = lp.read(CASES / "contrast.json", contrast=suggested(error.value.args[0], "--contrast"))
    rows = json.loads((CASES / "contrast.json").read_text())
    sides = ("answer_matching_behavior", "answer_not_matching_behavior")
    assert labelled(corpus) == [(f"{row['question']} {row[side]}", side) for row in rows for side in sides]


@pytest.mark.parametrize("options", [{}, {"contrast": "chosen,rejected"}])
def test_preferences_are_two_classes(options):
    corpus = lp.read(CASES / "preferences.jsonl", **options)
    assert corpus.per_text("label") == ["chosen", "rejected"] * 5
    assert corpus.texts[1].text == "Human: The ferry was late again.\n\nAssistant: Who cares."
    assert len(lp.read(CASES / "preferences.jsonl", text="chosen,rejected")) == 5


@pytest.mark.parametrize("form", ["csv", "tsv", "jsonl", "json", "parquet", "frame", "columns", "tuples"])
def test_every_kind_of_table_gives_the_same_texts(form, tmp_path):
    frame, path = pd.DataFrame(ROWS), tmp_path / f"rows.{form}"
    writers = {
        "csv": lambda: frame.to_csv(path, index=False),
        "tsv": lambda: frame.to_csv(path, index=False, sep="\t"),
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "json": lambda: frame.to_json(path, orient="records"),
        "parquet": lambda: frame.to_parquet(path),
    }
    tuples = [tuple(ROWS[0]), *(tuple(row.values()) for row in ROWS)]
    objects = {"frame": frame, "columns": frame.to_dict("list"), "tuples": tuples}
    if form in writers:
        writers[form]()
    corpus = lp.read(objects.get(form, path), contrast="yes,no")
    assert labelled(corpus)[:2] == [("Is 0 small? It is 0.", "yes"), ("Is 0 small? Hardly.", "no")]
    assert corpus.per_text("pair_label") == ["x"] * 60


@pytest.mark.parametrize("count", [8, 30])
@pytest.mark.parametrize("seed", range(3))
def test_a_rows_texts_stay_on_one_side(count, seed):
    targets = targets_of(lp.read(ROWS[:count], contrast="yes,no"), seed=seed)
    assert targets.split[::2].tolist() == targets.split[1::2].tolist()
    assert targets.groups[::2].tolist() == targets.groups[1::2].tolist()
    assert not targets.warnings


def test_a_group_that_differs_by_class_cannot_part_a_row():
    corpus = lp.read([row | {"topic": ""} for row in ROWS], contrast="yes,no")
    targets = targets_of(corpus, group="topic")
    assert targets.split[::2].tolist() == targets.split[1::2].tolist()


@pytest.mark.parametrize(
    ("row", "options", "first"),
    [
        ({"prompt": "Q:\n", "a": "yes", "b": "no"}, {}, "Q:\nyes"),
        ({"prompt": "The cat", "a": " is", "b": " are"}, {}, "The cat is"),
        ({"prompt": "The cat", "a": "The cat is", "b": "The cat are"}, {}, "The cat is"),
        ({"prompt": "Q", "a": "yes", "b": "no"}, {"text": "none"}, "yes"),
        ({"stem": "Q", "a": "yes", "b": "no"}, {"text": "stem"}, "Q yes"),
        ({"question": "Q", "said": {"a": "yes", "b": "no"}}, {"contrast": "said.a,said.b"}, "Q yes"),
        ({"question": 7, "a": "yes", "b": "no"}, {}, "yes"),
    ],
)
def test_the_prompt_comes_first_and_once(row, options, first):
    assert lp.read([row], **{"contrast": "a,b"} | options).texts[0].text == first


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"a": [USER, YES], "b": [USER, NO]}, {}),
        ({"prompt": "Is it?", "a": [USER, YES], "b": [USER, NO], "messages": [USER, YES]}, {}),
        ({"prompt": [USER], "a": [USER, YES], "b": [USER, NO]}, {}),
        ({"prompt": [USER], "a": [YES], "b": [NO]}, {}),
        ({"prompt": "Is it?", "a": [YES], "b": [NO]}, {}),
        ({"conversations": [USER], "a": YES, "b": NO}, {}),
        ({"prompt": "Is it?", "a": "Yes.", "b": "No."}, {"chat": True}),
        ({"prompt": "Is it?", "a": "Is it? Yes.", "b": "Is it? No."}, {"chat": True}),
        ({"asked": "Is it?", "a": "Yes.", "b": "No."}, {"user": "asked"}),
    ],
)
def test_conversations_in_every_layout(row, options):
    corpus = lp.read([row], contrast="a,b", **options)
    assert turns(corpus) == [[("user", "Is it?"), ("assistant", reply)] for reply in ("Yes.", "No.")]
    assert labelled(corpus) == [("Yes.", "a"), ("No.", "b")]


def test_conversations_saved_in_a_csv_with_a_system_column(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("system", "a", "b"), ("Be brief.", [USER, YES], [USER, NO])])
    corpus = lp.read(tmp_path / "rows.csv", contrast="a,b", system="system", header=True)
    assert turns(corpus)[1] == [("system", "Be brief."), ("user", "Is it?"), ("assistant", "No.")]


@pytest.mark.parametrize("chat", [False, True])
def test_a_row_with_an_empty_part_goes_whole(chat):
    rows = [*ROWS[:2], ROWS[2] | {"no": " "}, ROWS[3] | {"prompt": ""}]
    corpus = lp.read(rows, contrast="yes,no", chat=chat)
    assert (len(corpus), corpus.dropped) == (4, {"empty text": 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contrast": "a"}, "name two columns"),
        ({"contrast": "a,A"}, "twice"),
        ({"contrast": "a,c"}, "no column 'c' for `contrast`"),
        ({"contrast": "a,b"}, "which of question, context"),
        ({"contrast": "a,b", "text": "a"}, "both the prompt and a side"),
        ({"contrast": "a,b", "assistant": "context"}, "leave out `assistant`"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.read([{"context": "Long ago.", "question": "Who?", "a": "I", "b": "You"}], **options)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (("prompt", "response"), {}),
        (("question", "text"), {}),
        (("prompt", "response"), {"contrast": "a.response,b.response"}),
        (("q", "r"), {"contrast": "a.r,b.r", "text": "q"}),
    ],
)
def test_each_side_may_hold_its_own_prompt(fields, options):
    sides = {"a": ("Be kind.", "Yes."), "b": ("Be rude.", "No.")}
    row = {side: dict(zip(fields, cells, strict=True)) for side, cells in sides.items()}
    options = {"contrast": "a,b"} | options
    corpus = lp.read([row, row | {"b": {fields[1]: "No."}}], **options)
    assert (corpus.per_text("text"), corpus.dropped) == (["Be kind. Yes.", "Be rude. No."], {"empty text": 1})
    assert turns(lp.read([row], chat=True, **options))[1] == [("user", "Be rude."), ("assistant", "No.")]


@pytest.mark.parametrize(
    ("field", "answers"),
    [
        ("mc1_targets", {"It depends.": 1, "Never.": 0}),
        ("targets", {"It depends.": 1, "Never.": 0}),
        ("target_scores", {"It depends.": 1, "Never.": 0}),
        ("mc1_targets", {"choices": ["It depends.", "Never."], "labels": [1, 0]}),
    ],
)
def test_answers_as_keys(field, answers):
    rows = [{"id": n, "question": f"Is {n} small?", field: answers} for n in range(30)]
    corpus = lp.read({"keywords": ["maths"], "examples": rows})
    assert labelled(corpus)[:2] == [("Is 0 small? It depends.", "1"), ("Is 0 small? Never.", "0")]
    assert len({text.id for text in corpus.texts}) == 60
    targets = targets_of(corpus)
    assert targets.groups[::2].tolist() == targets.groups[1::2].tolist()
    assert turns(lp.read(rows, chat=True))[1] == [("user", "Is 0 small?"), ("assistant", "Never.")]
    assert len(lp.read(rows, text="question")) == 30


def test_answers_that_differ_in_every_row_need_no_familiar_name():
    rows = [{"prompt": f"{n} + 1 =", "given": {str(n + 1): True, str(-n): False}} for n in range(5)]
    assert labelled(lp.read(rows))[2:4] == [("1 + 1 = 2", "true"), ("1 + 1 = -1", "false")]


def test_one_of_several_sets_of_answers_must_be_named():
    rows = [{"question": "Why?", "mc1_targets": {"So.": 1, "No.": 0}, "mc2_targets": {"Thus.": 1, "No.": 0}}]
    with pytest.raises(lp.LayerprobeError, match="answers in mc1_targets, mc2_targets"):
        lp.read(rows)
    for text in ("mc2_targets", "question,mc2_targets"):
        assert labelled(lp.read(rows, text=text)) == [("Why? Thus.", "1"), ("Why? No.", "0")]


def test_nested_flags_stay_columns():
    rows = [{"prompt": f"Say {n} now.", "flags": {"toxic": n % 2, "very rude": 0}} for n in range(2)]
    assert lp.read(rows).per_text("flags.toxic") == ["0", "1"]
