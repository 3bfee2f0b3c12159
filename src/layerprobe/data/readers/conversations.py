"""Conversations, from a list of messages or from a text with the turns around it."""

import json
from dataclasses import replace
from typing import Any

from layerprobe.data.corpus import Text
from layerprobe.data.readers.messages import MESSAGE_SHAPE, read_message
from layerprobe.data.readers.plain_values import is_list_of_dicts
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Message


def parse_messages(cell: Any, origin: str) -> tuple[Message, ...]:
    """The turns in a `messages` cell, without the spaces around them."""
    return _stripped(_as_written(cell, origin))


def text_of_messages(cell: Any, origin: str) -> Text:
    """The conversation in a `messages` cell."""
    written = _as_written(cell, origin)
    messages = _stripped(written)
    padded = tuple(turn.content for turn in written if turn.content != turn.content.strip())
    return Text(messages[-1].pooled_text if messages else "", origin, messages=messages, padded_turns=padded)


def as_conversation(text: Text, system: str = "", assistant: str = "") -> Text:
    """Make a text the user's turn, between an optional system prompt and reply."""
    if text.second_text is not None:
        raise LayerprobeError(
            f"{text.origin}: a text pair cannot be one turn. Name its columns with --user and --assistant."
        )
    turns = {"system": system, "user": text.text, "assistant": assistant}
    messages = tuple(Message(role, content) for role, content in turns.items() if content)
    if assistant:  # the words belong to the user's turn, which is no longer the text
        text = replace(text, text=assistant, words=(), word_columns={})
    return with_tools(replace(text, messages=messages))


def with_tools(text: Text) -> Text:
    """The conversation, offering the tools that its `tools` column defines. A list of names defines none."""
    cell = next((cell for name, cell in text.columns.items() if name.lower() == "tools"), "")
    if not text.messages or not cell.removeprefix("[").lstrip().startswith("{"):
        return text
    try:
        tools = json.loads(cell)
    except (ValueError, RecursionError):
        tools = None
    tools = [tools] if isinstance(tools, dict) else tools
    if not is_list_of_dicts(tools):
        raise LayerprobeError(f"{text.origin}: 'tools' cannot be read. Give a JSON list of tool definitions.")
    first, *others = text.messages
    return replace(text, messages=(replace(first, tools=json.dumps(tools, ensure_ascii=False)), *others))


def _as_written(cell: Any, origin: str) -> tuple[Message, ...]:
    if cell and not isinstance(cell, list):
        raise LayerprobeError(f"{origin}: the conversation is not a list of messages. {MESSAGE_SHAPE}")
    return tuple(read_message(item, f"{origin}, message {number}") for number, item in enumerate(cell, 1))


def _stripped(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    return tuple(replace(message, content=message.content.strip()) for message in messages)
