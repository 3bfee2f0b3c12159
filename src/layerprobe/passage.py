"""What a model is asked to read. Data produces passages and models consume them."""

from dataclasses import dataclass

Span = tuple[int, int]
"""Character offsets into a text: start, and one past the end."""


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation."""

    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Passage:
    """One input to the model, with the spans whose states are wanted.

    In a conversation, `text` is the content of `messages[turn]`, and the spans point into it.
    """

    text: str
    spans: tuple[Span, ...]
    origin: str = ""
    messages: tuple[Message, ...] = ()
    turn: int = 0
