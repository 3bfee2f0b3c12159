"""Which of the token ids in someone else's prompt are the text that a probe pools."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.models.chat import render
from layerprobe.models.model import Model
from layerprobe.passage import Message, Passage


class TextTokens:
    """A text runs from its first visible token to its last. Spaces and special tokens are not visible."""

    def __init__(self, model: Model, *, in_replies: bool = False, rendered: bool = False) -> None:
        """With `in_replies`, the text is the assistant's last turn and not the whole sequence.

        With `rendered`, it is a chat that the user rendered, whose spaces and template are read as well.
        """
        self._is_rendered, self._keeps_breaks = rendered, model.line_breaks == "keep" and not in_replies
        self._tokenizer = tokenizer = model.tokenizer
        added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._specials = (added | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id}
        self._openers = _reply_openers(model) if in_replies else None
        self.bos_id: int | None = tokenizer.bos_token_id
        self.is_visible = cache(partial(_is_visible, tokenizer, self._specials))

    def visible(self, ids: Iterable[int], *, generated: bool = False) -> Tensor:
        """A special token that was `generated` only ends or pads a text."""
        if self._is_rendered or self._keeps_breaks:
            reads_specials = self._is_rendered and not generated
            return torch.tensor(
                [reads_specials or token not in self._specials for token in ids], dtype=torch.bool
            )
        return torch.tensor([self.is_visible(token) for token in ids], dtype=torch.bool)

    def start(self, prompt: list[int], *, goes_on: bool) -> int:
        """Where the text begins. `goes_on` says that tokens will be generated after these."""
        if self._openers is None:
            return int(not self._specials.isdisjoint(prompt[:1]))
        start = max((self._end_of_last(opener, prompt) for opener in self._openers), default=0)
        closed = next((at for at in range(start, len(prompt)) if prompt[at] in self._specials), None)
        if not start or (closed is not None and (goes_on or self.visible(prompt[closed:]).any())):
            raise LayerprobeError(
                "This probe reads the assistant's turn, and this prompt does not end in an open one. "
                "Make it with tokenizer.apply_chat_template(messages, add_generation_prompt=True)."
            )
        return start

    def _end_of_last(self, opener: str, ids: list[int]) -> int:
        """The position after the last tokens that spell it; 0 if none do."""

        def spells(first: int, end: int) -> bool:
            return opener in self._tokenizer.decode(ids[first:end], clean_up_tokenization_spaces=False)

        places = range(len(ids) + 1)
        first = bisect_left(places, True, key=lambda first: not spells(first, len(ids))) - 1
        return 0 if first < 0 else bisect_left(places, True, lo=first, key=partial(spells, first))


def _is_visible(tokenizer: Any, specials: set[int], token: int) -> bool:
    if token in specials:
        return False
    decoded = tokenizer.decode([token])
    is_part_of_character = not decoded and not tokenizer.is_fast  # one byte of several decodes to nothing
    return is_part_of_character or bool(decoded.strip())


def _reply_openers(model: Model) -> list[str]:
    """What the template writes before a reply: in a finished conversation, and when it invites one."""
    question, answer = Message("user", "Why?"), Message("assistant", "Because.")
    asked = Passage(question.content, ((0, len(question.content)),), "The prompt", (question,))
    answered = render(
        model, Passage(answer.content, ((0, len(answer.content)),), "The prompt", (question, answer), 1)
    )
    invited = render(model, asked, invite_reply=True).text
    bare = render(model, asked).text
    invitation = invited.removeprefix(bare) if invited.startswith(bare) else ""
    between = answered.text[answered.written[0][1] : answered.pooled[0]]
    return [opener.strip() for opener in (between, invitation) if opener.strip()]
