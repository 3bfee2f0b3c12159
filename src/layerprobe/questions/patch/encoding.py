"""Pairs as token ids: where each side's regions end, and what to look up to compare its continuations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from layerprobe.data.counterfactuals import Counterfactual, Side
from layerprobe.edits.trials import shared_length
from layerprobe.errors import LayerprobeError
from layerprobe.network.text.model import TextModel, frequency_switches
from layerprobe.network.text.tokens import Tokens, continuation_ids, tokenize
from layerprobe.passage import Passage

OWN, OTHER = 0, 1
EMPTY = -1


class Lookup(NamedTuple):
    """One token of a continuation, and the position that predicts it."""

    position: int
    token: int
    answer: int  # OWN or OTHER


class Reading(NamedTuple):
    """One sequence to run."""

    ids: list[int]
    lookups: list[Lookup]


@dataclass(frozen=True)
class Question:
    """Which comes after a context: its own continuation, or that of the other side?"""

    context: list[int]  # with whatever tokens both continuations begin with, whose chances cancel
    answers: tuple[list[int], list[int]]  # the rest of each. One is empty if it is how the other begins

    @classmethod
    def of(cls, context: list[int], own: list[int], other: list[int]) -> "Question":
        shared = shared_length(own, other)
        return cls(context + own[:shared], (own[shared:], other[shared:]))

    @property
    def is_one_choice(self) -> bool:
        """Whether two logits of one position settle it, with no need for the rest of the vocabulary."""
        return all(len(answer) == 1 for answer in self.answers)

    def readings(self) -> list[Reading]:
        """One sequence serves both answers, unless both have several tokens."""
        own, other = (
            Reading(
                self.context + tokens[:-1],
                [Lookup(len(self.context) - 1 + step, token, answer) for step, token in enumerate(tokens)],
            )
            for answer, tokens in enumerate(self.answers)
        )
        if min(map(len, self.answers)) > 1:
            return [own, other]
        return [Reading(max(own.ids, other.ids, key=len), own.lookups + other.lookups)]


@dataclass(frozen=True, repr=False)
class EncodedPairs:
    """Side 2p is the base of pair p, and side 2p + 1 is its source."""

    texts: list[list[int]]
    questions: list[Question]
    ends: np.ndarray  # [sides, regions] the position of each region's last token, or EMPTY
    has_bos: bool

    @property
    def present(self) -> np.ndarray:
        """[pairs, regions] where both sides have words."""
        return (self.ends[0::2] != EMPTY) & (self.ends[1::2] != EMPTY)

    @property
    def differing(self) -> np.ndarray:
        """[pairs, regions] where the two sides have read different tokens, so their states can differ."""
        shared = np.array([*map(shared_length, self.texts[0::2], self.texts[1::2])])[:, None]
        base, source = self.ends[0::2], self.ends[1::2]
        return self.present & ((base != source) | (base >= shared))

    def continuations(self, pair: int) -> tuple[list[int], list[int]]:
        """The base's and the source's, each whole."""
        question = self.questions[2 * pair]
        shared = question.context[len(self.texts[2 * pair]) :]
        return shared + question.answers[OWN], shared + question.answers[OTHER]

    def asked(self, for_bases: list[int], for_sources: list[int]) -> "EncodedPairs":
        """The same texts, all with these two continuations."""
        answers = [(for_bases, for_sources), (for_sources, for_bases)]
        questions = [Question.of(text, *answers[side % 2]) for side, text in enumerate(self.texts)]
        return replace(self, questions=questions)

    def turned(self, which: np.ndarray) -> "EncodedPairs":
        """With base and source exchanged where `which` [pairs] is true."""
        sides = np.arange(len(self.texts)) ^ which.repeat(2)
        texts, questions = [self.texts[side] for side in sides], [self.questions[side] for side in sides]
        return replace(self, texts=texts, questions=questions, ends=self.ends[sides])


def encode_pairs(
    model: TextModel, pairs: Sequence[Counterfactual], positions: Sequence[int], bos: bool
) -> EncodedPairs:
    """`positions` are the regions to keep."""
    passages = [Passage(side.text, (), pair.origin) for pair in pairs for side in pair.sides]
    encoded = list(tokenize(model, passages, bos=bos))
    texts, questions, ends = [], [], []
    for number, tokens in enumerate(encoded):
        pair = pairs[number // 2]
        own, other = pair.sides[number % 2], pair.sides[1 - number % 2]
        texts.append(tokens.ids[: len(tokens.ids) - tokens.trail])
        questions.append(_question(model, texts[-1], own, other, pair.origin))
        ends.append(_region_ends(tokens, own, pair.origin))
    _require_one_set_of_frequencies(model, texts, questions)
    return EncodedPairs(texts, questions, np.array(ends)[:, positions], encoded[0].has_bos)


def _require_one_set_of_frequencies(
    model: TextModel, texts: list[list[int]], questions: list[Question]
) -> None:
    """Passes share batches and cached keys, and a state goes from one text into another."""
    longest = max(len(reading.ids) for question in questions for reading in question.readings())
    for switch in frequency_switches(model.trunk):
        if min(map(len, texts)) <= switch < longest:
            raise LayerprobeError(
                f"{model.name} encodes positions in another way in texts of over {switch:,} tokens, and these "
                "pairs lie on both sides of that length. Patch the shorter and the longer ones apart."
            )


def _question(model: TextModel, ids: list[int], own: Side, other: Side, origin: str) -> Question:
    answers = [continuation_ids(model, ids, side.continuation) for side in (own, other)]
    if answers[OWN] == answers[OTHER]:
        raise LayerprobeError(
            f"{origin}: the continuation is the same on both sides to {model.name}, whose tokenizer does not "
            f"tell {own.continuation!r} from {other.continuation!r}. Choose continuations that it can."
        )
    if not answers[OWN]:
        raise LayerprobeError(f"{origin}: the tokenizer makes no token of {own.continuation!r}.")
    length = len(ids) + max(map(len, answers))
    if model.max_tokens and length - 1 > model.max_tokens:
        raise LayerprobeError(
            f"{origin}: with its continuation the text has {length:,} tokens, and {model.name} reads "
            f"{model.max_tokens:,}. Shorten or remove the pair."
        )
    return Question.of(ids, *answers)


def _region_ends(tokens: Tokens, side: Side, origin: str) -> list[int]:
    starts, stops = np.array(tokens.offsets).reshape(-1, 2).T
    ends = []
    for span, text in zip(side.regions, side.region_texts, strict=True):
        if span is None:
            ends.append(EMPTY)
            continue
        inside = np.flatnonzero((starts < span[1]) & (stops > span[0]))
        if not len(inside) or tokens.text[span[1] : stops[inside[-1]]].strip():
            raise LayerprobeError(
                f"{origin}: the regions do not align with the tokens, none of which ends where {text!r} does. "
                "Join it to the next region, on both sides."
            )
        ends.append(int(inside[-1]))
    return ends
