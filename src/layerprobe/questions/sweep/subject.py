"""A model and its untrained twins as the subject of a sweep: their states, from the store or streamed."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from layerprobe.inputs.preparation import Prepared
from layerprobe.inputs.records import command_line, library_versions
from layerprobe.network.runner import Streamer, proved_tuning
from layerprobe.network.text.model import TextModel
from layerprobe.network.untrained import untrained_twin
from layerprobe.progress import log
from layerprobe.questions.sweep.experiment import Experiment, Subject
from layerprobe.questions.sweep.planning import needs_shelves
from layerprobe.results.provenance import SweepPlan
from layerprobe.seeds import stable_hash
from layerprobe.settings.sweep import ExtractSettings
from layerprobe.site import Site
from layerprobe.states.extraction import Extraction, plan_extraction, run_extractions
from layerprobe.states.sources import StateSource
from layerprobe.states.streaming import Stream, StreamedSource


@dataclass(frozen=True, repr=False)
class Wanted:
    """The states that a sweep reads. Sites are the model's own, without offsets."""

    prepared: Prepared
    settings: ExtractSettings
    sites: Sequence[Site]
    with_twin: bool
    with_layer_0: bool = False  # of the model itself, whether or not it is one of `sites`
    with_embeddings: bool = False  # the mean of layer 0, however the sites are pooled

    @cached_property
    def pooled_anew(self) -> Prepared | None:
        """The rows of the embeddings, if they cannot be read along with the sites."""
        pooled = self.prepared.mean_pooled() if self.with_embeddings else self.prepared
        return None if pooled is self.prepared else pooled

    @property
    def lacks_embeddings(self) -> bool:
        return self.with_embeddings and (self.pooled_anew is not None or Site(0) not in self.sites)

    @property
    def own_sites(self) -> Sequence[Site]:
        with_layer_0 = self.with_layer_0 or (self.lacks_embeddings and not self.pooled_anew)
        return sorted({Site(0), *self.sites}) if with_layer_0 else self.sites

    def twin_seed(self, number: int) -> int:
        return stable_hash(self.settings.seed, "twin", number) % 10**9 if number else self.settings.seed

    def extractions(self) -> list[Extraction]:
        """The model's states, then its first twin's if one is wanted."""
        own = self._extraction(self.own_sites, None)
        return [own, self.twin_extraction(0)] if self.with_twin else [own]

    def twin_extraction(self, number: int) -> Extraction:
        return self._extraction(self.sites, self.twin_seed(number))

    def _extraction(self, sites: Sequence[Site], seed: int | None) -> Extraction:
        prepared = self.prepared
        return Extraction(prepared.model, prepared.encoding, sites, self.settings, prepared.corpus.name, seed)


@contextmanager
def model_subject(
    study: str, data: Any, wanted: Wanted, plan: SweepPlan, experiment: Experiment, executor: Executor | None
) -> Iterator[Subject]:
    """Within it, the experiment's fits are written down. They are removed if the block finishes."""
    prepared, settings = wanted.prepared, wanted.settings
    sites = prepared.at_every_offset(wanted.sites)
    with ExitStack() as cleanup:
        states: _ModelStates = (
            _StreamedStates(wanted) if plan.path == "streamed" else _StoredStates(wanted, executor)
        )
        cleanup.enter_context(closing(states))
        if experiment.is_resumable:
            key = _journal_key(states, wanted, experiment)
            cleanup.enter_context(experiment.journal.on_disk(key, prepared.model.name, prepared.corpus.name))
        yield Subject(
            states=states.source(sites),
            model=prepared.model.record(),
            command=command_line(study, prepared.model.name, data, prepared.corpus, settings),
            data_name=prepared.corpus.name,
            twin=partial(states.twin, sites) if wanted.with_twin else None,
            layer_0=states.source(prepared.at_every_offset([Site(0)])) if wanted.with_layer_0 else None,
            embeddings=states.embeddings if wanted.lacks_embeddings else None,
            corpus=prepared.corpus,
            alignment=prepared.encoding.summary,
            bos=prepared.encoding.has_bos,
            warnings=prepared.encoding.warnings,
            notes=tuple(plan.notes),
        )


