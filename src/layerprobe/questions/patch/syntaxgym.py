"""A SyntaxGym suite as counterfactual pairs.

A suite predicts that some region is less surprising in one condition than in another. Two such predictions
make a pair when they favour different continuations after different contexts, each over the other's.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, zip_longest
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from layerprobe.data.counterfactuals import Counterfactual, Side
from layerprobe.data.readers.table import ReadingLog
from layerprobe.errors import LayerprobeError
from layerprobe.seeds import generator

DEFAULT_PAIRS = 200

_COMPARISON = re.compile(r"[\[(]*\((\d+);%([^%]+)%\)([<>])\((\d+);%([^%]+)%\)[\])]*")
_CLOSING_PUNCTUATION = tuple(".,;:!?")


class _Region(BaseModel):
    region_number: int
    content: str


class _Condition(BaseModel):
    condition_name: str
    regions: list[_Region]


class _Item(BaseModel):
    item_number: int
    conditions: list[_Condition]


class _Suite(BaseModel):
    predictions: list[dict[str, Any]]
    items: list[_Item]


class _Place(NamedTuple):
    condition: str
    region: int


class _Prediction(NamedTuple):
    likelier: _Place
    rarer: _Place


class _Reading(NamedTuple):
    """A region's words, and the text before them."""

    context: str
    continuation: str


@dataclass(frozen=True)
class _Contrast:
    """One item's two contexts. Its cue is the first region in which they differ."""

    item: int
    cue_position: int
    cues: tuple[str, str]
    continuations: tuple[str, str]
    frames: tuple[tuple[str, ...], ...]  # the regions of each distinct context, with the cue's left blank


def is_suite(value: Any) -> bool:
    items = value.get("items") if isinstance(value, Mapping) else None
    return isinstance(items, list) and any(isinstance(i, Mapping) and "conditions" in i for i in items)


def suite_pairs(
    stored: Mapping[str, Any], name: str, limit: int | None, seed: int, reading_log: ReadingLog
) -> tuple[list[Counterfactual], str]:
    """The pairs, and what their groups are."""
    suite = _validated(stored, name)
    contrasts = _contrasts(suite, name, reading_log)
    if any(len(contrast.frames) > 1 for contrast in contrasts):
        reading_log.note(
            name, "the conditions differ in several regions. Only the first differs within a pair."
        )
    # A cue that most items share is a function word, and then the item's other words belong together.
    is_lexical = 2 * len({contrast.cues for contrast in contrasts}) > len(contrasts)
    if is_lexical:
        reading_log.note(name, "each item's differing words were also set in the other items' contexts.")
    by_item = [_pairs_of(contrast, contrasts, is_lexical, name, seed) for contrast in contrasts]
    in_turn = (pair for turn in zip_longest(*by_item) for pair in turn if pair)
    pairs = list(islice(_without_repeats(in_turn), limit or DEFAULT_PAIRS))
    return pairs, "lexical item" if is_lexical else "item"


def _validated(stored: Mapping[str, Any], name: str) -> _Suite:
    try:
        return _Suite.model_validate(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise LayerprobeError(f"{name} is not a whole SyntaxGym suite: {place}: {problem['msg']}.") from None


def _predictions(suite: _Suite) -> Iterator[_Prediction]:
    """Those that compare just two surprisals."""
    for prediction in suite.predictions:
        for clause in "".join(str(prediction.get("formula", "")).split()).split("&"):
            if found := _COMPARISON.fullmatch(clause):
                left, right = _Place(found[2], int(found[1])), _Place(found[5], int(found[4]))
                yield _Prediction(left, right) if found[3] == "<" else _Prediction(right, left)


def _contrasts(suite: _Suite, name: str, reading_log: ReadingLog) -> list[_Contrast]:
    """By the two predictions that make a pair of most items, so that every base is of one condition."""
    candidates = (
        [contrast for item in suite.items if (contrast := _contrast(item, *two))]
        for two in combinations(_predictions(suite), 2)
    )
    contrasts = max(candidates, key=len, default=[])
    if not contrasts:
        raise LayerprobeError(
            f"{name} cannot be made into pairs: no two of its predictions favour different continuations "
            "after different contexts. Write rows of base, source, base_next and source_next from it, with a "
            "continuation of your own for each side."
        )
    if unpaired := len(suite.items) - len(contrasts):
        reading_log.dropped["items whose conditions make no pair"] += unpaired
    return contrasts


def _contrast(item: _Item, first: _Prediction, second: _Prediction) -> _Contrast | None:
    conditions = {
        condition.condition_name: {r.region_number: r.content.strip() for r in condition.regions}
        for condition in item.conditions
    }
    places = (first.likelier, second.likelier, first.rarer, second.rarer)
    if not all(conditions.get(place.condition, {}).get(place.region) for place in places):
        return None

    def before(place: _Place) -> list[str]:
        return [text for number, text in sorted(conditions[place.condition].items()) if number < place.region]

    base, source, *rarer = (
        _Reading(" ".join(filter(None, before(place))), conditions[place.condition][place.region])
        for place in places
    )
    crossed = {_Reading(base.context, source.continuation), _Reading(source.context, base.continuation)}
    continuations = _until_they_differ(base.continuation, source.continuation)
    if base.context == source.context or continuations is None or set(rarer) != crossed:
        return None
    regions = list(zip_longest(before(first.likelier), before(second.likelier), fillvalue=""))
    cue = next(position for position, (one, other) in enumerate(regions) if one != other)
    frames = ((*context[:cue], "", *context[cue + 1 :]) for context in zip(*regions, strict=True))
    return _Contrast(item.item_number, cue, regions[cue], continuations, tuple(dict.fromkeys(frames)))


def _until_they_differ(one: str, other: str) -> tuple[str, str] | None:
    """Each up to the first word that tells them apart, after which their lengths would decide the odds."""
    words = one.split(), other.split()
    differing = [count for count, (a, b) in enumerate(zip(*words, strict=False), 1) if a != b]
    if not differing:
        return None
    one, other = (" ".join(some[: differing[0]]) for some in words)
    return _spaced(one), _spaced(other)


def _spaced(continuation: str) -> str:
    return continuation if continuation.startswith(_CLOSING_PUNCTUATION) else f" {continuation}"


def _pairs_of(
    contrast: _Contrast, everyone: Sequence[_Contrast], recombine: bool, name: str, seed: int
) -> Iterator[Counterfactual]:
    """Its cues in its own frames, and then in those of other items."""
    frames = list(contrast.frames)
    if recombine:
        alike = (other for other in everyone if other.cue_position == contrast.cue_position)
        borrowed = [frame for other in alike for frame in other.frames if not set(contrast.cues) & set(frame)]
        frames += [borrowed[at] for at in generator(seed, "frames", contrast.item).permutation(len(borrowed))]
    group = " / ".join(contrast.cues) if recombine else str(contrast.item)
    at = contrast.cue_position
    for frame in frames:
        base, source = (
            Side.of_regions([*frame[:at], cue, *frame[at + 1 :]], continuation)
            for cue, continuation in zip(contrast.cues, contrast.continuations, strict=True)
        )
        yield Counterfactual(f"{name}, item {contrast.item}", base, source, group)


def _without_repeats(pairs: Iterator[Counterfactual]) -> Iterator[Counterfactual]:
    seen = set()
    for pair in pairs:
        if pair.sides not in seen:
            seen.add(pair.sides)
            yield pair
