"""`--contrast`: a row's two answers as two texts, each after the prompt that they share."""

from typing import Any

from layerprobe.data.corpus import Text, stripped_text
from layerprobe.data.readers.conversations import parse_messages
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Message


def contrasted_texts(prompt: Any, answers: list[Any], origin: str, system: str, as_chat: bool) -> list[Text]:
    """One text for each answer, or none if a part is empty.

    The prompt and the answers are cells: strings, or lists of messages. With no prompt column, it is None.
    """
    if not all(map(_is_filled, answers)):
        return []
    if any(isinstance(cell, list) for cell in (prompt, *answers)):
        conversations = _conversations(prompt, answers, origin)
    elif prompt is not None and not _is_filled(prompt):
        return []
    elif not as_chat:
        start = "" if prompt is None or _both_repeat(prompt, answers) else prompt
        return [stripped_text(_joined(start, answer), origin) for answer in answers]
    elif prompt is None:
        conversations = [_turns(answer, "user", origin) for answer in answers]
    else:
        repeated = prompt.strip() if _both_repeat(prompt, answers) else ""
        replies = [answer.strip().removeprefix(repeated) for answer in answers]
        conversations = _conversations(prompt, replies, origin)
    return [_text_of_turns(turns, system, origin) for turns in conversations]


def _conversations(prompt: Any, answers: list[Any], origin: str) -> list[tuple[Message, ...]]:
    """The prompt's turns and then each answer's. A plain prompt is the user's, and a plain answer a reply."""
    opening = _turns(prompt or "", "user", origin)
    endings = [_turns(answer, "assistant", origin) for answer in answers]
    if prompt is None or all(_is_whole_conversation(ending, opening, prompt) for ending in endings):
        return endings
    return [(*opening, *ending) for ending in endings] if opening else []


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip() if isinstance(cell, str) else cell)


def _both_repeat(prompt: str, answers: list[str]) -> bool:
    """Whether both answers begin with the prompt, and go on."""
    start = prompt.strip()
    return all(answer.strip().startswith(start) and answer.strip() != start for answer in answers)


def _is_whole_conversation(turns: tuple[Message, ...], opening: tuple[Message, ...], prompt: Any) -> bool:
    """Whether an answer has its prompt already, as in data sets that also keep the prompt apart."""
    if isinstance(prompt, list) and opening:
        return turns[: len(opening)] == opening
    return turns[0].role in ("system", "user")


def _joined(prompt: str, answer: str) -> str:
    """A space comes between them, unless one of them brings white space of its own."""
    is_spaced = prompt[-1:].isspace() or answer[:1].isspace()
    return prompt + ("" if is_spaced else " ") + answer


def _turns(cell: Any, role: str, origin: str) -> tuple[Message, ...]:
    if isinstance(cell, list):
        return parse_messages(cell, origin)
    return (Message(role, cell.strip()),) if cell.strip() else ()


def _text_of_turns(turns: tuple[Message, ...], system: str, origin: str) -> Text:
    if system and turns[0].role == "system":
        raise LayerprobeError(f"{origin}: the conversation has a system turn already. Leave out --system.")
    messages = (Message("system", system), *turns) if system else turns
    return Text(messages[-1].pooled_text, origin, messages=messages)
