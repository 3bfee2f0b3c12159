"""Rendering a conversation with the model's own template, and finding the pooled turn in the result.

Searching for a part's own words could find them in the template or in another turn. So the conversation is
rendered once more with a mark on each side of each part, and the two renderings are laid side by side.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache
from typing import Any, Literal, cast

from jinja2 import TemplateError

from layerprobe.errors import LayerprobeError
from layerprobe.network.text.model import TextModel
from layerprobe.passage import Message, Passage, Span, ToolCall

_Template = Callable[[Sequence[Message]], str]
_OTHER_ARGUMENTS = json.dumps({"\ue000": "\ue000"})  # a private-use character, which ends no real argument

Part = Literal["reasoning", "reply", "calls"]
Places = dict[tuple[int, Part], Span]
"""By turn and part. A part that the template dropped has no entry."""

# Plain ASCII, which comes through JSON and HTML escaping unchanged.
_MARK = re.compile(r"~~(opens|closes)~(\d+)~(reasoning|reply|calls)~~")
_SPACES = re.compile(r"\s*")
THINKING_OPENS, THINKING_CLOSES = "<think>", "</think>"

_CLOCK = "strftime_now"
_QUOTED_FORMAT = re.compile(r"""(?=(['"])([^'"\\\n]*%[^'"\\\n]*)\1)""")
_UNKNOWN_FORMAT = "it builds a date format as it runs, so its date cannot be fixed"
_PART_NAMES: dict[Part, str] = {"reasoning": "reasoning", "calls": "tool calls"}


@dataclass(frozen=True)
class Rendering:
    """A conversation as the model reads it. Spans point into `text`."""

    text: str
    pooled: Span  # the passage's text
    written: list[Span]  # the contents and reasoning of all the turns, in order
    omitted: tuple[str, ...]  # what the template left out: "reasoning", "tool calls" or "tools"


def render(model: TextModel, passage: Passage, *, invite_reply: bool = False) -> Rendering:
    """Apply the chat template to a passage's messages, on the model's fixed date."""
    template = _template(model, passage, invite_reply)
    messages = passage.messages
    text = template(messages)
    with_marks = [marked(message, turn) for turn, message in enumerate(messages)]
    places = find_places(text, template(with_marks))
    if places is None:
        raise _unfound(passage)
    parts = [(turn, part) for turn, message in enumerate(with_marks) for part in parts_marked(message)]
    lost = {part for turn, part in parts if (turn, part) not in places}
    if "reply" in lost:
        raise _unfound(passage)
    omitted = [name for part, name in _PART_NAMES.items() if part in lost]
    if messages[0].tools and not _shows_tools(model, passage, text, invite_reply):
        omitted.append("tools")
    pooled = _content_place(passage, text, places)
    if passage.text != messages[passage.turn].content and (passage.turn, "calls") in places:
        start, end = _calls_place(passage, text, places, template, special_tokens(model.tokenizer))
        pooled = (min(start, pooled[0]), max(end, pooled[1])) if pooled else (start, end)
    if pooled is None:
        raise LayerprobeError(
            f"{passage.origin}: the turn to probe holds only {' and '.join(omitted) or 'empty tags'}, which "
            "this model's chat template leaves out. Use another model, or choose another turn with `--role`."
        )
    written = sorted(place for (_, part), place in places.items() if part != "calls")
    return Rendering(text, pooled, written, tuple(omitted))


def template_frames(model: TextModel) -> list[tuple[str, str]]:
    """What the template writes before a conversation, and before a reply: without and with a system prompt."""
    words = {"system": "~~rules~~", "user": "~~question~~", "assistant": "~~reply~~"}
    turns = [Message(role, content) for role, content in words.items()]
    frames = []
    for messages in (turns[1:], turns):
        with suppress(LayerprobeError, ValueError):  # it has no template, or one that refuses these roles
            text = _template(model, Passage("", (), messages=tuple(messages)), False)(messages)
            after_question = text.index(words["user"]) + len(words["user"])
            frames.append((text[: text.index("~~")], text[after_question : text.index(words["assistant"])]))
    return frames


def special_tokens(tokenizer: Any) -> list[str]:
    """The text of each special token."""
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def _template(model: TextModel, passage: Passage, invite_reply: bool) -> _Template:
    tokenizer = model.tokenizer
    if not tokenizer.chat_template:
        raise LayerprobeError(
            f"{passage.origin} is a conversation, but this model has no chat template. "
            "Use a chat model, or plain texts without `--chat`."
        )
    tools = json.loads(passage.messages[0].tools or "null")
    source = with_date(tokenizer.get_chat_template(tools=tools), model.chat_date)

    def apply(messages: Sequence[Message]) -> str:
        turns = [_turn_fields(message) for message in messages]
        try:
            return tokenizer.apply_chat_template(
                turns, tools=tools, chat_template=source, tokenize=False, add_generation_prompt=invite_reply
            )
        except (TemplateError, TypeError) as error:
            raise LayerprobeError(
                f"{passage.origin}: the chat template refuses this conversation: {error}"
            ) from error

    return apply


def _turn_fields(message: Message) -> dict[str, Any]:
    """A message as templates expect it. They test whether a field is there, so empty ones are left out."""
    extras = {
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
        "tool_calls": [_call_fields(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "name": message.tool_name,
    }
    filled = {name: value for name, value in extras.items() if value}
    return {"role": message.role, "content": message.content, **filled}


def _call_fields(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments)
    except ValueError:  # a model's own malformed call is data too
        arguments = call.arguments
    fields = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return {"id": call.id, **fields} if call.id else fields


def _shows_tools(model: TextModel, passage: Passage, text: str, invite_reply: bool) -> bool:
    first, *others = passage.messages
    bare = replace(passage, messages=(replace(first, tools=""), *others))
    return _template(model, bare, invite_reply)(bare.messages) != text


def _content_place(passage: Passage, text: str, places: Places) -> Span | None:
    """The pooled turn's content. A whole turn may be respaced, escaped, or cut down to its reply."""
    message = passage.messages[passage.turn]
    content = message.content.strip()
    reply, reasoning = places.get((passage.turn, "reply")), places.get((passage.turn, "reasoning"))
    if reply and text.endswith(content, 0, reply[1]):
        return reply[1] - len(content), reply[1]
    if passage.spans != ((0, len(passage.text)),):  # words and spans need the content letter for letter
        raise _unfound(passage)
    if reasoning is None or message.reasoning:
        return reply
    before = text[: reasoning[0]].rstrip()
    has_tag = content.startswith(THINKING_OPENS) and before.endswith(THINKING_OPENS)
    return len(before) - len(THINKING_OPENS) if has_tag else reasoning[0], (reply or reasoning)[1]


