"""`--contrast`: a row's two answers as two texts, each after the prompt that they share."""

from typing import Any

from layerprobe.data.corpus import Text
from layerprobe.data.readers.conversations import parse_messages
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Message


def contrasted_texts(prompt: Any, answers: list[Any], origin: str, system: str, as_chat: bool) -> list[Text]:
    """One text for each answer, or none if a part is empty.

    The prompt and the answers are cells: strings, or lists of messages. With no prompt column, it is None.
    """
    if not all(map(_is_filled, answers)):
        return []
    if not as_chat and not any(isinstance(cell, list) for cell in (prompt, *answers)):
        start = "" if _both_repeat(prompt or "", answers) else prompt or ""
        return [Text(_joined(start, answer), origin) for answer in answers]
    if prompt is None and all(isinstance(answer, str) for answer in answers):
        return [_conversation(_turns(answer, "user", origin), system, origin) for answer in answers]
    if _both_repeat(prompt, answers):
        answers = [answer.strip().removeprefix(prompt.strip()) for answer in answers]
    opening = _turns(prompt or "", "user", origin)
    endings = [_turns(answer, "assistant", origin) for answer in answers]
    if all(_is_whole_conversation(ending, opening, prompt) for ending in endings):
        opening = ()
    elif not opening and prompt is not None:
        return []
    return [_conversation((*opening, *ending), system, origin) for ending in endings]


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip() if isinstance(cell, str) else cell)


def _both_repeat(prompt: Any, answers: list[Any]) -> bool:
    """Whether both answers are plain texts that begin with the prompt, and go on."""
    if not all(isinstance(cell, str) for cell in (prompt, *answers)):
        return False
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
    return (prompt + ("" if is_spaced else " ") + answer).strip()


def _turns(cell: Any, role: str, origin: str) -> tuple[Message, ...]:
    if isinstance(cell, list):
        return parse_messages(cell, origin)
    return (Message(role, cell.strip()),) if cell.strip() else ()


def _conversation(turns: tuple[Message, ...], system: str, origin: str) -> Text:
    if system and turns[0].role == "system":
        raise LayerprobeError(f"{origin}: the conversation has a system turn already. Leave out --system.")
    messages = (Message("system", system), *turns) if system else turns
    return Text(messages[-1].pooled_text, origin, messages=messages)
