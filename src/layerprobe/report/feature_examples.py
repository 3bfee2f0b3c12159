"""The rows on which each feature of a sparse probe is strongest, cut to a line each."""

from typing import NamedTuple

from layerprobe.report import sites, wording
from layerprobe.results.layers import Activation
from layerprobe.results.result import Result
from layerprobe.site import Site

_CONTEXT, _LONGEST_ROW = 50, 240  # characters
_MOST_SITES = 12


class Excerpt(NamedTuple):
    value: float
    label: str
    before: str
    row: str
    after: str
    direction: str


def feature_examples(result: Result) -> dict[Site, dict[int, list[Excerpt]]]:
    """By site, the best on dev first, and then by feature."""
    entries = sites.ranked(result, (entry for entry in result.layers if entry.feature_examples))
    return {
        entry.place: {found.feature: list(map(_excerpt, found.strongest)) for found in entry.feature_examples}
        for entry in entries[:_MOST_SITES]
    }


def _excerpt(activation: Activation) -> Excerpt:
    text, start, end = activation.text, activation.start, activation.end
    before, row, after = text[:start], text[start:end], text[end:]
    if len(before) > _CONTEXT:
        before = f"…{before[-_CONTEXT:]}"
    if len(after) > _CONTEXT:
        after = f"{after[:_CONTEXT]}…"
    if len(row) > _LONGEST_ROW:
        row = f"{row[: _LONGEST_ROW // 2]} … {row[-_LONGEST_ROW // 2 :]}"
    return Excerpt(activation.value, activation.label, before, row, after, wording.direction([text]))
