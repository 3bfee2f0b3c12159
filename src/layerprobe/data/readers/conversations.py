"""Conversations, from a list of messages or from a text with the turns around it."""

from dataclasses import replace
from typing import Any

from layerprobe.data.corpus import Text
from layerprobe.errors import LayerprobeError, suggestion
from layerprobe.passage import Message

_ROLES = ("system", "user", "assistant")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SHAPE = 'Write each message like {"role": "user", "content": "Hello"}.'


def parse_messages(cell: Any, origin: str) -> tuple[Message, ...]:
    """The turns in a `messages` cell, without the spaces around them."""
    return _stripped(_as_written(cell, origin))


def text_of_messages(cell: Any, origin: str) -> Text:
    """The conversation in a `messages` cell."""
    written = _as_written(cell, origin)
    messages = _stripped(written)
    padded = tuple(turn.content for turn in written if turn.content != turn.content.strip())
    return Text(messages[-1].content if messages else "", origin, messages=messages, padded_turns=padded)


def _stripped(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    return tuple(Message(message.role, message.content.strip()) for message in messages)


def _as_written(cell: Any, origin: str) -> tuple[Message, ...]:
    if cell and not isinstance(cell, list):
        raise LayerprobeError(f"{origin}: the conversation is not a list of messages. {_SHAPE}")
    return tuple(_message(item, f"{origin}, message {number}") for number, item in enumerate(cell, 1))


def as_conversation(text: Text, system: str = "", assistant: str = "") -> Text:
    """Make a text the user's turn, between an optional system prompt and reply."""
    if text.second_text is not None:
        raise LayerprobeError(
            f"{text.origin}: a text pair cannot be one turn. Name its columns with --user and --assistant."
        )
    turns = zip(_ROLES, (system, text.text, assistant), strict=True)
    messages = tuple(Message(role, content) for role, content in turns if content)
    if assistant:  # the words belong to the user's turn, which is no longer the text
        return replace(text, text=assistant, messages=messages, words=(), word_columns={})
    return replace(text, messages=messages)


def _message(item: Any, origin: str) -> Message:
    fields = {key.strip().lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
    if "from" in fields and "value" in fields:
        speaker = str(fields["from"])
        fields = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields["value"]}
    if "role" not in fields or "content" not in fields:
        raise LayerprobeError(f"{origin}: a message needs a role and content. {_SHAPE}")
    role, content = str(fields["role"]).strip().lower(), fields["content"]
    if role not in _ROLES:
        raise LayerprobeError(
            f"{origin}: unknown role {role[:40]!r}. Use system, user or assistant.{suggestion(role, _ROLES)}"
        )
    if isinstance(content, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in content):
        content = "".join(str(part.get("text", "")) for part in content)
    if not isinstance(content, str):
        raise LayerprobeError(f"{origin}: the content is not text. {_SHAPE}")
    return Message(role, content)
