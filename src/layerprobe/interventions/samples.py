"""Seeded samples of a run's texts, with the pieces of their labelled rows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.models.alignment import Encoding
from layerprobe.models.pretrained import Pretrained
from layerprobe.passage import Passage
from layerprobe.results.provenance import WHOLE_INPUTS

_MASKED_SHARE = 0.15
# What an image or a clip counts as. Its positions would spend either budget on a handful of files.
_WORDS_IN_A_FILE = 50
_TOKENS_IN_A_FILE = 10


class Piece(NamedTuple):
    position: int
    row: int
    pooled: bool  # whether the run's rule reads it


@dataclass(frozen=True)
class LabelledText:
    ids: list[int]
    own: range  # the positions that hold the text, or a conversation's pooled turn
    words: int
    pieces: list[Piece]
    hidden: tuple[tuple[int, int], ...] = ()  # the position and true id of each masked token
    is_file: bool = False

    @property
    def row(self) -> int:
        """Any one of its rows: they share a group and a split."""
        return self.pieces[0].row

    @property
    def measured_tokens(self) -> int:
        """What it counts as toward --measure-tokens."""
        return _TOKENS_IN_A_FILE if self.is_file else len(self.hidden or self.own)


def unseen_rows(targets: Targets, split: str) -> np.ndarray:
    """Those of a split, without any that is held out and also in train."""
    rows = targets.rows_of(split)
    return rows if split == "train" else rows[~targets.in_train[rows]]


def labelled_texts(
    model: Pretrained, targets: Targets, encoding: Encoding, rows: np.ndarray, source: np.random.Generator
) -> Iterator[LabelledText]:
    """The texts that hold these rows, in a random order. Those read through windows are left out."""
    places = targets.span_owners()[targets.spans[rows, 0]].tolist()
    spans_of = defaultdict(list)
    for row, (passage, span) in zip(rows.tolist(), places, strict=True):
        spans_of[passage].append((row, span))
    for index in source.permutation(list(spans_of)).tolist():
        encoded, passage = encoding.passages[index], targets.passages[index]
        if model.max_tokens and len(encoded.ids) > model.max_tokens:
            continue
        # A bidirectional model keeps what it knows of a sentence in [CLS] too, and a classifier reads it there.
        summary = [0] if reads_cls(model, targets) and encoded.lead else []
        pieces = []
        for row, span in spans_of[index]:
            pooled = set(encoded.pooled[span])
            # Hundreds of patches would drown CLS, so a run that reads it alone is fitted on it alone.
            read = encoded.pooled[span] if passage.file else encoded.pieces[span]
            pieces += [Piece(position, row, position in pooled) for position in dict.fromkeys(summary + read)]
        own = (
            encoded.own_pieces if passage.messages else range(encoded.lead, len(encoded.ids) - encoded.trail)
        )
        words, is_file = _words_in(passage, targets.unit), passage.file is not None
        yield LabelledText(encoded.ids, range(own[0], own[-1] + 1), words, pieces, is_file=is_file)


def _words_in(passage: Passage, unit: str) -> int:
    if passage.file:
        return _WORDS_IN_A_FILE
    return len(passage.spans) if unit == "word" else len(passage.text.split())


def reads_cls(model: Pretrained, targets: Targets) -> bool:
    return targets.unit in WHOLE_INPUTS and not model.sites.causal


def masked(text: LabelledText, mask_id: int, source: np.random.Generator) -> LabelledText:
    """With 15% of its tokens masked, as in training."""
    positions = sorted(
        source.choice(text.own, max(1, round(_MASKED_SHARE * len(text.own))), replace=False).tolist()
    )
    ids = [mask_id if position in positions else token for position, token in enumerate(text.ids)]
    return replace(text, ids=ids, hidden=tuple((position, text.ids[position]) for position in positions))


def within(budget: int, sized: Iterator[tuple[LabelledText, int]]) -> list[LabelledText]:
    """The first texts whose sizes fit the budget; at least one."""
    texts: list[LabelledText] = []
    for text, size in sized:
        if (budget := budget - size) < 0 and texts:
            break
        texts.append(text)
    if not texts:
        raise LayerprobeError("No text is left to work on: each is too long for one pass, or also in train.")
    return texts
