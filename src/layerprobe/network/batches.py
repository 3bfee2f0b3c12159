"""Laying token sequences out as forward passes, with as few wasted positions as possible."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerprobe.devices import sent
from layerprobe.media.file import MediaFile
from layerprobe.site import Site

PACKED_ROW = 128  # attention over a packed row costs the square of this
_LOOKAHEAD = 48
_PADDING_SHARE = 0.1
_ID_DIGITS = 15  # of a digest, so that an id fits in 64 bits


@dataclass(frozen=True, eq=False)
class Batch:
    """One forward pass."""

    members: list[int]  # which sequences it holds
    places: list[np.ndarray]  # for each member, its tokens' indices in the flattened [rows * length] grid
    ids: Tensor  # [rows, length]
    visible: Tensor  # [rows, length] real tokens; when packed, [rows, 1, length, length] who sees whom
    positions: Tensor | None = None  # [rows, length], only when packed

    def inputs(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """Keyword arguments for a transformers model."""
        ids, visible = sent(self.ids, device), sent(self.visible, device)
        if self.positions is None:
            return {"input_ids": ids, "attention_mask": visible.long()}
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
        return {"input_ids": ids, "attention_mask": mask, "position_ids": sent(self.positions, device)}


class FileIds(list[int]):
    """One id for each real position of a file. They come from its content, so the store tells files apart."""

    def __init__(self, file: MediaFile, length: int) -> None:
        super().__init__([int(file.digest[:_ID_DIGITS], 16)] * length)
        self.file = file

    def __repr__(self) -> str:
        return f"{self.file.digest} x {len(self)}"


@dataclass(frozen=True, eq=False)
class FileBatch(Batch):
    files: tuple[MediaFile, ...] = field(kw_only=True)  # one for each row


def file_batch(sequences: Sequence[FileIds], members: list[int], positions: int) -> FileBatch:
    own = [sequences[member] for member in members]
    real = torch.arange(positions) < torch.tensor([len(ids) for ids in own])[:, None]
    return FileBatch(
        members=members,
        places=[row * positions + np.arange(len(ids)) for row, ids in enumerate(own)],
        ids=real * torch.tensor([ids[0] for ids in own])[:, None],
        visible=real,
        files=tuple(ids.file for ids in own),
    )


def padded_batch(sequences: Sequence[list[int]], members: list[int], pad_id: int) -> Batch:
    """Pads on the right, where padding cannot shift any position."""
    lengths = np.array([len(sequences[member]) for member in members])
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(real.shape, pad_id, dtype=np.int64)
    ids[real] = np.concatenate([sequences[member] for member in members])
    places = [row * real.shape[1] + np.arange(length) for row, length in enumerate(lengths)]
    return Batch(members, places, torch.from_numpy(ids), torch.from_numpy(real))


def padded_batches(
    sequences: Sequence[list[int]], members: list[int], batch_tokens: int, pad_id: int, may_pad: bool = True
) -> Iterator[Batch]:
    """Longest first, so that running out of memory happens at once."""

    def has_room(batch: list[int], member: int) -> bool:
        width, length = len(sequences[batch[0]]), len(sequences[member])
        if length < width and not may_pad:
            return False
        is_wasteful = length < (1 - _PADDING_SHARE) * width
        return (len(batch) + 1) * width <= (batch_tokens // 3 if is_wasteful else batch_tokens)

    batch: list[int] = []
    for member in sorted(members, key=lambda member: -len(sequences[member])):
        if batch and not has_room(batch, member):
            yield padded_batch(sequences, batch, pad_id)
            batch = []
        batch.append(member)
    if batch:
        yield padded_batch(sequences, batch, pad_id)


def is_block_sparse(trunk: Any) -> bool:
    """BigBird's attention, in which the length of a batch decides who sees whom."""
    return getattr(trunk.config, "attention_type", None) == "block_sparse"


