"""What a chat template is shown, and finding the reply in what it renders."""

import json
from datetime import date, datetime

import pytest
from transformers.utils import chat_template_utils

import layerprobe as lp
from tests import tiny
from tests.data.records import CASES
from tests.internals import network_of, rows_of, tokenize, uses_date

# Like Qwen3's: it respaces the last turn's reasoning, and drops that of earlier turns.
AGENT = """{% if tools %}<turn>tools {{ tools | tojson }}<end>
{% endif %}{% for m in messages %}
{% set content, thought = m.content, m.reasoning_content | default('') %}
{% if '</think>' in content %}
{% set thought = content.split('</think>')[0].split('<think>')[-1] %}
{% set content = content.split('</think>')[-1] %}
{% endif %}
<turn>{{ m.role }} {{ m.tool_call_id }}
{% if loop.last and thought %}<think>
{{ thought | trim }}
</think>

{% endif %}{{ content | tojson if m.role == 'tool' else content | trim }}
{%- for call in m.tool_calls %} call {{ call.function | tojson }} over{% endfor %}<end>
{% endfor %}"""
DATED = "{{ strftime_now('%d %b %Y') | upper if strftime_now is defined }}\n" + tiny.CHAT_TEMPLATE
USER = {"role": "user", "content": "Is it?"}


def with_template(template):
    network, tokenizer = tiny.model(head="CausalLM")
    tokenizer.chat_template = template
    return network, tokenizer


def tokens_of(template, data, load=None, **options):
    model = network_of(with_template(template), **(load or {}))
    passages = rows_of(lp.read(data), **options).passages
    return list(zip(passages, tokenize(model, passages, bos=True), strict=True))


def pooled(template, data, **options):
    """What is pooled, by way of the tokens that alignment picks."""
    pair = with_template(template)
    samples = lp.align(pair, data, **options).samples
    return [pair[1].convert_tokens_to_string([s.pieces[at] for at in s.pooled]).strip() for s in samples]


def reply(**fields):
    return [[USER, {"role": "assistant", "content": "No."} | fields]]


def test_a_template_that_looks_at_the_content_does_not_hide_the_reply():
    found = pooled((CASES / "reasoning.jinja").read_text(), CASES / "reasoning.jsonl")
    assert found == [f"<think>\nNine leaves one over.\n</think>\n\n{answer}" for answer in ("No.", "Yes.")]


def test_the_model_reads_what_transformers_renders():
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": None}}}
    messages = [
        USER,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": 'It is "1".'},
        {"role": "assistant", "content": "Is it?", "reasoning_content": "Is it?"},
    ]
    tools = [{"type": "function", "function": {"name": "add", "strict": True}}]
    ((passage, tokens),) = tokens_of(AGENT, [{"messages": messages, "tools": tools}])
    expected = with_template(AGENT)[1].apply_chat_template(messages, tools=tools, return_dict=False)
    assert (tokens.ids[1:], tokens.omitted) == (expected, ())
    start = tokens.text.rindex("Is it?")
    assert tokens.locate(passage.spans[0]) == (start, start + 6)


def test_a_turn_is_pooled_with_its_calls():
    path = CASES / "tool_calls_dropped.jsonl"
    ending = '", "arguments": {}} over'
    expected = [f'Checking. call {{"name": "{name}{ending}' for name in ("timetable", "refund")]
    located = [t.text[slice(*t.locate(p.spans[0]))] for p, t in tokens_of(AGENT, path)]
    assert located == [*expected, f"cancel{ending}"]


def test_a_span_beside_calls_is_found_in_the_content():
    calls = [{"name": "dog", "arguments": {}}]
    row = {"messages": reply(content="A dog barks", tool_calls=calls)[0], "word": "dog"}
    ((passage, tokens),) = tokens_of(AGENT, [row], span="word")
    assert tokens.locate(passage.spans[0])[0] == tokens.text.index("dog barks")


