"""A model's stored states, and its untrained twins', as the subject of a sweep."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

from layerprobe.activations.sources import StateSource
from layerprobe.activations.states import States
from layerprobe.seeds import stable_hash
from layerprobe.settings.sweep import ExtractSettings
from layerprobe.site import Site
from layerprobe.studies.inputs.extraction import Extraction, run_extractions
from layerprobe.studies.inputs.preparation import Prepared
from layerprobe.studies.sweep.experiment import Subject
from layerprobe.studies.sweep.records import command_line


def planned_extractions(
    prepared: Prepared,
    settings: ExtractSettings,
    sites: Sequence[Site],
    with_twin: bool,
    *,
    with_layer_0: bool = False,
) -> list[Extraction]:
    own_sites = sorted({Site(0), *sites}) if with_layer_0 else sites
    extractions = [Extraction(prepared.model, prepared.encoding, own_sites, settings, prepared.corpus.name)]
    if with_twin:
        extractions.append(_twin_extraction(prepared, settings, sites, 0))
    return extractions


def model_subject(
    study: str,
    prepared: Prepared,
    data: Any,
    settings: ExtractSettings,
    sites: Sequence[Site],
    states: States,
    twins: Sequence[States],
    executor: Executor | None,
) -> Subject:
    """`twins` holds the first untrained twin's states, if one is wanted. Others are extracted on demand."""

    def twin(number: int) -> StateSource:
        if number == 0:
            return prepared.source(twins[0], sites)
        (further,) = run_extractions([_twin_extraction(prepared, settings, twins[0].sites, number)], executor)
        return prepared.source(further, sites)

    return Subject(
        states=prepared.source(states, sites),
        model=prepared.model.record(),
        command=command_line(study, prepared.model.name, data, prepared.corpus, settings),
        data_name=prepared.corpus.name,
        twin=twin if twins else None,
        corpus=prepared.corpus,
        alignment=prepared.encoding.summary,
        bos=prepared.encoding.has_bos,
        warnings=prepared.encoding.warnings,
    )


def _twin_extraction(
    prepared: Prepared, settings: ExtractSettings, sites: Sequence[Site], number: int
) -> Extraction:
    seed = stable_hash(settings.seed, "twin", number) % 10**9 if number else settings.seed
    return Extraction(
        prepared.model, prepared.encoding, sites, settings, prepared.corpus.name, untrained_seed=seed
    )
