"""Rendering a conversation with the model's own template, and finding each turn in the result."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from layerprobe.errors import LayerprobeError
from layerprobe.passage import Message, Span

_MARKER = "\ue000turn\ue001"  # private-use characters, which no template writes itself


def render(
    tokenizer: Any, messages: Sequence[Message], origin: str, *, invite_reply: bool = False
) -> tuple[str, list[Span]]:
    """The rendered text, and where each message's content stands in it."""
    if not tokenizer.chat_template:
        raise LayerprobeError(
            f"{origin} is a conversation, but this model has no chat template. "
            "Use a chat model, or plain texts without --chat."
        )

    def apply(contents: list[str]) -> str:
        turns = [{"role": m.role, "content": content} for m, content in zip(messages, contents, strict=True)]
        try:
            return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=invite_reply)
        except TemplateError as error:
            raise LayerprobeError(
                f"{origin}: the chat template refuses this conversation: {error}"
            ) from error

    rendered = apply([message.content for message in messages])
    # Searching for the content itself could find the same words in the template or in another turn.
    frame = apply([_MARKER] * len(messages)).split(_MARKER)
    pattern = "".join(
        rf"{re.escape(before)}\s*?({re.escape(message.content.strip())})\s*?"
        for before, message in zip(frame, messages, strict=False)
    )
    match = re.fullmatch(pattern + re.escape(frame[-1]), rendered) if len(frame) > len(messages) else None
    if match is None:
        raise LayerprobeError(
            f"{origin}: the chat template drops or rewrites a turn, so its tokens cannot be found. "
            "Use only roles that this model's template keeps."
        )
    return rendered, [match.span(turn + 1) for turn in range(len(messages))]
