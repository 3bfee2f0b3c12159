"""A model, and its untrained twins, as the subject of a sweep that can be resumed."""

import json
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import xxhash

from layerprobe.results.plan import SweepPlan
from layerprobe.site import Site
from layerprobe.studies.sweep.experiment import Experiment, Subject
from layerprobe.studies.sweep.model_states import ModelStates, StoredStates, StreamedStates, Wanted
from layerprobe.studies.sweep.records import command_line, library_versions


@contextmanager
def model_subject(
    study: str, data: Any, wanted: Wanted, plan: SweepPlan, experiment: Experiment, executor: Executor | None
) -> Iterator[Subject]:
    """Within it, the experiment's fits are written down. They are removed if the block finishes."""
    prepared, settings = wanted.prepared, wanted.settings
    sites = prepared.at_every_offset(wanted.sites)
    with ExitStack() as cleanup:
        states: ModelStates = (
            StreamedStates(wanted) if plan.path == "streamed" else StoredStates(wanted, executor)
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
            corpus=prepared.corpus,
            alignment=prepared.encoding.summary,
            bos=prepared.encoding.has_bos,
            warnings=prepared.encoding.warnings,
            notes=tuple(plan.notes),
        )


def _journal_key(states: ModelStates, wanted: Wanted, experiment: Experiment) -> str:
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
