"""Running a network over an encoding, shard by shard, and keeping the rows: in memory, in the store, or both."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from layerprobe.devices import Room, copy_behind
from layerprobe.errors import LayerprobeError
from layerprobe.folders import file_lock, size_text
from layerprobe.media.file import Medium
from layerprobe.network.layout import label_of, whole_of
from layerprobe.network.loading.sources import load_network, untrained_network
from layerprobe.network.network import Network
from layerprobe.network.runner import Runner, fastest_runner
from layerprobe.network.text.alignment import Encoded, Encoding
from layerprobe.network.untrained import twin_computation, twin_name
from layerprobe.probes.design import ArrayFeatures, Features
from layerprobe.progress import log, progress
from layerprobe.settings.model import LoadSettings, ModelSettings
from layerprobe.site import Component, Site
from layerprobe.states.pooling import pooled_states
from layerprobe.states.states import Source, States
from layerprobe.states.store import Lease, make_room, scratch_entry, store_folder
from layerprobe.states.stored import Shards, StoredFeatures
from layerprobe.workers import run_jobs

_LAYOUT = 2  # raise when the files or the values in them would change
_SHARD_TOKENS = 12_000  # what an interruption can lose
_STREAMED_SHARD_TOKENS = 100_000
_SHARD_BYTES = 400e6  # a shard's sites are held in memory together
_LEAST_SHARD_ROWS = 2048
_FILE_THREADS = 4  # copying into the file cache, or checking a file, keeps a core busy

Advance = Callable[[float], None]


class Extraction:
    """The states that a question needs. `run` puts them in the store, and `hold` makes them without it."""

    def __init__(
        self,
        model: Network,
        encoding: Encoding,
        sites: Sequence[Site],
        settings: ModelSettings,
        data_name: str,
        untrained_seed: int | None = None,
    ) -> None:
        self._model, self._seed, self._settings = model, untrained_seed, settings
        self._encoding, self._sites, self._data_name = encoding, tuple(dict.fromkeys(sites)), data_name
        # A twin is built only if some of its states are missing, and only while they are extracted.
        self._name = model.name if untrained_seed is None else twin_name(model, untrained_seed)
        self._computation = (
            model.computation if untrained_seed is None else twin_computation(model, untrained_seed)
        )
        self.plan = plan_extraction(model, encoding, self._sites, settings.store_dtype, self._computation)
        self._shards = self._shards_in(store_folder() / self.plan.key)

    @property
    def is_stored(self) -> bool:
        """Whether the store has them all. Asking adds no entry to it."""
        return self._shards.folder.is_dir() and not self._missing

    @property
    def missing_files(self) -> dict[tuple[str, int, Site], int]:
        """The size of each, by its entry, shard and site."""
        return {
            (self.plan.key, job.shard, site): self._shards.byte_count(job.shard, site)
            for job in self._missing
            for site in job.sites
        }

    @property
    def missing_bytes(self) -> int:
        return sum(self.missing_files.values())

    def run(self, executor: Executor | None = None, room: Room | None = None) -> States:
        """Make what the store lacks. If the new sites fit in `room`, they stay there too, and are not read back."""
        model, jobs, source = self._model, self._missing, Extracted(self._lease, self._shards, self.plan.key)
        if not jobs:
            log.info("The states of %s are already in the store.", self._name)
        elif executor is not None and model.reloadable:
            self._announce(jobs)
            loading = self._settings.part(LoadSettings).model_copy(update={"dtype": model.dtype})
            recipe = _Recipe(model.name, model.medium, loading, self._seed, self._computation)
            remote_jobs = [(recipe, job, self._settings.batch_tokens) for job in jobs]
            run_jobs("Extracting", _extract_on_worker, remote_jobs, executor)
        else:
            with self._running(jobs) as (runner, advance):
                source.store(jobs, runner, room, advance)
        return States.of_spans(source, self._sites, self.plan.rows)

    def hold(self, room: Room) -> States:
        """Make them all in one pass. What does not fit in `room` is in scratch files until the source is closed."""
        lease = scratch_entry(self._name, self._data_name)
        source = Extracted(lease, self._shards_in(lease.folder), self.plan.key)
        jobs = all_work(self.plan, source.shards, self._encoding)
        with self._running(jobs) as (runner, advance):
            source.make(jobs, repeat(runner), room, advance)
        return States.of_spans(source, self._sites, self.plan.rows)

    @cached_property
    def _lease(self) -> Lease:
        return Lease(self.plan.key, self._name, self._data_name)

    @cached_property
    def _missing(self) -> list["ShardJob"]:
        self._lease  # noqa: B018 - taken first, so that nothing which is found can be evicted
        return missing_work(self.plan, self._shards, self._encoding)

    def _shards_in(self, folder: Path) -> Shards:
        return shards_in(folder, self.plan, self._model, self._sites, self._settings.store_dtype)

    @contextmanager
    def _running(self, jobs: Sequence["ShardJob"]) -> Iterator[tuple[Runner, Advance]]:
        self._announce(jobs)
        model = self._model if self._seed is None else untrained_network(self._model, self._seed)
        sequences = [passage.ids for job in jobs for passage in job.passages]
        runner = fastest_runner(model, sequences, self._settings.batch_tokens)
        with progress("Extracting", sum(job.tokens for job in jobs)) as advance:
            yield runner, advance

    def _announce(self, jobs: Sequence["ShardJob"]) -> None:
        amount = (
            f"{sum(len(job.passages) for job in jobs):,} {self._model.medium}s"
            if self._model.medium
            else f"{sum(job.tokens for job in jobs):,} tokens"
        )
        size = sum(job.shards.byte_count(job.shard, site) for job in jobs for site in job.sites)
        log.info("Running %s on %s: %s of states.", self._name, amount, size_text(size))


def run_extractions(
    extractions: Sequence[Extraction], executor: Executor | None = None, room: Room | None = None
) -> list[States]:
    """Make room in the store for them all, then run each."""
    if needed := sum(extraction.missing_bytes for extraction in extractions):
        make_room(needed)
    return [extraction.run(executor, room) for extraction in extractions]


class Extracted(Source):
    """A network's rows. Each whole site is read from memory if it is held there, and otherwise from its files."""

    def __init__(self, lease: Lease, shards: Shards, key: str) -> None:
        """`key` is the plan's. Files under any other name are scratch."""
        self._lease, self.shards, self.key, self.dtype = lease, shards, key, shards.dtype
        self._held: dict[Site, Tensor] = {}

    def matrix(self, site: Site) -> Features:
        if (held := self._held.get(whole_of(site))) is None:
            return StoredFeatures(self.shards, site)
        return ArrayFeatures(held.unflatten(1, (-1, self.width(site)))[:, site.index or 0])

    def width(self, site: Site) -> int:
        return self.shards.width(site)

    def close(self) -> None:
        self._held.clear()
        if self._lease.folder.name != self.key:
            self._lease.discard()

    def store(self, jobs: Sequence["ShardJob"], runner: Runner, room: Room | None, advance: Advance) -> None:
        """Write the jobs' files. Where the rows are held anyway, a shard is written while the next one runs."""
        if len(jobs) == len(self.shards.sizes):
            new = [site for site in jobs[0].sites if all(site in job.sites for job in jobs)]
            self._hold(new, room)
            if len(self._held) < len(new):  # the memory is better left to the fits and the file cache
                self._held.clear()
        with ExitStack() as behind:
            for job in jobs:
                with ExitStack() as writing:
                    writing.enter_context(job.storing(runner, advance, self._held))
                    behind.close()
                    if self._held:
                        behind.push(writing.pop_all())
        if room:
            room.settle()

    def make(
        self,
        jobs: Sequence["ShardJob"],
        runners: Iterable[Runner],
        room: Room | None,
        advance: Advance,
        through: Site | None = None,
    ) -> None:
        """Every shard of the jobs' sites. Only those that cannot be held are written.

        Each pass goes on at least to `through`, whose states must be finite and are not kept.
        """
        self._hold(jobs[0].sites, room)
        read = list(dict.fromkeys([*jobs[0].sites, *([through] if through else [])]))
        filed = [site for site in jobs[0].sites if site not in self._held]
        if filed:
            size = sum(self.shards.byte_count(job.shard, site) for job in jobs for site in filed)
            make_room(size, is_scratch=True)
        for job, runner in zip(jobs, runners, strict=False):
            pooled = job.pooled(runner, read, advance, self._held)
            with job.writing({site: pooled[site] for site in filed}):
                del pooled
        if room:
            room.settle()

    def _hold(self, sites: Sequence[Site], room: Room | None) -> None:
        rows, dtype = sum(self.shards.sizes), getattr(torch, self.dtype)
        for site in sites:
            if room and (held := room.empty((rows, self.shards.widths[site]), dtype)) is not None:
                self._held[site] = held


