"""The `patch` study, from a model and pairs to its outcome."""

from dataclasses import replace
from typing import Any

from layerprobe.data.counterfactuals import Counterfactuals
from layerprobe.data.readers.patch_pairs import read_counterfactuals
from layerprobe.errors import LayerprobeError, listing
from layerprobe.evidence.bootstrap import LEAST_GROUPS
from layerprobe.interventions.patch.das import control_tokens
from layerprobe.interventions.patch.effects import unedited_odds
from layerprobe.interventions.patch.passes import Engine
from layerprobe.interventions.patch.questions import EncodedPairs, encode_pairs
from layerprobe.interventions.patch.shortcuts import proved_shortcuts
from layerprobe.interventions.patch.states import region_states
from layerprobe.models.fast.kernels import with_fast_kernels
from layerprobe.models.heads import head_of
from layerprobe.models.layout import whole_of
from layerprobe.models.loading import load_model
from layerprobe.models.model import Model
from layerprobe.models.runner import default_batch_tokens
from layerprobe.progress import log
from layerprobe.results.outcome import Outcome
from layerprobe.results.patching import PatchSummary
from layerprobe.results.record import site_fields
from layerprobe.results.result import Peak, Peaks, Result, Verdict
from layerprobe.settings.model import LoadSettings
from layerprobe.settings.patch import PatchSettings
from layerprobe.studies.patch import records
from layerprobe.studies.patch.folds import Folds
from layerprobe.studies.patch.judging import LEAST_PAIRS, Judge, judged_method, route
from layerprobe.studies.patch.measuring import SwapMeasurer, pairs_to_turn


def patch(source: Any, given: Any, settings: PatchSettings) -> Outcome:
    data = read_counterfactuals(given, settings)
    positions = _positions(data, settings)
    folds = Folds.of([pair.group for pair in data.pairs], settings.seed)
    methods, too_few = _methods_that_can_run(data, folds, settings)
    for note in (*data.notes, *(f"Left out: {count:,} ({why})." for why, count in data.dropped.items())):
        log.info("%s", note)
    warnings = _announced([*data.warnings, *too_few])

    model = _causal_model(source, settings)
    sites = list(dict.fromkeys(map(whole_of, model.choose_sites(settings.layers, settings.site))))
    pairs = encode_pairs(model, data.pairs, positions, settings.bos)
    _require_something_to_swap(pairs, data)
    trainer = Engine(model, proved_shortcuts(model), settings.batch_tokens or default_batch_tokens(model))
    engine = replace(trainer, model=with_fast_kernels(model))

    odds = unedited_odds(engine, pairs.questions)
    judge = Judge(folds, odds, positions, settings.seed)
    warnings += _announced([] if judge.does_task else [_cannot_do_task(model, judge)])

    turn = pairs_to_turn(engine, pairs, data.pairs)
    pairs = pairs if turn is None else pairs.turned(turn)
    control = control_tokens(model, pairs, settings.seed) if "das" in methods else []
    measurer = SwapMeasurer(engine, trainer, pairs, region_states(engine, pairs, sites), folds, settings)
    measured = measurer.measure(methods, control)
    cells = {method: judge.cells(measured, method) for method in measured.effects}
    chosen = [judge.chosen(measured, method) for method in cells]
    summary = PatchSummary(
        pairs=len(data.pairs),
        example=records.example(data),
        accuracy=judge.accuracy,
        gap=judge.gap,
        does_task=judge.does_task,
        two_classes=turn is not None,
        turned=0 if turn is None else int(turn.sum()),
        chosen=chosen,
        judged=judged_method(chosen, judge.gap, two_classes=turn is not None),
        route=route(cells["whole"]),
        control_continuations=[model.tokenizer.decode([token]) for token in control],
    )
    verdict = _verdict(summary)
    result = Result(
        metric="log_odds",
        model=model.record(),
        method=records.method_record(model.name, given, data, folds, settings, pairs.has_bos),
        data=records.data_record(data, folds),
        baselines={},
        best_baseline="",
        layers=[],
        peaks=Peaks(score=Peak(**site_fields(verdict.place), ties=[]), selectivity=None),
        verdict=verdict,
        patching=[cell for own in cells.values() for cell in own],
        patch_summary=summary,
        notes=list(data.notes),
        warnings=warnings,
    )
    return Outcome(result, records.predictions(data, folds, odds))


def _positions(data: Counterfactuals, settings: PatchSettings) -> list[int]:
    positions = list(settings.positions or range(data.regions))
    if missing := [position for position in positions if position >= data.regions]:
        raise LayerprobeError(
            f"The pairs have regions 0 to {data.regions - 1}, so there is no position {listing(missing)}. "
            "Choose others with `--positions`."
        )
    return positions


def _methods_that_can_run(
    data: Counterfactuals, folds: Folds, settings: PatchSettings
) -> tuple[tuple[str, ...], list[str]]:
    """The directions to fit, with a warning if there is too little data for them or for intervals."""
    if folds.group_count >= LEAST_GROUPS and len(data.pairs) >= LEAST_PAIRS:
        return settings.directions, []
    remedy = "Add pairs, and a group column that names what is independent, such as the word that differs."
    if folds.group_count > 1 or not settings.directions:
        return settings.directions, [
            f"Intervals need {LEAST_PAIRS} pairs in {LEAST_GROUPS} groups, and there are only "
            f"{len(data.pairs):,} in {folds.group_count:,}. {remedy}"
        ]
    cause = "A direction must be tested on other groups than it is fitted on, and there is only one group"
    if "method" in settings.model_fields_set:
        raise LayerprobeError(f"{cause}. {remedy} Or give `--method whole`.")
    return (), [f"{cause}, so only the whole state was swapped. {remedy}"]


def _causal_model(source: Any, settings: PatchSettings) -> Model:
    model = load_model(source, settings.part(LoadSettings), with_head="if_saved")
    if not model.sites.causal:
        raise LayerprobeError(
            f"{model.name} is not a causal model, and patching measures the odds of what comes next. Use a "
            "causal language model, such as gpt2. For a masked one, sweep it and then run `erase --on`."
        )
    try:
        predicts_tokens = head_of(model) == "next_token"
    except LayerprobeError:
        predicts_tokens = False
    if not predicts_tokens:
        raise LayerprobeError(
            f"{model.name} has no language-model head, so it gives no odds for a continuation. Use a checkpoint "
            "that has one, or load it with AutoModelForCausalLM."
        )
    return model


def _require_something_to_swap(pairs: EncodedPairs, data: Counterfactuals) -> None:
    if not pairs.present.any():
        raise LayerprobeError(
            f"The pairs of {data.name} do not align: each region that would be patched is empty on one side or "
            "both. A swap needs words on both sides."
        )


def _cannot_do_task(model: Model, judge: Judge) -> str:
    return (
        f"{model.name} cannot do this task unedited, as far as these pairs show: its accuracy is "
        f"{judge.accuracy.value:.0%}, where chance is 50%, and its log odds differ between the sides by "
        f"{judge.gap.value:.2f}. Check that each continuation is on its own side, or "
        "try a larger model."
    )


def _announced(warnings: list[str]) -> list[str]:
    """Said at once, since the slow work is still to come."""
    for warning in warnings:
        log.warning("%s", warning)
    return warnings


def _verdict(summary: PatchSummary) -> Verdict:
    chosen = summary.judged_patch
    causal = "used" if chosen.reliable else "no_effect_found"
    if not summary.does_task or chosen.effect.low is None:
        causal = "untested"
    return Verdict(**site_fields(chosen.place), level="untested", contextual=None, causal=causal)