def _calls_place(
    passage: Passage, text: str, places: Places, template: _Template, specials: list[str]
) -> Span:
    """From the name in the pooled turn's first call to the special token after its last arguments."""
    start, end = places[passage.turn, "calls"]
    # Arguments cannot carry a mark. They end where other arguments stop making a difference.
    messages = list(passage.messages)
    *earlier, last = messages[passage.turn].tool_calls
    other_calls = (*earlier, replace(last, arguments=_OTHER_ARGUMENTS))
    messages[passage.turn] = replace(messages[passage.turn], tool_calls=other_calls)
    end = max(end, len(text) - _length_of_shared_ending(text, template(messages)))
    next_part = min((first for first, _ in places.values() if first >= end), default=len(text))
    closings = [at for special in specials if (at := text.find(special, end, next_part)) >= 0]
    return start, min(closings, default=end)


def _length_of_shared_ending(one: str, other: str) -> int:
    pairs = zip(reversed(one), reversed(other), strict=False)
    return next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(one), len(other)))


def _unfound(passage: Passage) -> LayerprobeError:
    return LayerprobeError(
        f"{passage.origin}: the chat template drops or rewrites a turn, so its tokens cannot be found. "
        "Use only roles that this model's template keeps."
    )


def _inline_reasoning(message: Message) -> tuple[str, str]:
    """An assistant's content, cut where templates cut it: the reasoning with its tags, and the reply."""
    if message.role != "assistant":
        return "", message.content
    reasoning, tag, reply = message.content.rpartition(THINKING_CLOSES)
    return reasoning + tag, reply