@contextmanager
def hiding_inner_padding(
    trunk: Any, visitors: Mapping[Site, Callable[[Tensor], Tensor | None]]
) -> Iterator[dict[Site, Callable[[Tensor], Tensor | None]]]:
    """The visitors, shown only the positions that the trunk was given, and not those that it adds after them."""
    length = 0

    def measure(_: Any, args: tuple, kwargs: dict) -> None:
        nonlocal length
        given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        length = next(tensor for tensor in given if tensor is not None).shape[1]
        if is_block_sparse(trunk):  # left to itself, it gives up sparse attention for good at one short text
            is_long = length > (5 + 2 * trunk.config.num_random_blocks) * trunk.config.block_size
            trunk.set_attention_type("block_sparse" if is_long else "original_full")

    def visit(visitor: Callable[[Tensor], Tensor | None], states: Tensor) -> Tensor | None:
        edited = visitor(states[:, :length])
        return None if edited is None else torch.cat([edited, states[:, length:]], dim=1)

    with trunk.register_forward_pre_hook(measure, with_kwargs=True):
        yield {site: partial(visit, visitor) for site, visitor in visitors.items()}


class _Trie:
    """One packed row. In a causal model, texts that begin alike share those tokens' states."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[int, int], int] = {}  # (parent, token) -> place in the row
        self.paths: dict[int, list[int]] = {}

    def add_if_room(self, member: int, ids: list[int]) -> bool:
        path, parent = [], -1
        for token in ids:
            if (parent, token) not in self.nodes:
                break
            parent = self.nodes[parent, token]
            path.append(parent)
        if len(self.nodes) + len(ids) - len(path) > PACKED_ROW:
            return False
        for token in ids[len(path) :]:
            parent = self.nodes.setdefault((parent, token), len(self.nodes))
            path.append(parent)
        self.paths[member] = path
        return True


def packed_batches(
    sequences: Sequence[list[int]], members: list[int], batch_tokens: int, pad_id: int
) -> Iterator[Batch]:
    """Many short sequences to a row, each attending only to its own prefix. For causal models."""
    waiting = sorted(members, key=sequences.__getitem__, reverse=True)
    rows: list[_Trie] = []
    while waiting:
        row = _Trie()
        index, misses = len(waiting) - 1, 0
        while index >= 0 and misses < _LOOKAHEAD:
            if row.add_if_room(waiting[index], sequences[waiting[index]]):
                del waiting[index]
            else:
                misses += 1
            index -= 1
        rows.append(row)
        if not waiting or (len(rows) + 1) * PACKED_ROW > batch_tokens:
            yield _laid_out(rows, pad_id)
            rows = []


def packed_batch(sequences: Sequence[list[int]], rows: list[list[int]], pad_id: int) -> Batch:
    """Each row holds the members listed for it, in that order."""
    tries = [_Trie() for _ in rows]
    for trie, members in zip(tries, rows, strict=True):
        for member in members:
            if not trie.add_if_room(member, sequences[member]):
                raise ValueError(f"sequences {members} do not fit in one row")
    return _laid_out(tries, pad_id)


def _laid_out(rows: list[_Trie], pad_id: int) -> Batch:
    length = max(len(row.nodes) for row in rows)
    ids = np.full((len(rows), length), pad_id, dtype=np.int64)
    positions = np.zeros_like(ids)
    visible = np.tile(np.eye(length, dtype=bool), (len(rows), 1, 1))
    for index, row in enumerate(rows):
        for (parent, token), place in row.nodes.items():
            ids[index, place] = token
            if parent >= 0:
                positions[index, place] = positions[index, parent] + 1
                visible[index, place] |= visible[index, parent]
    return Batch(
        members=[member for row in rows for member in row.paths],
        places=[
            index * length + np.array(path) for index, row in enumerate(rows) for path in row.paths.values()
        ],
        ids=torch.from_numpy(ids),
        visible=torch.from_numpy(visible[:, None]),
        positions=torch.from_numpy(positions),
    )
