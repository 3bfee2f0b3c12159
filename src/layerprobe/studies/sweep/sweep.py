"""The sweep for a label, on a model."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from layerprobe.data.targets.targets import Targets, announce
from layerprobe.models.backbones import load_backbone
from layerprobe.probes.registry import probe_kind
from layerprobe.results.outcome import Outcome
from layerprobe.results.plan import SweepPlan
from layerprobe.results.provenance import WHOLE_INPUTS
from layerprobe.settings.model import LoadSettings
from layerprobe.settings.sweep import SweepSettings
from layerprobe.studies.inputs.extraction import Extraction
from layerprobe.studies.inputs.preparation import Prepared, choose_rows, prepare_rows, read_for
from layerprobe.studies.inputs.training_hashes import HASHES_PATH, training_hashes
from layerprobe.studies.sweep.labels.experiment import LabelExperiment
from layerprobe.studies.sweep.loop import run_sweep
from layerprobe.studies.sweep.model_states import Wanted
from layerprobe.studies.sweep.model_subject import model_subject
from layerprobe.studies.sweep.planning import load_as_planned, plan_sweep
from layerprobe.studies.sweep.token_evidence import with_token_evidence


def sweep(model: Any, data: Any, settings: SweepSettings, executor: Executor | None = None) -> Outcome:
    probe_kind(settings)  # a mistake in it should not wait for the model to load
    corpus = read_for(model, data, settings)
    rows = choose_rows(corpus, settings)
    plan = plan_sweep(model, rows, settings, with_twin=_wants_twin(rows, settings))
    if corpus.medium:
        loaded = load_backbone(model, corpus.medium, settings.part(LoadSettings))
    else:
        loaded = load_as_planned(model, settings, plan)
    prepared = prepare_rows(corpus, rows, loaded, settings)
    wanted = _wanted(prepared, settings)
    targets = prepared.targets
    sites = prepared.at_every_offset(wanted.sites)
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
    with model_subject("sweep", data, wanted, plan, experiment, executor) as subject:
        experiment.layer_0 = subject.layer_0
        outcome = run_sweep(subject, experiment, settings)
        trained = experiment.split_for(outcome.result)
        outcome = with_token_evidence(outcome, prepared, subject.states, trained, experiment.measurer)
    hashes = training_hashes(prepared.corpus, trained, settings.group)
    return replace(outcome, files={**outcome.files, HASHES_PATH: hashes})


def sweep_plan(model: Any, data: Any, settings: SweepSettings) -> SweepPlan:
    """What `sweep` would do. Only the data and the model's config are read."""
    probe_kind(settings)
    rows = choose_rows(read_for(model, data, settings), settings)
    return plan_sweep(model, rows, settings, with_twin=_wants_twin(rows, settings))


def sweep_extractions(prepared: Prepared, settings: SweepSettings) -> list[Extraction]:
    """The model's states, then its untrained twin's if they are wanted."""
    return _wanted(prepared, settings).extractions()


def _wanted(prepared: Prepared, settings: SweepSettings) -> Wanted:
    sites = prepared.model.choose_sites(settings.layers, settings.site)
    return Wanted(prepared, settings, sites, _wants_twin(prepared.targets, settings), settings.conditional)


def _wants_twin(targets: Targets, settings: SweepSettings) -> bool:
    # Without a visible word for the floor to know, only an untrained model shows what comes free.
    needs_twin = targets.unit in (*WHOLE_INPUTS, "text_pair") or settings.mask or bool(settings.twins)
    return needs_twin if settings.untrained is None else settings.untrained
