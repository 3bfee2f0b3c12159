"""Getting an encoding's states into the store, in this process or shard by shard on workers."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
import xxhash

from layerprobe.errors import LayerprobeError
from layerprobe.folders import file_lock, size_text
from layerprobe.media.file import Medium
from layerprobe.network.layout import label_of, whole_of
from layerprobe.network.loading.sources import load_network, untrained_network
from layerprobe.network.network import Network
from layerprobe.network.pretrained import Pretrained
from layerprobe.network.runner import Runner, fastest_runner
from layerprobe.network.text.alignment import Encoded, Encoding
from layerprobe.network.untrained import twin_computation, twin_name
from layerprobe.progress import log, progress
from layerprobe.settings.model import LoadSettings, ModelSettings
from layerprobe.site import Component, Site
from layerprobe.states.pooling import pooled_states
from layerprobe.states.store import Lease, make_room, store_folder
from layerprobe.states.stored import Shards, States
from layerprobe.workers import run_jobs

_LAYOUT = 2  # raise when the files or the values in them would change
_SHARD_TOKENS = 12_000  # what an interruption can lose
_SHARD_BYTES = 400e6  # a shard's sites are held in memory together
_LEAST_SHARD_ROWS = 2048
_FILE_THREADS = 4  # copying into the file cache, or checking a file, keeps a core busy


@dataclass(frozen=True)
class _Recipe:
    """How a worker gets the very model that the driver has."""

    name: str
    medium: Medium | None
    settings: LoadSettings
    untrained_seed: int | None
    computation: str


class Extraction:
    """The states that a study needs, and the part of them that the store lacks."""

    def __init__(
        self,
        model: Pretrained,
        encoding: Encoding,
        sites: Sequence[Site],
        settings: ModelSettings,
        data_name: str,
        untrained_seed: int | None = None,
    ) -> None:
        self._model, self._seed, self._settings = model, untrained_seed, settings
        # A twin is built only if some of its states are missing, and only while they are extracted.
        self._name = model.name if untrained_seed is None else twin_name(model, untrained_seed)
        self._computation = (
            model.computation if untrained_seed is None else twin_computation(model, untrained_seed)
        )
        wanted = tuple(dict.fromkeys(sites))
        plan = plan_extraction(model, encoding, wanted, settings.store_dtype, self._computation)
        lease, shards = open_entry(plan, model, wanted, data_name, settings.store_dtype, self._name)
        self._states = States(lease, shards, wanted, plan.rows)
        self._jobs = missing_work(plan, shards, encoding)

    @property
    def missing_files(self) -> dict[tuple[str, int, Site], int]:
        """The size of each, by its entry, shard and site."""
        return {
            (job.shards.folder.name, job.shard, site): job.shards.byte_count(job.shard, site)
            for job in self._jobs
            for site in job.sites
        }

    @property
    def missing_bytes(self) -> int:
        return sum(self.missing_files.values())

    def run(self, executor: Executor | None = None) -> States:
        model, jobs = self._model, self._jobs
        if not jobs:
            log.info("The states of %s are already in the store.", self._name)
            return self._states
        tokens = sum(job.tokens for job in jobs)
        amount = (
            f"{sum(len(job.passages) for job in jobs):,} {model.medium}s"
            if model.medium
            else f"{tokens:,} tokens"
        )
        log.info("Running %s on %s: %s of states.", self._name, amount, size_text(self.missing_bytes))
        if executor is not None and model.reloadable:
            loading = self._settings.part(LoadSettings).model_copy(update={"dtype": model.dtype})
            recipe = _Recipe(model.name, model.medium, loading, self._seed, self._computation)
            remote_jobs = [(recipe, job, self._settings.batch_tokens) for job in jobs]
            run_jobs("Extracting", _extract_on_worker, remote_jobs, executor)
            return self._states
        if self._seed is not None:
            model = untrained_network(model, self._seed)
        sequences = [passage.ids for job in jobs for passage in job.passages]
        runner = fastest_runner(model, sequences, self._settings.batch_tokens)
        with progress("Extracting", tokens) as advance:
            for job in jobs:
                job.run(runner, advance)
        return self._states


def run_extractions(extractions: Sequence[Extraction], executor: Executor | None = None) -> list[States]:
    """Make room for them all, then run each."""
    if needed := sum(extraction.missing_bytes for extraction in extractions):
        make_room(needed)
    return [extraction.run(executor) for extraction in extractions]


@dataclass(frozen=True)
class ShardJob:
    """The missing files of one shard: the unit of resuming, and of sharing work out."""

    shards: Shards
    shard: int
    sites: tuple[Site, ...]  # whole ones, a file for each
    passages: list[Encoded]
    rule: str

    @property
    def tokens(self) -> int:
        return sum(len(passage.ids) for passage in self.passages)

    def run(self, runner: Runner, advance: Callable[[float], None] = lambda _: None) -> None:
        with file_lock(self.shards.lock_path(self.shard)):
            sites = [site for site in self.sites if not self.shards.is_sound(self.shard, site)]
            if not sites:  # another process got here first
                advance(self.tokens)
                return
            self.write(pooled_states(runner, self.passages, self.rule, sites, advance), runner.model)

    def write(self, pooled: Mapping[Site, torch.Tensor], model: Network) -> None:
        for site, states in pooled.items():
            check_range(states, site, model, self.shards.dtype)
        with ThreadPoolExecutor(_FILE_THREADS) as writers:
            list(writers.map(partial(self.shards.write, self.shard), pooled, pooled.values()))


def _extract_on_worker(recipe: _Recipe, job: ShardJob, batch_tokens: int | None) -> None:
    if not job.shards.folder.is_dir():
        raise LayerprobeError(
            f"A worker cannot see the store at {job.shards.folder.parent}. Set LAYERPROBE_CACHE to a folder "
            "that every machine shares under the same path."
        )
    job.run(fastest_runner(_worker_model(recipe), [passage.ids for passage in job.passages], batch_tokens))


@lru_cache(maxsize=1)
def _worker_model(recipe: _Recipe) -> Pretrained:
    model, seed = load_network(recipe.name, recipe.medium, recipe.settings), recipe.untrained_seed
    if (model.computation if seed is None else twin_computation(model, seed)) != recipe.computation:
        raise LayerprobeError(
            f"A worker loads a different {recipe.name} than the driver does. Give every machine the same "
            "checkpoint (pin it with revision) and the same versions of transformers and torch."
        )
    return model if seed is None else untrained_network(model, seed)


@dataclass(frozen=True)
class Plan:
    """Where each span's state lives in the store."""

    key: str
    members: list[list[int]]  # the passages of each shard
    sizes: tuple[int, ...]
    rows: np.ndarray  # [spans] its row, counted through the shards; -1 for a span without pieces


