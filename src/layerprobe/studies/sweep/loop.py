"""The one loop of every sweep: fit each site, set it beside its rivals, and judge the one that dev chose."""

from typing import Any

from layerprobe.activations.sources import StateSource
from layerprobe.evidence.comparisons import find_peaks
from layerprobe.evidence.verdict import Circumstances, judge
from layerprobe.progress import log
from layerprobe.results.layers import CrossValidation, FoldResult, LayerResult
from layerprobe.results.outcome import Outcome
from layerprobe.results.provenance import Method
from layerprobe.results.record import site_fields
from layerprobe.results.result import Result
from layerprobe.settings.sweep import ProbeSettings, StructureSettings
from layerprobe.site import Site
from layerprobe.studies.sweep.experiment import Choice, Experiment, Fit, Subject, along
from layerprobe.studies.sweep.records import data_record, method_record
from layerprobe.studies.sweep.standings import Standings

_CLOSE_LEAD = 0.15  # a smaller lead over one untrained model may be the luck of its weights
_TWINS_FOR_A_CLOSE_LEAD = 4


def run_sweep(
    subject: Subject, experiment: Experiment[Fit], settings: ProbeSettings | StructureSettings
) -> Outcome:
    states = subject.states
    fits = experiment.fit_sites(states)
    states.rest()
    choice = Choice(tuple(experiment.choose(fits)))
    width = max(map(states.width, states.sites))
    standings = Standings(experiment, fits, experiment.fit_baselines(width), subject.ordered)
    _add_twins(standings, subject, choice, settings.twins)

    paths = {site: (site,) * len(choice.sites) for site in fits}
    entries = {site: _entry(standings, site, path, choice) for site, path in paths.items()}
    examination = experiment.examine(states, fits, standings.baselines_along(choice.sites), choice)
    judged = _judged_entry(standings, entries, choice, examination.measures)
    cross_validation = _cross_validation(standings, judged, choice)
    if cross_validation is None:
        entries[choice.site] = judged

    extras = experiment.extras(states, fits, choice)
    targets, resampler = extras.targets, experiment.resampler
    warnings = [*subject.warnings, *extras.warnings]
    for warning in warnings:
        log.warning("%s", warning)
    twins = len(standings.twins) or None
    method = method_record(subject, targets, settings, resampler, twins=twins, **extras.method)
    data = data_record(subject, targets, extras.folds, choice.saved_fold, **extras.data)
    circumstances = Circumstances(
        groups=resampler.count,
        control_at_ceiling=examination.control_at_ceiling,
        converged=examination.converged,
        split_is_given=data.split_unit == "given",
        ranks_across_folds=examination.ranks_across_folds,
        tests_context=_tests_context(method, list(entries.values()), judged),
    )
    result = Result(
        metric=experiment.metric,
        model=subject.model,
        method=method,
        data=data,
        baselines=standings.recorded_baselines(),
        best_baseline=standings.best_baseline,
        layers=list(entries.values()),
        ordered=subject.ordered,
        cross_validation=cross_validation,
        peaks=find_peaks({site: standings.scored(path) for site, path in paths.items()}, choice.site),
        verdict=judge(judged, experiment.metric, circumstances),
        alignment=subject.alignment,
        notes=[*targets.notes, *subject.notes],
        warnings=[*targets.warnings, *warnings],
        **extras.result,
    )
    return Outcome(result, extras.predictions, extras.files)


def _tests_context(method: Method, entries: list[LayerResult], judged: LayerResult) -> bool:
    """Whether setting the judged site beside layer 0 can say if context helps."""
    if method.layer_0_sees_one_token or not any(entry.layer for entry in entries):
        return False
    leaders = [entry for entry in (judged, *entries) if entry.over_layer_0 and entry.over_layer_0.above_zero]
    return not leaders or leaders[0] is judged  # where only other sites lead, one site cannot speak for all


def _add_twins(standings: Standings[Fit], subject: Subject, choice: Choice, asked: int | None) -> None:
    """One untrained model, and more if the user asks or if the lead over that one is a close call."""
    if subject.twin is None:
        return
    _add_twin(standings, subject.twin(0))
    count = asked or 1
    if asked is None and _is_close_call(standings, choice):
        count = _TWINS_FOR_A_CLOSE_LEAD
        log.info(
            "The lead over the untrained model is small, so %d more are probed (see `--twins`).", count - 1
        )
    for number in range(1, count):
        _add_twin(standings, subject.twin(number))


def _add_twin(standings: Standings[Fit], states: StateSource) -> None:
    standings.add_twin(standings.experiment.fit_untrained(states, len(standings.twins)))
    states.rest()


def _is_close_call(standings: Standings[Fit], choice: Choice) -> bool:
    lead = standings.lead_over_untrained(choice.sites).estimate()
    return lead.above_zero and lead.value < _CLOSE_LEAD


def _entry(standings: Standings[Fit], site: Site, path: tuple[Site, ...], choice: Choice) -> LayerResult:
    details = standings.experiment.details(along(standings.fits, path), choice)
    return LayerResult(**site_fields(site), **standings.compared(path), **details)


def _judged_entry(
    standings: Standings[Fit], entries: dict[Site, LayerResult], choice: Choice, measures: dict[str, Any]
) -> LayerResult:
    """Each fold read at the site that it chose, with the measures that only the verdict needs."""
    is_unanimous = len(set(choice.sites)) == 1
    entry = entries[choice.site] if is_unanimous else _entry(standings, choice.site, choice.sites, choice)
    measures = entry.measures | measures
    if standings.twins:
        measures["over_best_untrained"] = standings.lead_over_best_untrained(choice.sites).estimate()
    return entry.model_copy(update={"measures": measures})


def _cross_validation(
    standings: Standings[Fit], judged: LayerResult, choice: Choice
) -> CrossValidation | None:
    if len(choice.sites) == 1:
        return None
    folds = [
        FoldResult(**site_fields(site), **standings.experiment.fold_details(fit))
        for site, fit in zip(choice.sites, along(standings.fits, choice.sites), strict=True)
    ]
    return CrossValidation(folds=folds, saved_fold=choice.saved_fold, chosen=judged)
