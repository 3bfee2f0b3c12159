"""A model and its untrained twins as the subject of a sweep: their states, stored, streamed or held."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from layerprobe.devices import Room
from layerprobe.errors import LayerprobeError
from layerprobe.inputs.preparation import Prepared
from layerprobe.inputs.records import command_line, library_versions
from layerprobe.network.runner import Streamer, Tuning, proved_tuning
from layerprobe.network.untrained import untrained_twin
from layerprobe.progress import log
from layerprobe.questions.sweep.experiment import Experiment, Subject
from layerprobe.results.provenance import SweepPlan
from layerprobe.seeds import stable_hash
from layerprobe.settings.sweep import StreamSettings
from layerprobe.site import Site
from layerprobe.states.extraction import Extracted, Extraction, plan_extraction, run_extractions
from layerprobe.states.states import States
from layerprobe.states.streaming import Stream


@dataclass(frozen=True, repr=False)
class Wanted:
    """The states that a sweep reads. Sites are the model's own, without offsets."""

    prepared: Prepared
    settings: StreamSettings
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
        return [self.extraction(twin) for twin in ([None, 0] if self.with_twin else [None])]

    def extraction(self, twin: int | None) -> Extraction:
        """Of the untrained model with this number, or of the model itself."""
        prepared, name = self.prepared, self.prepared.corpus.name
        sites, seed = (self.own_sites, None) if twin is None else (self.sites, self.twin_seed(twin))
        return Extraction(prepared.model, prepared.encoding, sites, self.settings, name, seed)


@contextmanager
def model_subject(
    study: str, data: Any, wanted: Wanted, plan: SweepPlan, experiment: Experiment, executor: Executor | None
) -> Iterator[Subject]:
    """Within it, the experiment's fits are written down. They stay until the outermost `keeping_fits` ends."""
    prepared, settings = wanted.prepared, wanted.settings
    sites = prepared.at_every_offset(wanted.sites)
    with ExitStack() as cleanup:
        states = cleanup.enter_context(closing(_ModelStates(wanted, plan, executor)))
        if experiment.is_resumable:
            key = _journal_key(states, wanted, experiment)
            cleanup.enter_context(experiment.journal.on_disk(key, prepared.model.name, prepared.corpus.name))
        yield Subject(
            states=prepared.source(states.own, sites),
            model=prepared.model.record(),
            command=command_line(study, prepared.model.name, data, prepared.corpus, settings),
            data_name=prepared.corpus.name,
            twin=partial(states.twin, sites) if wanted.with_twin else None,
            layer_0=prepared.source(states.own, prepared.at_every_offset([Site(0)]))
            if wanted.with_layer_0
            else None,
            embeddings=states.embeddings if wanted.lacks_embeddings else None,
            corpus=prepared.corpus,
            alignment=prepared.encoding.summary,
            bos=prepared.encoding.has_bos,
            warnings=prepared.encoding.warnings,
            notes=tuple(plan.notes),
        )


