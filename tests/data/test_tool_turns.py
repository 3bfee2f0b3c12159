"""Tool calls, tool turns, tools and reasoning, as they are read."""

import json

import pandas as pd
import pytest

import layerprobe as lp
from tests.data.records import CASES, build
from tests.internals import Message, ToolCall, text_identity

USER = {"role": "user", "content": "Book it."}
ARGUMENTS = {"seats": 2, "price": 1.5, "return": False, "note": None, "day": "7", "stops": [1, "Ærø"]}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "book", "arguments": ARGUMENTS}}]}
TOOLS = [{"type": "function", "function": {"name": "book", "strict": True, "parameters": {"maximum": 9}}}]


def test_calls_tell_conversations_apart():
    corpus = lp.read(CASES / "tool_calls_dropped.jsonl")
    assert [text.text for text in corpus.texts] == [
        "Checking.\ntimetable {}",
        "Checking.\nrefund {}",
        "cancel {}",
    ]
    targets = build(CASES / "tool_calls_dropped.jsonl", held_out=True)
    assert len(set(targets.sentences)) == 3
    assert not targets.warnings


def test_tool_turns_are_kept():
    first, second = lp.read(CASES / "tool_turns.jsonl").texts
    assert first.messages[1:] == (
        Message("assistant", "", tool_calls=(ToolCall("timetable", "{}", "c1"),)),
        Message("tool", "cancelled", tool_call_id="c1"),
        Message("assistant", "No, it is cancelled."),
    )
    assert second.text == "Yes, right on time."


@pytest.mark.parametrize("form", ["objects", "jsonl", "csv", "python csv"])
def test_arguments_and_tools_keep_their_types(form, tmp_path):
    row = {"messages": [USER, CALL], "tools": TOOLS, "label": 1}
    source = tmp_path / f"rows.{form.split()[-1]}"
    if form == "objects":
        source = [row]
    elif form == "jsonl":
        source.write_text(json.dumps(row))
    else:
        write = json.dumps if form == "csv" else repr
        pd.DataFrame([{name: write(cell) for name, cell in row.items()}]).to_csv(source, index=False)
    (text,) = lp.read(source).texts
    assert text.messages[1].tool_calls[0].arguments == json.dumps(ARGUMENTS, ensure_ascii=False)
    assert text.messages[0].tools == json.dumps(TOOLS)
    assert text.columns["label"] == "1"


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"name": "book", "arguments": '{"seats":2}'}]},
        {"role": "assistant", "function_call": {"name": "book", "arguments": '{"seats": 2}'}},
        {"role": "assistant", "tool_calls": '[{"function": {"name": "book", "arguments": {"seats": 2}}}]'},
        {"from": "function_call", "value": '{"name": "book", "arguments": {"seats": 2}}'},
    ],
)
def test_other_spellings_of_a_call(turn):
    (text,) = lp.read([[USER, turn, {"from": "observation", "value": "done"}]]).texts
    assert text.messages[1].tool_calls == (ToolCall("book", '{"seats": 2}'),)
    assert text.messages[2] == Message("tool", "done")


def test_reasoning_and_tools_make_a_different_text_but_empty_fields_do_not():
    reply = {"role": "assistant", "content": "Done."}
    rows = [
        {"messages": [USER, reply]},
        {"messages": [USER, reply | {"tool_calls": None, "reasoning_content": None}], "tools": []},
        {"messages": [USER, reply | {"reasoning_content": "Easy."}]},
        {"messages": [USER, reply | {"thinking": "Hard."}]},
        {"messages": [USER, reply], "tools": TOOLS},
    ]
    plain, empty, *others = map(text_identity, lp.read(rows).texts)
    assert plain == empty == "user\tBook it.\nassistant\tDone."
    assert len({plain, *others}) == 4


def test_tools_are_offered_to_wrapped_texts_too():
    (text,) = lp.read([{"text": "Book it.", "tools": TOOLS}], chat=True).texts
    assert json.loads(text.messages[0].tools) == TOOLS
    (text,) = lp.read([{"text": "Book it.", "tools": ["hammer"]}], chat=True).texts
    assert text.messages == (Message("user", "Book it."),)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [USER, {"role": "assistant", "tool_calls": [{"id": "c"}]}]}, "message 2.*no name"),
        ({"messages": [USER, {"role": "assistant", "tool_calls": "book()"}]}, "message 2.*cannot be read"),
        ({"messages": [USER, {"role": "assistant"}]}, "needs a role and content"),
        ({"messages": [USER], "tools": '[{"name": "bo'}, "'tools' cannot be read"),
    ],
)
def test_refusals(row, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.read([row])