@dataclass(frozen=True)
class ShardJob:
    """Some sites of one shard: the unit of resuming, and of sharing work out."""

    shards: Shards
    shard: int
    sites: tuple[Site, ...]  # whole ones, a file for each
    passages: list[Encoded]
    rule: str

    @property
    def tokens(self) -> int:
        return sum(len(passage.ids) for passage in self.passages)

    def run(self, runner: Runner) -> None:
        with self.storing(runner, lambda _: None, {}):
            pass

    @contextmanager
    def storing(self, runner: Runner, advance: Advance, held: dict[Site, Tensor]) -> Iterator[None]:
        """Runs the shard. Its files are written during the block, and it is locked until they are whole."""
        with file_lock(self.shards.lock_path(self.shard)):
            sites = [site for site in self.sites if not self.shards.is_sound(self.shard, site)]
            for site in set(self.sites) - set(sites):  # another process got here first
                held.pop(site, None)
            if not sites:
                advance(self.tokens)
            with self.writing(self.pooled(runner, sites, advance, held) if sites else {}):
                yield

    def pooled(
        self, runner: Runner, sites: Sequence[Site], advance: Advance, held: Mapping[Site, Tensor]
    ) -> dict[Site, Tensor]:
        """The shard's rows. They also take their place in `held`, which has every shard's rows for some sites."""
        places = {site: held[site][self.shards.rows_of(self.shard)] for site in self.sites if site in held}
        pooled = pooled_states(runner, self.passages, self.rule, sites, advance, places)
        for site, states in pooled.items():
            if site in self.sites:
                check_range(states, site, runner.model, self.shards.dtype)
            if places.get(site, states) is not states:
                copy_behind(places[site], states)
        return pooled

    @contextmanager
    def writing(self, pooled: Mapping[Site, Tensor]) -> Iterator[None]:
        """The files are written during the block."""
        with ThreadPoolExecutor(_FILE_THREADS) as writers:
            writes = [writers.submit(self.shards.write, self.shard, s, pooled[s].cpu()) for s in pooled]
            yield
            for write in writes:
                write.result()


