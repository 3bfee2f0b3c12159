"""Filling the store with the states of some passages, and nothing that it already has."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import xxhash
from filelock import FileLock

from layerprobe.activations.pooling import pooled_states
from layerprobe.activations.shards import Shards
from layerprobe.activations.store import Lease
from layerprobe.errors import LayerprobeError
from layerprobe.models.alignment import Encoded, Encoding
from layerprobe.models.model import Model
from layerprobe.models.runner import Runner

_LAYOUT = 2  # raise when the files or the values in them would change
_SHARD_TOKENS = 12_000  # what an interruption can lose
_SHARD_BYTES = 400e6  # a shard's layers are held in memory together
_LEAST_SHARD_ROWS = 2048
_WRITERS = 4  # copying into the file cache keeps a core busy


@dataclass(frozen=True)
class ShardJob:
    """The missing layers of one shard: the unit of resuming, and of sharing work out."""

    shards: Shards
    shard: int
    layers: tuple[int, ...]
    passages: list[Encoded]
    rule: str

    @property
    def tokens(self) -> int:
        return sum(len(passage.ids) for passage in self.passages)

    def run(self, runner: Runner, advance: Callable[[float], None] = lambda _: None) -> None:
        with FileLock(self.shards.lock_path(self.shard)):
            layers = [layer for layer in self.layers if not self.shards.is_sound(self.shard, layer)]
            if not layers:  # another process got here first
                advance(self.tokens)
                return
            pooled = pooled_states(runner, self.passages, self.rule, layers, advance)
            for layer, states in pooled.items():
                check_range(states, layer, runner.model, self.shards.dtype)
            with ThreadPoolExecutor(_WRITERS) as writers:
                list(writers.map(partial(self.shards.write, self.shard), pooled, pooled.values()))


@dataclass(frozen=True)
class Plan:
    """Where each span's state lives in the store."""

    key: str
    members: list[list[int]]  # the passages of each shard
    sizes: tuple[int, ...]
    rows: np.ndarray  # [spans] its row, counted through the shards; -1 for a span without pieces


def plan_extraction(model: Model, encoding: Encoding, store_dtype: str) -> Plan:
    """Shards depend only on the content, so every process and every later run agrees on them."""
    passages = encoding.passages
    key = xxhash.xxh3_128(
        repr((_LAYOUT, model.computation, model.max_tokens, encoding.rule, store_dtype)).encode()
    )
    for passage in passages:
        key.update(repr((passage.ids, passage.lead, passage.trail, passage.pooled)).encode())
    counts = [sum(map(bool, passage.pooled)) for passage in passages]
    # Neighbours share prefixes in a causal model, and a length otherwise.
    order = sorted(
        (index for index, count in enumerate(counts) if count),
        key=lambda index: (0 if model.sites.causal else -len(passages[index].ids), passages[index].ids),
    )
    most_rows = max(_LEAST_SHARD_ROWS, _SHARD_BYTES / (4 * sum(model.sites.widths)))
    members: list[list[int]] = []
    sizes: list[int] = []
    first_rows = np.zeros(len(passages), dtype=np.int64)
    tokens = total = 0
    for index in order:
        if not members or tokens >= _SHARD_TOKENS or sizes[-1] >= most_rows:
            members.append([])
            sizes.append(0)
            tokens = 0
        members[-1].append(index)
        sizes[-1] += counts[index]
        tokens += len(passages[index].ids)
        first_rows[index], total = total, total + counts[index]
    key.update(repr(sizes).encode())
    rows = np.full(len(encoding.cut), -1)
    within = np.arange(total) - np.repeat(np.cumsum(counts) - counts, counts)
    rows[encoding.piece_counts > 0] = np.repeat(first_rows, counts) + within
    return Plan(key.hexdigest(), members, tuple(sizes), rows)


def missing_work(plan: Plan, shards: Shards, encoding: Encoding, layers: Sequence[int]) -> list[ShardJob]:
    """The shards that are absent or damaged."""
    jobs = []
    for shard, members in enumerate(plan.members):
        if missing := tuple(layer for layer in layers if not shards.is_sound(shard, layer)):
            jobs.append(
                ShardJob(shards, shard, missing, [encoding.passages[i] for i in members], encoding.rule)
            )
    return jobs


def open_entry(plan: Plan, model: Model, data_name: str, store_dtype: str) -> tuple[Lease, Shards]:
    lease = Lease(plan.key, model.name, data_name)
    return lease, Shards(lease.folder, plan.sizes, model.sites.widths, store_dtype)


def check_range(states: torch.Tensor, layer: int, model: Model, store_dtype: str) -> None:
    """Refuse states that are not finite, or would not be once stored."""
    largest = float(torch.stack(states.aminmax()).abs().max())
    if not np.isfinite(largest):
        fix = "Check its weights." if model.dtype == "float32" else "Try --dtype float32."
        raise LayerprobeError(
            f"{model.name} gives non-finite states (NaN or infinity) at layer {layer}. {fix}"
        )
    if largest > torch.finfo(getattr(torch, store_dtype)).max:
        raise LayerprobeError(
            f"States at layer {layer} reach {largest:,.0f}, which overflows {store_dtype}. "
            "Use --store-dtype bfloat16 or float32."
        )
