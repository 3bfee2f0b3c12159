"""Reading somewhere other than at a row's own word: at its neighbours, or where it has been hidden."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerprobe.data.corpus import Corpus
from layerprobe.data.rows.rows import Rows, SomeRows
from layerprobe.data.words import split_words
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Passage, Span
from layerprobe.results.provenance import MEDIA

_NO_NEIGHBOUR = "too near its text's edge to have a word at every offset"


@dataclass(frozen=True)
class OffsetSpans:
    passages: tuple[Passage, ...]
    spans: Mapping[int, np.ndarray]  # offset -> [rows] indices into all the spans; -1 past the text's edge


def with_positions(rows: SomeRows, corpus: Corpus, offsets: Sequence[int], mask: bool) -> SomeRows:
    """Only rows that have every neighbour are kept, so that positions are compared on the same rows."""
    if not any(offsets) and not mask:
        return rows
    found = find_positions(rows, corpus, offsets, mask)
    neighbours = {offset: spans for offset, spans in found.spans.items() if offset}
    placed = replace(rows, passages=found.passages, spans=found.spans[0][:, None], neighbours=neighbours)
    return placed.without(np.min(list(found.spans.values()), axis=0) < 0, _NO_NEIGHBOUR)


def find_positions(rows: Rows, corpus: Corpus, offsets: Sequence[int], mask: bool) -> OffsetSpans:
    """With `mask`, each row gets a passage of its own, whose first span is the one to hide."""
    unit, passages, spans = rows.unit, rows.passages, rows.spans[:, 0]
    if unit in (*MEDIA, "position"):
        raise LayerprobeError(
            f"{'`--mask`' if mask else '`--offsets`'} is for words, and {unit}s have none. Leave it out."
        )
    if unit not in ("word", "span"):
        raise LayerprobeError(
            f"{'`--mask`' if mask else '`--offsets`'} needs rows that are words or spans, and each of these is a "
            f"{unit.replace('_', ' ')}. Name a target word with `--span`."
        )
    owners = rows.span_owners()[spans]
    wanted = [0, *(offset for offset in offsets if offset)]
    if unit == "word" and not mask:  # every word is a span already, so the stored states serve
        sizes = np.array([len(passage.spans) for passage in passages])[owners[:, 0]]
        inside = {offset: (owners[:, 1] + offset >= 0) & (owners[:, 1] + offset < sizes) for offset in wanted}
        return OffsetSpans(tuple(passages), {o: np.where(inside[o], spans + o, -1) for o in wanted})
    known_words = {text.text: text.words for text in corpus.texts if text.words}
    own_passages, places, count = [], np.full((len(wanted), len(spans)), -1), 0
    for row, (owner, place) in enumerate(owners.tolist()):
        passage = passages[owner]
        if unit == "word":
            before, after = passage.spans[:place], passage.spans[place + 1 :]
        else:
            words = known_words.get(passage.text) or split_words(passage.text)
            before, after = _words_around(passage.spans[place], words)
        around = dict(enumerate([*before, passage.spans[place], *after], start=-len(before)))
        present = [column for column, offset in enumerate(wanted) if offset in around]
        own_passages.append(replace(passage, spans=tuple(around[wanted[column]] for column in present)))
        places[present, row] = count + np.arange(len(present))
        count += len(present)
    return OffsetSpans(tuple(own_passages), dict(zip(wanted, places, strict=True)))


def _words_around(span: Span, words: Sequence[Span]) -> tuple[Sequence[Span], Sequence[Span]]:
    return [word for word in words if word[1] <= span[0]], [word for word in words if word[0] >= span[1]]