@pytest.mark.parametrize(
    ("template", "data", "options", "expected", "omitted"),
    [
        (AGENT, reply(content="<think>Hm.</think>No."), {}, "<think>\nHm.\n</think>\n\nNo.", ()),
        (AGENT, [[*reply(reasoning="Hm.")[0], USER]], {"role": "assistant"}, "No.", ("reasoning",)),
        (
            AGENT,
            [[*reply(content="<think>Hm.</think> No.")[0], USER]],
            {"role": "assistant"},
            "No.",
            ("reasoning",),
        ),
        (AGENT, [[USER, {"role": "tool", "content": 'a "b"'}]], {}, 'a \\"b\\"', ()),
        (tiny.CHAT_TEMPLATE, reply(reasoning_content="Hm."), {}, "No.", ("reasoning",)),
        (tiny.CHAT_TEMPLATE, reply(tool_calls=[{"name": "add"}]), {}, "No.", ("tool calls",)),
        (tiny.CHAT_TEMPLATE, [{"messages": reply()[0], "tools": [{"name": "add"}]}], {}, "No.", ("tools",)),
    ],
)
def test_what_a_template_rewrites_is_found_and_what_it_drops_is_said(
    template, data, options, expected, omitted, caplog
):
    ((passage, tokens),) = tokens_of(template, data, **options)
    assert (tokens.text[slice(*tokens.locate(passage.spans[0]))], tokens.omitted) == (expected, omitted)
    lp.align(with_template(template), data, **options)
    assert all(f"leaves out {what}" in caplog.text for what in omitted)


def test_a_turn_that_the_template_empties_is_refused():
    with pytest.raises(lp.LayerprobeError, match=r"line 3.*only tool calls"):
        tokens_of(tiny.CHAT_TEMPLATE, CASES / "tool_calls_dropped.jsonl")


def test_words_are_never_placed_in_rewritten_content():
    with pytest.raises(lp.LayerprobeError, match="drops or rewrites"):
        tokens_of(AGENT, reply(content="<think>Hm.</think>No."), unit="word")


def set_clock(monkeypatch, day):
    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2031, 5, day)

    monkeypatch.setattr(chat_template_utils, "datetime", Clock)


@pytest.mark.parametrize("template", [DATED, '\n  {% set f = "%A, %B %d" %}{{ strftime_now(f) }}' + DATED])
def test_the_chat_date_stands_in_for_the_clock(template, monkeypatch):
    set_clock(monkeypatch, 4)
    expected = with_template(template)[1].apply_chat_template(reply()[0], tokenize=False)
    set_clock(monkeypatch, 9)
    ((_, tokens),) = tokens_of(template, reply(), {"chat_date": date(2031, 5, 4)})
    assert tokens.text == expected
    assert "04 MAY 2031" in expected
    assert uses_date(with_template(template)[1])
    assert not uses_date(with_template(AGENT)[1])


def test_a_run_reads_the_same_on_another_day(monkeypatch, tmp_path, empty_cache, cli):
    folder = tiny.saved(with_template(DATED), tmp_path / "model")
    rows = [{"text": text.text, "label": "ab"[n % 2]} for n, text in enumerate(lp.sample().texts[:30])]
    data = tmp_path / "rows.json"
    data.write_text(json.dumps(rows))

    def sweep_and_predict(day, chat_date):
        set_clock(monkeypatch, day)
        out = tmp_path / f"{day} {chat_date}"
        options = ("--chat", "--chat-date", chat_date, "--layers", 1, "--no-untrained", "--out", out)
        status, _, errors = cli("sweep", folder, data, *options, "--folds", 1)
        assert status == 0, errors
        set_clock(monkeypatch, day + 1)
        return lp.load(out).probe().predict("Is it?"), sorted(empty_cache.rglob("*"))

    said, stored = sweep_and_predict(1, "2020-02-02")
    assert sweep_and_predict(11, "2020-02-02") == (said, stored)
    assert sweep_and_predict(1, "1999-09-19")[0] != said
