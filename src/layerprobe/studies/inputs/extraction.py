"""Getting an encoding's states into the store, in this process or shard by shard on workers."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import lru_cache

from layerprobe.activations.extraction import ShardJob, missing_work, open_entry, plan_extraction
from layerprobe.activations.states import States
from layerprobe.activations.store import make_room
from layerprobe.errors import LayerprobeError
from layerprobe.folders import size_text
from layerprobe.media.file import Medium
from layerprobe.models.alignment import Encoding
from layerprobe.models.backbones import load_backbone, untrained_backbone
from layerprobe.models.pretrained import Pretrained
from layerprobe.models.runner import fastest_runner
from layerprobe.models.untrained import twin_computation, twin_name
from layerprobe.progress import log, progress
from layerprobe.settings.model import LoadSettings, ModelSettings
from layerprobe.site import Site
from layerprobe.studies.workers import run_jobs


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
            model = untrained_backbone(model, self._seed)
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


def _extract_on_worker(recipe: _Recipe, job: ShardJob, batch_tokens: int | None) -> None:
    if not job.shards.folder.is_dir():
        raise LayerprobeError(
            f"A worker cannot see the store at {job.shards.folder.parent}. Set LAYERPROBE_CACHE to a folder "
            "that every machine shares under the same path."
        )
    job.run(fastest_runner(_worker_model(recipe), [passage.ids for passage in job.passages], batch_tokens))


@lru_cache(maxsize=1)
def _worker_model(recipe: _Recipe) -> Pretrained:
    model, seed = load_backbone(recipe.name, recipe.medium, recipe.settings), recipe.untrained_seed
    if (model.computation if seed is None else twin_computation(model, seed)) != recipe.computation:
        raise LayerprobeError(
            f"A worker loads a different {recipe.name} than the driver does. Give every machine the same "
            "checkpoint (pin it with revision) and the same versions of transformers and torch."
        )
    return model if seed is None else untrained_backbone(model, seed)