def plan_extraction(
    model: Network,
    encoding: Encoding,
    sites: Sequence[Site],
    store_dtype: str,
    computation: str | None = None,
) -> Plan:
    """Shards depend only on the content, so every process and every later run agrees on them.

    `computation` is that of another network of the model's shape, such as a twin that has not been built.
    """
    passages = encoding.passages
    key = xxhash.xxh3_128(
        repr(
            (_LAYOUT, computation or model.computation, model.max_tokens, encoding.rule, store_dtype)
        ).encode()
    )
    for passage in passages:
        key.update(repr((passage.ids, passage.lead, passage.trail, passage.pooled)).encode())
    counts = [sum(map(bool, passage.pooled)) for passage in passages]
    # Neighbours share prefixes in a causal model, and a length otherwise.
    order = sorted(
        (index for index, count in enumerate(counts) if count),
        key=lambda index: (0 if model.layout.causal else -len(passages[index].ids), passages[index].ids),
    )
    most_rows = max(_LEAST_SHARD_ROWS, _SHARD_BYTES / (4 * _widest_row(model, sites)))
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
        tokens += max(len(passages[index].ids), model.least_tokens)
        first_rows[index], total = total, total + counts[index]
    key.update(repr(sizes).encode())
    rows = np.full(len(encoding.cut), -1)
    within = np.arange(total) - np.repeat(np.cumsum(counts) - counts, counts)
    rows[encoding.piece_counts > 0] = np.repeat(first_rows, counts) + within
    return Plan(key.hexdigest(), members, tuple(sizes), rows)


def _widest_row(model: Network, sites: Sequence[Site]) -> int:
    """The values in one row at every layer. Sites no wider than the residual stream share its entry."""
    components: set[Component] = {"residual", *(site.component for site in sites)}
    return max(
        sum(model.width(Site(layer, component)) for layer in model.layout.layers_with(component))
        for component in components
    )


def missing_work(plan: Plan, shards: Shards, encoding: Encoding) -> list[ShardJob]:
    """The files of the shards' sites that are absent or damaged."""

    def unsound_sites(shard: int) -> tuple[Site, ...]:
        return tuple(site for site in shards.widths if not shards.is_sound(shard, site))

    with ThreadPoolExecutor(_FILE_THREADS) as readers:  # the checksums cover every stored byte
        unsound = list(readers.map(unsound_sites, range(len(plan.members))))
    jobs = []
    for shard, (members, missing) in enumerate(zip(plan.members, unsound, strict=True)):
        if missing:
            passages = [encoding.passages[member] for member in members]
            jobs.append(ShardJob(shards, shard, missing, passages, encoding.rule))
    return jobs


def open_entry(
    plan: Plan,
    model: Network,
    sites: Sequence[Site],
    data_name: str,
    store_dtype: str,
    name: str | None = None,
) -> tuple[Lease, Shards]:
    """`name` is what the store lists, where that is not the model's own."""
    shards = shards_in(store_folder() / plan.key, plan, model, sites, store_dtype)
    return Lease(plan.key, name or model.name, data_name), shards


def shards_in(folder: Path, plan: Plan, model: Network, sites: Sequence[Site], store_dtype: str) -> Shards:
    for site in sites:
        model.layout.check(site)
    widths = {whole: model.width(whole) for whole in map(whole_of, sites)}
    heads = {whole: model.layout.part(whole).heads for whole in widths if whole.component == "head"}
    return Shards(folder, plan.sizes, widths, store_dtype, heads)


def check_range(states: torch.Tensor, site: Site, model: Network, store_dtype: str) -> None:
    """Refuse states that would not be finite once stored."""
    largest = float(torch.stack(states.aminmax()).abs().max())
    if not largest <= torch.finfo(getattr(torch, store_dtype)).max:
        raise LayerprobeError(
            f"The states of {model.name} at {label_of(site)} reach {largest:,.0f}, which overflows "
            f"{store_dtype}. Use `--store-dtype bfloat16` or float32."
        )