class _ModelStates(ABC):
    key: str  # changes whenever the model's states could

    @abstractmethod
    def source(self, sites: Sequence[Site]) -> StateSource: ...

    @abstractmethod
    def twin(self, sites: Sequence[Site], number: int) -> StateSource:
        """Of the untrained model with this number, from 0. The one before it is no longer needed."""

    @abstractmethod
    def embeddings(self) -> StateSource:
        """The mean of layer 0."""

    def close(self) -> None:  # noqa: B027 - the store keeps its states
        pass


class _StoredStates(_ModelStates):
    def __init__(self, wanted: Wanted, executor: Executor | None) -> None:
        self._wanted, self._executor = wanted, executor
        self._own, *self._first_twin = run_extractions(wanted.extractions(), executor)
        self.key = self._own.shards.folder.name

    def source(self, sites: Sequence[Site]) -> StateSource:
        return self._wanted.prepared.source(self._own, sites)

    def twin(self, sites: Sequence[Site], number: int) -> StateSource:
        if number == 0:
            return self._wanted.prepared.source(self._first_twin[0], sites)
        (further,) = run_extractions([self._wanted.twin_extraction(number)], self._executor)
        return self._wanted.prepared.source(further, sites)

    def embeddings(self) -> StateSource:
        if (pooled := self._wanted.pooled_anew) is None:
            return self.source([Site(0)])
        wanted = Wanted(pooled, self._wanted.settings, [Site(0)], with_twin=False)
        return _StoredStates(wanted, self._executor).source(wanted.sites)


class _StreamedStates(_ModelStates):
    def __init__(self, wanted: Wanted) -> None:
        self._wanted, model, encoding = wanted, wanted.prepared.text_model, wanted.prepared.encoding
        sequences = [passage.ids for passage in encoding.passages]
        tokens = sum(map(len, sequences))
        log.info("Running %s on %s tokens, block by block.", model.name, f"{tokens:,}")
        self._tuning = proved_tuning(model, sequences, wanted.settings.batch_tokens)
        self._plan = plan_extraction(model, encoding, wanted.own_sites, wanted.settings.store_dtype)
        self._shelves = needs_shelves(tokens * max(model.layout.widths) * model.trunk.dtype.itemsize)
        self.key = self._plan.key
        self._own = self._stream(model, wanted.own_sites)
        self._twin: Stream | None = None
        self._embeddings: _StreamedStates | None = None
        if wanted.with_layer_0:
            self._own.always.add(0)

    def source(self, sites: Sequence[Site]) -> StateSource:
        return StreamedSource(self._own, self._wanted.prepared.source(self._own.states, sites))

    def twin(self, sites: Sequence[Site], number: int) -> StateSource:
        wanted = self._wanted
        self._close_twin()
        twin = untrained_twin(wanted.prepared.text_model, wanted.twin_seed(number), on_demand=True)
        self._twin = self._stream(twin, wanted.sites)
        return StreamedSource(self._twin, wanted.prepared.source(self._twin.states, sites))

    def embeddings(self) -> StateSource:
        if (pooled := self._wanted.pooled_anew) is None:
            return self.source([Site(0)])
        self._embeddings = _StreamedStates(Wanted(pooled, self._wanted.settings, [Site(0)], with_twin=False))
        return self._embeddings.source([Site(0)])

    def close(self) -> None:
        if self._embeddings is not None:
            self._embeddings.close()
        self._close_twin()
        self._own.close()

    def _close_twin(self) -> None:
        if self._twin is not None:
            self._twin.close()
        self._twin = None

    def _stream(self, model: TextModel, sites: Sequence[Site]) -> Stream:
        prepared = self._wanted.prepared
        return Stream(
            Streamer(model, self._tuning),
            prepared.encoding,
            self._plan,
            sites,
            data_name=prepared.corpus.name,
            store_dtype=self._wanted.settings.store_dtype,
            shelves=self._shelves,
        )


def _journal_key(states: _ModelStates, wanted: Wanted, experiment: Experiment) -> str:
    targets = wanted.prepared.targets
    spans = [targets.spans_at(offset) for offset in targets.offsets]
    # A sweep that ran out of memory is resumed with less, which changes no fit.
    options = wanted.settings.model_dump(mode="json", exclude={"memory"})
    parts = [states.key, spans, experiment.question(), options, library_versions()]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, default=_array_summary).encode())


def _array_summary(array: np.ndarray) -> Any:
    if array.dtype.hasobject:
        return array.tolist()
    return [array.shape, str(array.dtype), xxhash.xxh3_128_hexdigest(array.tobytes())]