def all_work(plan: "Plan", shards: Shards, encoding: Encoding) -> list[ShardJob]:
    passages = ([encoding.passages[member] for member in members] for members in plan.members)
    return [
        ShardJob(shards, shard, tuple(shards.widths), own, encoding.rule)
        for shard, own in enumerate(passages)
    ]


def missing_work(plan: "Plan", shards: Shards, encoding: Encoding) -> list[ShardJob]:
    """The files of the shards' sites that are absent or damaged."""

    def unsound_part(job: ShardJob) -> ShardJob:
        return replace(job, sites=tuple(site for site in job.sites if not shards.is_sound(job.shard, site)))

    with ThreadPoolExecutor(_FILE_THREADS) as readers:  # the checksums cover every stored byte
        return [job for job in readers.map(unsound_part, all_work(plan, shards, encoding)) if job.sites]


def check_range(states: Tensor, site: Site, model: Network, store_dtype: str) -> None:
    """Refuse states that would not be finite once stored."""
    if store_dtype == "float32":  # pooling has seen that they are finite
        return
    largest = float(torch.stack(states.aminmax()).abs().max())
    if not largest <= torch.finfo(getattr(torch, store_dtype)).max:
        raise LayerprobeError(
            f"The states of {model.name} at {label_of(site)} reach {largest:,.0f}, which overflows "
            f"{store_dtype}. Use `--store-dtype bfloat16` or float32."
        )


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
    *,
    for_a_device_stream: bool = False,
) -> Plan:
    """Shards depend only on the content, so every process and every later run agrees on them.

    `computation` is that of another network of the model's shape, such as a twin that has not been built.
    A stream on a device makes one layer at a time, and gets larger shards so that its batches are full.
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
    most_tokens, width = _SHARD_TOKENS, _widest_row(model, sites)
    if for_a_device_stream:
        most_tokens, width = _STREAMED_SHARD_TOKENS, max(model.width(whole_of(site)) for site in sites)
    most_rows = max(_LEAST_SHARD_ROWS, _SHARD_BYTES / (4 * width))
    members: list[list[int]] = []
    sizes: list[int] = []
    first_rows = np.zeros(len(passages), dtype=np.int64)
    tokens = total = 0
    for index in order:
        if not members or tokens >= most_tokens or sizes[-1] >= most_rows:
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


def shards_in(folder: Path, plan: Plan, model: Network, sites: Sequence[Site], store_dtype: str) -> Shards:
    for site in sites:
        model.layout.check(site)
    widths = {whole: model.width(whole) for whole in map(whole_of, sites)}
    heads = {whole: model.layout.part(whole).heads for whole in widths if whole.component == "head"}
    return Shards(folder, plan.sizes, widths, store_dtype, heads)


@dataclass(frozen=True)
class _Recipe:
    """How a worker gets the very model that the driver has."""

    name: str
    medium: Medium | None
    settings: LoadSettings
    untrained_seed: int | None
    computation: str


def _extract_on_worker(recipe: _Recipe, job: ShardJob, batch_tokens: int | None) -> None:
    if not job.shards.folder.is_dir():
        raise LayerprobeError(
            f"A worker cannot see the store at {job.shards.folder.parent}. Set LAYERPROBE_CACHE to a folder "
            "that every machine shares under the same path."
        )
    job.run(fastest_runner(_worker_model(recipe), [passage.ids for passage in job.passages], batch_tokens))


@lru_cache(maxsize=1)
def _worker_model(recipe: _Recipe) -> Network:
    model, seed = load_network(recipe.name, recipe.medium, recipe.settings), recipe.untrained_seed
    if (model.computation if seed is None else twin_computation(model, seed)) != recipe.computation:
        raise LayerprobeError(
            f"A worker loads a different {recipe.name} than the driver does. Give every machine the same "
            "checkpoint (pin it with revision) and the same versions of transformers and torch."
        )
    return model if seed is None else untrained_network(model, seed)
