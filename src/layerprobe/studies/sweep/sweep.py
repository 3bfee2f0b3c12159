"""The sweep for a label, on a model."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from layerprobe.probes.registry import probe_kind
from layerprobe.results.outcome import Outcome
from layerprobe.settings.sweep import SweepSettings
from layerprobe.site import Site
from layerprobe.studies.inputs.extraction import Extraction, run_extractions
from layerprobe.studies.inputs.preparation import Prepared, announce, prepare
from layerprobe.studies.inputs.training_hashes import HASHES_PATH, training_hashes
from layerprobe.studies.sweep.arrays import sweep_arrays
from layerprobe.studies.sweep.labels.experiment import LabelExperiment
from layerprobe.studies.sweep.loop import run_sweep
from layerprobe.studies.sweep.model_subject import model_subject, planned_extractions
from layerprobe.studies.sweep.token_evidence import with_token_evidence

__all__ = ["sweep", "sweep_arrays", "sweep_extractions"]


def sweep(model: Any, data: Any, settings: SweepSettings, executor: Executor | None = None) -> Outcome:
    probe_kind(settings)  # a mistake in it should not wait for the model to load
    prepared = prepare(model, data, settings)
    targets = prepared.targets
    sites = prepared.at_every_offset(prepared.model.choose_sites(settings.layers, settings.site))
    widths = {site: prepared.model.width(site.in_model) * targets.spans.shape[1] for site in sites}
    experiment = LabelExperiment(
        targets,
        settings,
        widths,
        pieces=prepared.word_pieces(),
        word_is_hidden=settings.mask,
        executor=executor,
    )
    announce(targets, settings.folds)
    states, *twins = run_extractions(sweep_extractions(prepared, settings), executor)
    if settings.conditional:
        experiment.layer_0 = prepared.source(states, prepared.at_every_offset([Site(0)]))
    subject = model_subject("sweep", prepared, data, settings, sites, states, twins, executor)
    outcome = run_sweep(subject, experiment, settings)
    trained = experiment.split_for(outcome.result)
    outcome = with_token_evidence(outcome, prepared, subject.states, trained)
    hashes = training_hashes(prepared.corpus, trained, settings.group)
    return replace(outcome, files={**outcome.files, HASHES_PATH: hashes})


def sweep_extractions(prepared: Prepared, settings: SweepSettings) -> list[Extraction]:
    """The model's states, then its untrained twin's if they are wanted."""
    sites = prepared.model.choose_sites(settings.layers, settings.site)
    # Without a visible word for the floor to know, only an untrained model shows what comes free.
    needs_twin = prepared.targets.unit in ("sentence", "text_pair") or settings.mask or bool(settings.twins)
    wants_twin = needs_twin if settings.untrained is None else settings.untrained
    return planned_extractions(prepared, settings, sites, wants_twin, with_layer_0=settings.conditional)