class _ModelStates:
    """The states of the model, and of one twin at a time, on the path that was planned.

    Unless the user chose that path, a device takes them from the store where that has them, or workers need it.
    """

    def __init__(self, wanted: Wanted, plan: SweepPlan, executor: Executor | None) -> None:
        self._wanted, self._plan, self._executor = wanted, plan, executor
        self._device = wanted.prepared.model.device
        self._may_choose_path = self._device.type != "cpu" and wanted.settings.stream is None
        self._stores = plan.path == "stored" or (
            self._may_choose_path and executor is not None and not plan.reason
        )
        self._twin: States | None = None
        self._pooled_anew: _ModelStates | None = None
        if self._stores:  # there must be room for both before either starts
            self.own, *first_twin = run_extractions(wanted.extractions(), executor, self._room_beside_store())
            self._twin = next(iter(first_twin), None)
        else:
            self.own = self._unstored(None)
        assert isinstance(self.own.source, Extracted)
        self.key = self.own.source.key  # changes whenever the model's states could

    def twin(self, sites: Sequence[Site], number: int) -> States:
        """Of the untrained model with this number, from 0. The one before it is no longer needed."""
        if number or self._twin is None:
            self._close_twin()
            self._twin = self._stored(number) if self._stores else self._unstored(number)
        return self._wanted.prepared.source(self._twin, sites)

    def embeddings(self) -> States:
        """The mean of layer 0."""
        if (pooled := self._wanted.pooled_anew) is None:
            return self._wanted.prepared.source(self.own, [Site(0)])
        wanted = Wanted(pooled, self._wanted.settings, [Site(0)], with_twin=False)
        self._pooled_anew = _ModelStates(wanted, self._plan, self._executor)
        return pooled.source(self._pooled_anew.own, wanted.sites)

    def close(self) -> None:
        if self._pooled_anew is not None:
            self._pooled_anew.close()
        self._close_twin()
        self.own.source.close()

    def _close_twin(self) -> None:
        if self._twin is not None:
            self._twin.source.close()
        self._twin = None

    def _room_beside_store(self) -> Room | None:
        return None if getattr(self._wanted.settings, "memory", None) else Room(self._device)

    def _stored(self, twin: int) -> States:
        return run_extractions([self._wanted.extraction(twin)], self._executor, self._room_beside_store())[0]

    def _unstored(self, twin: int | None) -> States:
        if self._may_choose_path:
            extraction = self._wanted.extraction(twin)
            if extraction.is_stored:
                return extraction.run()
            if self._plan.path == "held" or self._tuning is None:
                return extraction.hold(Room(self._device))
        return self._streamed(twin)

    @cached_property
    def _tuning(self) -> Tuning | None:
        """None for a model that cannot go block by block, and need not."""
        prepared = self._wanted.prepared
        sequences = [passage.ids for passage in prepared.encoding.passages]
        try:
            return proved_tuning(prepared.text_model, sequences, self._wanted.settings.batch_tokens)
        except LayerprobeError as refusal:
            if not (self._plan.loads_whole and self._plan.twin_loads_whole):
                raise
            log.debug("Every layer is made in one pass: %s", refusal)
            return None

    def _streamed(self, twin: int | None) -> States:
        wanted, prepared, store_dtype = self._wanted, self._wanted.prepared, self._wanted.settings.store_dtype
        model, sites, on_device = prepared.text_model, wanted.own_sites, self._device.type != "cpu"
        plan = plan_extraction(model, prepared.encoding, sites, store_dtype, for_a_device_stream=on_device)
        if twin is None:
            tokens = sum(len(passage.ids) for passage in prepared.encoding.passages)
            log.info("Running %s on %s tokens, block by block.", model.name, f"{tokens:,}")
        else:
            model = untrained_twin(model, wanted.twin_seed(twin), on_demand=not self._plan.twin_loads_whole)
            sites = wanted.sites
        assert self._tuning is not None
        stream = Stream(
            Streamer(model, self._tuning),
            prepared.encoding,
            plan,
            sites,
            data_name=prepared.corpus.name,
            store_dtype=store_dtype,
            holds_rows=on_device and self._executor is None,
        )
        if twin is None and wanted.with_layer_0:
            stream.always.add(0)
        return States.of_spans(stream, sites, plan.rows)


def _journal_key(states: _ModelStates, wanted: Wanted, experiment: Experiment) -> str:
    targets = wanted.prepared.targets
    spans = [targets.spans_at(offset) for offset in targets.offsets]
    # A sweep that ran out of memory is resumed with less, which changes no fit.
    options = wanted.settings.model_dump(mode="json", exclude={"memory"})
    parts = [states.key, spans, experiment.journal_key_parts(), options, library_versions()]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, default=_array_summary).encode())


def _array_summary(array: np.ndarray) -> Any:
    if array.dtype.hasobject:
        return array.tolist()
    return [array.shape, str(array.dtype), xxhash.xxh3_128_hexdigest(array.tobytes())]