def marked(message: Message, turn: int) -> Message:
    """The message with its parts between marks. Of its calls, the first one's name is marked."""
    reasoning, reply = _inline_reasoning(message)
    if reasoning:  # the tags stay bare, since templates look for them
        before, tag, thoughts = reasoning.removesuffix(THINKING_CLOSES).rpartition(THINKING_OPENS)
        reasoning = before + tag + _between_marks(thoughts, turn, "reasoning") + THINKING_CLOSES
    named = [replace(call, name=_between_marks(call.name, turn, "calls")) for call in message.tool_calls[:1]]
    return replace(
        message,
        content=reasoning + _between_marks(reply, turn, "reply"),
        reasoning=_between_marks(message.reasoning, turn, "reasoning"),
        tool_calls=(*named, *message.tool_calls[1:]),
    )


def parts_marked(message: Message) -> set[Part]:
    """The parts that a marked message has."""
    fields = (message.content, message.reasoning, *(call.name for call in message.tool_calls))
    found: list[tuple[str, str, Part]] = _MARK.findall(" ".join(fields))
    return {part for _, _, part in found}


def find_places(rendered: str, with_marks: str) -> Places | None:
    """Where each part first stands in `rendered`. None if the renderings differ by more than spacing."""
    first, *rest = _MARK.split(with_marks)
    end = _end_of(first, rendered, 0)
    starts: dict[tuple[int, Part], int] = {}
    places: Places = {}
    for edge, turn, part, following in zip(rest[::4], rest[1::4], rest[2::4], rest[3::4], strict=True):
        if end is None:
            return None
        key = (int(turn), cast(Part, part))
        if edge == "opens":
            starts[key] = _after_spaces(rendered, end)
        elif key in starts:
            places.setdefault(key, (min(starts[key], end), end))
        end = _end_of(following, rendered, end)
    return None if end is None or rendered[end:].strip() else places


def _after_spaces(text: str, start: int) -> int:
    """The first position from `start` that holds no white space."""
    spaces = _SPACES.match(text, start)
    return spaces.end() if spaces else start


def _end_of(piece: str, rendered: str, start: int) -> int | None:
    """Where the piece ends, if it comes next. A mark keeps a template from trimming the spaces beside it."""
    piece = piece.strip()
    if not piece:
        return start
    start = _after_spaces(rendered, start)
    return start + len(piece) if rendered.startswith(piece, start) else None


def _between_marks(text: str, turn: int, part: Part) -> str:
    core = text.strip()
    if not core:
        return text
    return text.replace(core, f"~~opens~{turn}~{part}~~{core}~~closes~{turn}~{part}~~", 1)


def uses_date(tokenizer: Any) -> bool:
    """Whether any of the tokenizer's chat templates asks for today's date."""
    return _CLOCK in str(tokenizer.chat_template)


@lru_cache(maxsize=8)
def with_date(template: str, today: date) -> str:
    """The template, behind a macro that hides the clock.

    transformers lets only plain data into a template, so the macro cannot call a function of ours.
    It looks the answer up among the formats that the template quotes.
    """
    if _CLOCK not in template:
        return template
    quoted = {match[2] for match in _QUOTED_FORMAT.finditer(template)}
    answers = {text: answer for text in sorted(quoted) if (answer := _formatted(today, text)) is not None}
    return (
        f"{{% macro {_CLOCK}(format) %}}"
        f"{{% set answers = {json.dumps(answers, ensure_ascii=False)} %}}"
        f"{{{{ answers[format] if format in answers else raise_exception({_UNKNOWN_FORMAT!r}) }}}}"
        f"{{% endmacro %}}\n{template}"
    )


def _formatted(today: date, text: str) -> str | None:
    try:
        return today.strftime(text)
    except ValueError:  # some systems refuse a % that starts no directive
        return None
