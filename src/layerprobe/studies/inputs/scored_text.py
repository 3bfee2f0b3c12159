"""A text cut into pieces, each with its score."""

from collections.abc import Iterable

from layerprobe.models.tokens import Tokens
from layerprobe.passage import Span

ScoredText = list[tuple[str, float | None]]
"""The pieces add up to the whole text. Those that have no score have None."""


def scored_text(tokens: Tokens, scores: Iterable[tuple[int, float]], *, adding: bool = False) -> ScoredText:
    """`scores` holds token positions in rising order, each with its score.

    The bytes of one character share its offsets. It gets the last one's score, or with `adding` their sum.
    """
    by_end: dict[int, tuple[int, float]] = {}
    for position, score in scores:
        start, end = tokens.offsets[position]
        first, earlier = by_end.get(end, (start, 0.0))
        by_end[end] = first, score + earlier if adding else score
    return scored_spans(tokens.text, [((start, end), score) for end, (start, score) in by_end.items()])


def scored_spans(text: str, scores: Iterable[tuple[Span, float]]) -> ScoredText:
    """The spans are in rising order. Where two overlap, the first keeps the shared part."""
    pieces: ScoredText = []
    done = 0
    for (start, end), score in scores:
        pieces += [(text[done:start], None), (text[max(start, done) : end], score)]
        done = max(done, end)
    return [piece for piece in [*pieces, (text[done:], None)] if piece[0]]
