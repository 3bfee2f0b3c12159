"""Minimal pairs as contests between their good and bad sides, for causal and masked models."""

from collections.abc import Sequence

from layerprobe.data.readers.minimal_pairs import MinimalPair
from layerprobe.errors import LayerprobeError
from layerprobe.interventions.margins import Contest, Scoring, continuing, shared_length
from layerprobe.interventions.trials import Trial
from layerprobe.models.heads import head_of
from layerprobe.models.model import Model
from layerprobe.models.tokens import Tokens, tokenize
from layerprobe.passage import Passage


def pair_contests(
    model: Model, pairs: Sequence[MinimalPair], positions: str, *, bos: bool, edits_cls: bool
) -> list[Contest]:
    """Each side is encoded whole, as natural text, and scored from where the two sides' tokens part."""
    head = head_of(model)
    if head == "task":
        raise LayerprobeError(f"`--on` scores words, and {model.name} is a classifier. Leave it out.")
    contests = []
    for pair in pairs:
        texts = pair.continued if head == "next_token" else pair.sentences
        good, bad = tokenize(model, [Passage(text, (), pair.origin) for text in texts], bos=bos)
        if good.ids == bad.ids:
            raise LayerprobeError(
                f"{pair.origin}: both sides become the same tokens in {model.name}. Mend or remove the pair."
            )
        if model.max_tokens and max(len(good.ids), len(bad.ids)) > model.max_tokens:
            raise LayerprobeError(f"{pair.origin} is longer than {model.name} allows. Shorten it.")
        if head == "next_token":
            contests.append(_causal_contest(pair, good, bad, positions))
        else:
            contests.append(
                _masked_contest(pair, good, bad, positions, model.tokenizer.mask_token_id, edits_cls)
            )
    return contests


def _causal_contest(pair: MinimalPair, good: Tokens, bad: Tokens, positions: str) -> Contest:
    sides = [tokens.ids[: len(tokens.ids) - tokens.trail] for tokens in (good, bad)]
    shared = _unscored_length(*sides)
    if not shared:
        raise LayerprobeError(
            f"{pair.origin}: the sides differ in their first token, which has no probability without a BOS "
            "token before it. Start both with the same word."
        )
    prompt = range(_prompt_length(pair, good, shared))
    edited = {"all": range(max(map(len, sides))), "prompt": prompt, "last": prompt[-1:]}[positions]
    favoured, other = ([continuing(ids[:shared], ids[shared:], list(edited))] for ids in sides)
    return Contest(favoured, other)


def _masked_contest(
    pair: MinimalPair, good: Tokens, bad: Tokens, positions: str, mask_id: int, edits_cls: bool
) -> Contest:
    """The differing tokens are masked, and then revealed from left to right, a pass for each."""
    before = _unscored_length(good.ids[: len(good.ids) - good.trail], bad.ids[: len(bad.ids) - bad.trail])
    after = _unscored_length(good.ids[before:][::-1], bad.ids[before:][::-1])
    prompt = range(good.lead, _prompt_length(pair, good, before))

    def scorings(tokens: Tokens) -> list[Scoring]:
        ids, end = tokens.ids, len(tokens.ids) - after
        own = range(0 if edits_cls else tokens.lead, len(ids) - tokens.trail)
        passes = []
        for position in range(before, end):
            edited = {"all": own, "prompt": prompt, "last": [position]}[positions]
            hidden = ids[:position] + [mask_id] * (end - position) + ids[end:]
            passes.append(Scoring(Trial(hidden, list(edited), [position]), [ids[position]]))
        return passes

    return Contest(scorings(good), scorings(bad))


def _unscored_length(first: list[int], second: list[int]) -> int:
    """How many tokens both begin with, leaving each at least one to be scored on."""
    return shared_length(first[:-1], second[:-1])


def _prompt_length(pair: MinimalPair, tokens: Tokens, shared: int) -> int:
    """The tokens of the pair's own prompt; without one, all that the sides share."""
    if not pair.prompt:
        return shared
    return sum(start < len(pair.prompt) and end <= len(pair.prompt) for start, end in tokens.offsets[:shared])
