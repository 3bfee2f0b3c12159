"""The prompts that steering is measured on: the user's own, or held-out examples."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from layerprobe.data.corpus import Text
from layerprobe.data.readers.conversations import as_conversation, parse_messages
from layerprobe.data.readers.decoding import read_lines
from layerprobe.data.targets.placement import whole_passage
from layerprobe.errors import LayerprobeError
from layerprobe.interventions.samples import LabelledText
from layerprobe.models.alignment import encode
from layerprobe.models.model import Model
from layerprobe.models.places import Positions
from layerprobe.models.tokens import continuation_ids, tokenize
from layerprobe.settings.model import ModelSettings

Readout = tuple[str, str]

_SHAPE = 'Write each like {"prompt": "The dog", "readout": [" is", " are"]}, or with "messages" for "prompt".'


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    turn: list[int]  # the positions that the run's probe would read
    readout: tuple[list[int], list[int]] | None = None

    def edited(self, positions: str, length: int) -> list[int]:
        """The positions to edit when the prompt has been continued to `length` tokens."""
        if positions == "turn":
            return self.turn
        column = torch.arange(length)
        return column[Positions(positions).among(column, torch.tensor(len(self.ids) - 1))].tolist()


def read_prompts(given: Any) -> list[tuple[Text, Readout | None]]:
    """A file of lines or JSON lines, or a list of the same things."""
    items: list[tuple[str, Any]]
    if isinstance(given, str | PathLike):
        path, lines = Path(given), read_lines(Path(given))
        is_json = ".json" in path.name.lower() or bool(lines and lines[0][1].startswith('{"'))
        items = [(f"{path.name}, line {number}", line) for number, line in lines]
        items = [(origin, _parsed(line, origin) if is_json else line) for origin, line in items]
    else:
        items = [(f"prompt {number}", item) for number, item in enumerate(given, 1)]
    if not items:
        raise LayerprobeError("There are no prompts. Give at least one, or leave out --prompts.")
    return [_prompt(item, origin) for origin, item in items]


def encode_prompts(
    model: Model,
    given: list[tuple[Text, Readout | None]],
    readout: Readout | None,
    settings: ModelSettings,
    role: str | None,
    as_chat: bool,
) -> list[Prompt]:
    lacking = [text for text, own in given if not (own or readout)]
    if 0 < len(lacking) < len(given):
        raise LayerprobeError(
            f"{lacking[0].origin} has no readout, and other prompts do. Add one, or give --readout."
        )
    prompts = []
    for text, own in given:
        text = as_conversation(text) if as_chat and not text.messages else text
        has_role = any(message.role == role for message in text.messages)
        passage = whole_passage(text, role if has_role else None)
        rule = {
            "pool": settings.pool,
            "bos": settings.bos,
            "end_of_turn": settings.end_of_turn and bool(text.messages),
        }
        (encoded,) = encode(model, [passage], "sentence", ModelSettings.of(rule), samples=0).passages
        is_begun = bool(text.messages) and text.messages[-1].role == "assistant"
        (tokens,) = tokenize(model, [passage], bos=settings.bos, invite_reply=not is_begun)
        ids = tokens.ids[: len(tokens.ids) - tokens.trail]
        if is_begun:  # carry on with the assistant's turn, so leave out what closes it
            (last,) = encode(
                model, [whole_passage(text, None)], "sentence", ModelSettings.of({"bos": settings.bos})
            ).passages
            ids = ids[: last.own_pieces[-1] + 1]
        prompt = Prompt(
            passage.text, ids, [position for position in encoded.pooled[0] if position < len(ids)]
        )
        prompts.append(with_readout(model, prompt, own or readout, text.origin))
    return prompts


def example_prompts(model: Model, texts: Iterator[LabelledText], most: int) -> list[Prompt]:
    """Each text up to the end of one of its labelled rows."""
    prompts = []
    for text in texts:
        rows = list(dict.fromkeys(row for position, row, _ in text.pieces if position))
        if rows:
            row = rows[len(text.ids) % len(rows)]  # varied, and the same every time
            pieces = [(position, pooled) for position, owner, pooled in text.pieces if owner == row]
            ids = text.ids[: pieces[-1][0] + 1]
            shown = model.tokenizer.decode(ids[text.own[0] :])
            prompts.append(Prompt(shown, ids, [position for position, pooled in pieces if pooled]))
        if len(prompts) == most:
            break
    return prompts


def with_readout(model: Model, prompt: Prompt, readout: Readout | None, origin: str) -> Prompt:
    if readout is None:
        return prompt
    source, target = (continuation_ids(model, prompt.ids, text) for text in readout)
    if not source or not target or source == target:
        raise LayerprobeError(
            f"{origin}: the readouts {readout[0]!r} and {readout[1]!r} must give different tokens."
        )
    if model.max_tokens and len(prompt.ids) + max(len(source), len(target)) - 1 > model.max_tokens:
        raise LayerprobeError(f"{origin} and its readout are longer than {model.name} allows. Shorten it.")
    return replace(prompt, readout=(source, target))


def _parsed(line: str, origin: str) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        raise LayerprobeError(
            f"{origin} is not JSON ({error}). Put one prompt on each line. {_SHAPE}"
        ) from None


def _prompt(item: Any, origin: str) -> tuple[Text, Readout | None]:
    fields = (
        {"messages": item} if isinstance(item, list) else item if isinstance(item, dict) else {"prompt": item}
    )
    fields = {str(key).strip().lower(): value for key, value in fields.items()}
    readout = fields.get("readout")
    if readout is not None and not (
        isinstance(readout, list | tuple)
        and len(readout) == 2
        and all(isinstance(side, str) for side in readout)
    ):
        raise LayerprobeError(f"{origin}: a readout is a source and a target continuation. {_SHAPE}")
    messages = parse_messages(fields["messages"], origin) if fields.get("messages") else ()
    content = messages[-1].content if messages else fields.get("prompt", fields.get("text"))
    if not isinstance(content, str) or not content.strip():
        raise LayerprobeError(f"{origin} has no text. {_SHAPE}")
    return Text(content, origin, messages=messages), (readout[0], readout[1]) if readout else None
