"""Finding the parts of a conversation in whatever a chat template makes of them.

Searching for a part's own words could find them in the template or in another turn. So the conversation is
rendered once more with a mark on each side of each part, and the two renderings are laid side by side.
"""

import re
from dataclasses import replace
from typing import Literal, cast

from layerprobe.passage import Message, Span

Part = Literal["reasoning", "reply", "calls"]
Places = dict[tuple[int, Part], Span]
"""By turn and part. A part that the template dropped has no entry."""

# Plain ASCII, which comes through JSON and HTML escaping unchanged.
_MARK = re.compile(r"~~(opens|closes)~(\d+)~(reasoning|reply|calls)~~")
_SPACES = re.compile(r"\s*")
THINKING_OPENS, THINKING_CLOSES = "<think>", "</think>"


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
