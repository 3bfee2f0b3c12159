"""Text to token ids with character offsets: special tokens, BOS and chat templates."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from layerprobe.errors import LayerprobeError
from layerprobe.models.chat import render, special_tokens
from layerprobe.models.model import Model
from layerprobe.passage import Passage, Span

_TEXTS_PER_CALL = 2000


@dataclass(slots=True)
class Tokens:
    text: str  # as the model sees it; for a conversation, the rendered template
    ids: list[int]
    offsets: list[Span]
    lead: int  # special tokens before the text
    trail: int  # and after it
    shift: int = 0  # add to an offset in the passage's text to get one in `text`
    has_bos: bool = False  # whoever put it first: the tokenizer, the template or `tokenize`
    whole_turn: Span | None = None  # in `text`, for a passage that is one whole turn of a conversation
    omitted: tuple[str, ...] = ()  # what the chat template left out, such as "reasoning"

    def locate(self, span: Span) -> Span:
        """Where a span of the passage is in `text`. A template may write a whole turn in its own way."""
        return self.whole_turn or (span[0] + self.shift, span[1] + self.shift)


def tokenize(
    model: Model, passages: Sequence[Passage], *, bos: bool, invite_reply: bool = False
) -> Iterator[Tokens]:
    """Encode each passage once, as natural text. Special-token text that a user wrote stays text."""
    vocabulary = len(model.trunk.get_input_embeddings().weight)
    bos_id = model.tokenizer.bos_token_id
    wants_bos = bos and model.sites.causal and bos_id is not None
    for start in range(0, len(passages), _TEXTS_PER_CALL):
        chunk = passages[start : start + _TEXTS_PER_CALL]
        for passage, tokens in zip(chunk, _plain(model, chunk), strict=True):
            if passage.messages:
                tokens = _conversation(model, passage, invite_reply)
            tokens.has_bos = tokens.ids[:1] == [bos_id] and bool(tokens.lead or passage.messages)
            if wants_bos and not tokens.has_bos:
                tokens.ids.insert(0, bos_id)
                tokens.offsets.insert(0, (0, 0))
                tokens.lead += 1
                tokens.has_bos = True
            if max(tokens.ids, default=0) >= vocabulary:
                raise LayerprobeError(
                    f"{passage.origin}: the tokenizer gives id {max(tokens.ids)}, but the model has only "
                    f"{vocabulary} embeddings. They do not belong together."
                )
            yield tokens


def omission_warnings(conversations: Mapping[str, int]) -> list[str]:
    """Say what the model never sees, given how many conversations lose each of `Tokens.omitted`."""
    return [
        f"The chat template leaves out {what}, so the model does not see all of {count:,} "
        f"{'conversation' if count == 1 else 'conversations'}."
        for what, count in conversations.items()
    ]


def _plain(model: Model, passages: Sequence[Passage]) -> Iterator[Tokens]:
    encoded = model.tokenizer(
        [passage.text for passage in passages],
        return_offsets_mapping=True,
        return_special_tokens_mask=True,
        split_special_tokens=True,
        padding=False,
        truncation=False,
        verbose=False,
    )
    specials = set(model.tokenizer.all_special_ids) - {model.tokenizer.unk_token_id}
    columns = (encoded[name] for name in ("input_ids", "offset_mapping", "special_tokens_mask"))
    for passage, ids, offsets, added in zip(passages, *columns, strict=True):
        lead, trail = (added.index(0), added[::-1].index(0)) if 0 in added else (len(ids), 0)
        tokens = Tokens(passage.text, ids, offsets, lead, trail)
        for position in reversed(range(lead, len(ids) - trail)):
            if ids[position] in specials:
                _spell_out(model, tokens, position)
        yield tokens


def _spell_out(model: Model, tokens: Tokens, position: int) -> None:
    """A SentencePiece vocabulary holds `</s>` as a piece, and matches it even in text that is only text."""
    start, end = tokens.offsets[position]
    if tokens.text[start:end] == model.tokenizer.convert_ids_to_tokens(tokens.ids[position]):
        tokens.ids[position : position + 1] = model.tokenizer.convert_tokens_to_ids(
            list(tokens.text[start:end])
        )
        tokens.offsets[position : position + 1] = [(place, place + 1) for place in range(start, end)]


def _conversation(model: Model, passage: Passage, invite_reply: bool) -> Tokens:
    tokenizer = model.tokenizer
    rendering = render(model, passage, invite_reply=invite_reply)
    rendered = rendering.text
    # Only a turn that quotes a special token is encoded apart from the template around it.
    specials = special_tokens(tokenizer)
    quoting = [
        turn for turn in rendering.written if any(special in rendered[slice(*turn)] for special in specials)
    ]
    ids: list[int] = []
    offsets: list[Span] = []
    for start, end in pairwise([0, *(edge for turn in quoting for edge in turn), len(rendered)]):
        part = tokenizer(
            rendered[start:end],
            add_special_tokens=False,
            split_special_tokens=(start, end) in quoting,
            return_offsets_mapping=True,
            verbose=False,
        )
        ids += part["input_ids"]
        offsets += [(start + first, start + last) for first, last in part["offset_mapping"]]
    stripped_margin = len(passage.text) - len(passage.text.lstrip())
    is_whole = passage.spans == ((0, len(passage.text)),)
    return Tokens(
        rendered,
        ids,
        offsets,
        lead=0,
        trail=0,
        shift=rendering.pooled[0] - stripped_margin,
        whole_turn=rendering.pooled if is_whole else None,
        omitted=rendering.omitted,
    )


def continuation_ids(model: Model, before: list[int], text: str) -> list[int]:
    """The tokens of `text` as they would follow `before`. Alone, SentencePiece would add a space to it."""
    tokenizer = model.tokenizer
    context = tokenizer.decode(before[-4:])
    start, whole, alone = tokenizer([context, context + text, text], add_special_tokens=False)["input_ids"]
    return whole[len(start) :] if whole[: len(start)] == start else alone
