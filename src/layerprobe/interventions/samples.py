"""Seeded samples of a run's texts, with the pieces of their labelled rows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.models.alignment import Encoding
from layerprobe.models.batches import padded_batches
from layerprobe.models.fast.resuming import Resumable, can_skip_blocks
from layerprobe.models.live import Shift
from layerprobe.models.model import Model
from layerprobe.models.runner import default_batch_tokens, pad_id

_OUTLIER_FACTOR = 5
_MASKED_SHARE = 0.15


@dataclass(frozen=True)
class LabelledText:
    ids: list[int]
    own: range  # the positions that hold the text, or a conversation's pooled turn
    words: int
    pieces: list[tuple[int, int, bool]]  # position, row, and whether the run's rule pools it
    hidden: tuple[tuple[int, int], ...] = ()  # the position and true id of each masked token

    @property
    def row(self) -> int:
        """Any one of its rows: they share a group and a split."""
        return self.pieces[0][1]


def labelled_texts(
    model: Model, targets: Targets, encoding: Encoding, rows: np.ndarray, source: np.random.Generator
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
        pieces = [
            (position, row, position in pooled)
            for row, span in spans_of[index]
            for pooled in [set(encoded.pooled[span])]
            for position in summary + encoded.pieces[span]
        ]
        own = (
            encoded.own_pieces if passage.messages else range(encoded.lead, len(encoded.ids) - encoded.trail)
        )
        words = len(passage.spans) if targets.unit == "word" else len(passage.text.split())
        yield LabelledText(encoded.ids, range(own[0], own[-1] + 1), words, pieces)


def reads_cls(model: Model, targets: Targets) -> bool:
    return targets.unit == "sentence" and not model.sites.causal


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


class Walk:
    """Carries texts up through the layers, holding only the current one."""

    def __init__(self, model: Model, texts: list[LabelledText]) -> None:
        sequences, skip = [text.ids for text in texts], can_skip_blocks(model)
        self._passes, self._tokens, pieces = [], [], []
        for batch in padded_batches(
            sequences, list(range(len(texts))), default_batch_tokens(model), pad_id(model)
        ):
            self._passes.append(Resumable(model, batch.inputs(model.device, model.trunk.dtype), skip))
            own = [
                (place, texts[member].pieces)
                for member, place in zip(batch.members, batch.places, strict=True)
            ]
            self._tokens.append(torch.tensor([place[piece[0]] for place, some in own for piece in some]))
            pieces += [piece for _, some in own for piece in some]
        positions, self.rows, pooled = np.array(pieces).T  # each [pieces]
        self.pooled, self._is_sink = pooled.astype(bool), (positions == 0) & model.sites.causal
        self._device = model.device
        self._layer: int | None = None
        self._states: list[Tensor] = [torch.zeros(0)] * len(self._passes)

    def rise_to(self, layer: int) -> Tensor:
        """Float32 [pieces, width] at a layer above the current one."""
        for index, batch in enumerate(self._passes):
            known = None if self._layer is None else (self._layer, self._states[index].to(self._device))
            self._states[index] = batch.states_at(layer, known).cpu()
        self._layer = layer
        pairs = zip(self._states, self._tokens, strict=True)
        return torch.cat([states.flatten(0, 1)[tokens].float() for states, tokens in pairs])

    def usual(self, states: Tensor, norm_limit: float) -> np.ndarray:
        """[pieces] False for a causal model's first token, and for any other of outlying norm."""
        return (states.norm(dim=1) <= norm_limit).numpy() & ~self._is_sink

    def edit(self, shift: Shift) -> None:
        """Change the labelled pieces at the current layer, for the layers above to see."""
        sinks = np.split(self._is_sink, np.cumsum([len(tokens) for tokens in self._tokens])[:-1])
        for index, (tokens, is_sink) in enumerate(zip(self._tokens, sinks, strict=True)):
            states, chosen = self._states[index].flatten(0, 1).clone(), tokens[~is_sink].unique()
            states[chosen] += shift(states[chosen].float()).to(states.dtype)
            self._states[index] = states.view_as(self._states[index])

    def pool(self, states: Tensor, usual: np.ndarray, rule: str) -> tuple[np.ndarray, Tensor]:
        """The rows that have a usual piece, and their states [rows, width] as the run's probe reads them."""
        used = self.pooled & usual
        rows, slots = np.unique(self.rows[used], return_inverse=True)
        index = torch.from_numpy(slots)[:, None].expand(-1, states.shape[1])
        empty = states.new_zeros(len(rows), states.shape[1])
        return rows, empty.scatter_reduce_(
            0, index, states[used], "amax" if rule == "max" else "mean", include_self=False
        )


def norm_limit(states: Tensor) -> float:
    """States longer than this are outliers."""
    return _OUTLIER_FACTOR * float(states.norm(dim=1).median())
