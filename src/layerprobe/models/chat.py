"""Rendering a conversation with the model's own template, and finding the pooled turn in the result."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError

from layerprobe.errors import LayerprobeError
from layerprobe.models.chat_date import with_date
from layerprobe.models.chat_marks import THINKING_OPENS, Part, Places, find_places, marked, parts_marked
from layerprobe.models.model import Model
from layerprobe.passage import Message, Passage, Span, ToolCall

_Template = Callable[[Sequence[Message]], str]
_PART_NAMES: dict[Part, str] = {"reasoning": "reasoning", "calls": "tool calls"}
_OTHER_ARGUMENTS = json.dumps({"\ue000": "\ue000"})  # a private-use character, which ends no real argument


@dataclass(frozen=True)
class Rendering:
    """A conversation as the model reads it. Spans point into `text`."""

    text: str
    pooled: Span  # the passage's text
    written: list[Span]  # the contents and reasoning of all the turns, in order
    omitted: tuple[str, ...]  # what the template left out: "reasoning", "tool calls" or "tools"


def render(model: Model, passage: Passage, *, invite_reply: bool = False) -> Rendering:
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


def template_frames(model: Model) -> list[tuple[str, str]]:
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


def _template(model: Model, passage: Passage, invite_reply: bool) -> _Template:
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


def _shows_tools(model: Model, passage: Passage, text: str, invite_reply: bool) -> bool:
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
