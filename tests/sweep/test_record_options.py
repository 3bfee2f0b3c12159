"""Calls, reasoning and reading options, from the data through to a run's rows."""

import layerprobe as lp
from tests.data.records import CASES, build
from tests.internals import data_fingerprint
from tests.network.test_chat_templates import AGENT, pooled, reply

QUICK = {"layers": 1, "untrained": False, "controls": 1}


def test_the_pooled_tokens_cover_a_turns_calls():
    found = pooled(AGENT, CASES / "tool_calls_dropped.jsonl")
    assert found[1:] == [
        'Checking. call {"name": "refund", "arguments": {}} over',
        'cancel", "arguments": {}} over',
    ]


def test_reasoning_is_part_of_the_fingerprint():
    rows = ([{"messages": reply(reasoning=thought)[0], "label": "a"}] for thought in ("Easy.", "Hard."))
    assert len({data_fingerprint(build(data, held_out=True)) for data in rows}) == 2


def test_predict_counts_words_as_the_run_did(tiny_gpt2):
    rows = [{"text": f"Otters chase fish{n}", "at": 1 + n % 2, "label": "ab"[n % 2]} for n in range(40)]
    run = lp.sweep(tiny_gpt2, rows, span="at", index_from=1, folds=1, **QUICK)
    assert [said.text for said in run.probe().predict(rows[:2])] == ["Otters", "chase"]


def test_evaluate_inherits_the_contrast(tiny_gpt2):
    rows = [{"question": f"Is it {n}?", "kind": "Thank you.", "rude": "Go away!"} for n in range(40)]
    run = lp.evaluate(lp.sweep(tiny_gpt2, rows[:30], contrast="kind,rude", folds=1, **QUICK), rows[30:])
    assert run.result.evaluations[0].rows == 20
