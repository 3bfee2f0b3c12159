"""Amnesic probing: erase a property from the live model, and compare the damage with matched controls."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from layerprobe.data.targets import Targets
from layerprobe.errors import LayerprobeError, listing
from layerprobe.evidence.bootstrap import SIGNIFICANT, Resampler, Statistic, across_seeds, holm, weakest_p
from layerprobe.evidence.verdict import interval
from layerprobe.interventions.behaviour import (
    ACCURACY,
    KL,
    LOSS,
    Behaviour,
    metric_values,
    own_behaviour,
    user_behaviour,
)
from layerprobe.interventions.edits import eraser_path
from layerprobe.interventions.erasers import scaled_to
from layerprobe.interventions.trials import Edit, layer_groups
from layerprobe.models.heads import head_of
from layerprobe.results.interventions import ClassDamage, Erasure
from layerprobe.results.outcome import Outcome
from layerprobe.results.result import Result
from layerprobe.settings.reuse import EraseSettings
from layerprobe.studies.erasure_fitting import ErasureFitting, FittedErasure
from layerprobe.studies.preparation import reopen, require_editable

_MUCH_SURVIVES = 0.5


def erase(
    outcome: Outcome, settings: EraseSettings, model: Any, data: Any, metric: Callable[[Any, Any], Any] | None
) -> Callable[[Outcome], Outcome]:
    """Do the work, and return the function that adds it to a run."""
    result = outcome.result
    require_editable(result)
    if result.data.outputs and settings.method != "leace":
        raise LayerprobeError(f"{result.method.label} is a number, and only --method leace erases numbers.")
    prepared = reopen(result, model, data, settings, with_head="if_saved" if metric else True)
    loaded, targets = prepared.model, prepared.targets
    layers = loaded.choose_layers(settings.layers or [entry.layer for entry in result.layers])
    if metric:
        metric_values(loaded, metric)  # a mistake in it should not wait for the fit
    fitting = ErasureFitting(
        prepared, result, settings, masks=not metric and head_of(loaded) == "masked_token"
    )
    fitted = fitting.fit(layers)
    groups = layer_groups(layers, together=settings.scrub)
    edits = matched_edits(groups, fitted)
    if metric:
        behaviour = user_behaviour(loaded, metric, edits, fitted[layers[0]].eraser.spares_first)
    else:
        texts = fitting.texts(targets.rows_of("test"), "measure")
        behaviour = own_behaviour(loaded, targets, texts, settings.measure_tokens, edits)
    entries = [_entry(group, fitted, behaviour, targets, settings) for group in groups]
    files = {
        eraser_path(settings.method, k, settings.scrub): fit.eraser.to_bytes() for k, fit in fitted.items()
    }
    return partial(_with_erasures, entries, files)


def matched_edits(groups: list[tuple[int, ...]], fitted: Mapping[int, FittedErasure]) -> dict[tuple, Edit]:
    """For each group of layers: the real edit, and every draw of both controls at its size."""
    edits: dict[tuple, Edit] = {}
    for group in groups:
        edits[group, "real", 0] = {layer: fitted[layer].eraser.shift for layer in group}
        for kind in ("random", "control"):
            for draw in range(len(fitted[group[0]].random)):
                edits[group, kind, draw] = {
                    layer: scaled_to(getattr(fitted[layer], kind)[draw], fitted[layer].size)
                    for layer in group
                }
    return edits


def _entry(
    group: tuple[int, ...],
    fitted: Mapping[int, FittedErasure],
    behaviour: Behaviour,
    targets: Targets,
    settings: EraseSettings,
) -> Erasure:
    base, rows = behaviour.base, behaviour.text_rows
    if rows is None:
        resampler = Resampler(np.arange(len(base)), settings.seed)
    else:
        resampler = Resampler.over(
            targets.groups[rows], targets.sentences[rows], targets.group_unit, settings.seed
        )
    has_predictions = base.shape[1] > 1

    def change(kind: str, column: int = LOSS, mask: np.ndarray | None = None) -> Statistic:
        draws = [values for key, values in behaviour.edited.items() if key[:2] == (group, kind)]
        return across_seeds([resampler.mean((values - base)[:, column], mask) for values in draws])

    by_class = []
    if behaviour.own_rows is not None and not targets.is_regression:
        labels = np.where(behaviour.own_rows >= 0, targets.labels[behaviour.own_rows], "")
        for name in sorted(set(labels) - {""}):
            mask = labels == name
            by_class.append(
                ClassDamage(
                    name=name,
                    rows=mask.sum(),
                    increase=change("real", LOSS, mask).estimate(),
                    random_increase=change("random", LOSS, mask).value,
                    control_increase=change("control", LOSS, mask).value,
                    accuracy_change=change("real", ACCURACY, mask).value,
                    kl=change("real", KL, mask).value,
                )
            )
    real, random, control = change("real"), change("random"), change("control")
    fit = max((fitted[layer] for layer in group), key=lambda fit: fit.after)
    place = "scrub-" + "_".join(map(str, group)) if settings.scrub else f"layer{group[0]}"
    return Erasure(
        id=f"{settings.method}-{place}" + ("" if has_predictions else f"-{behaviour.metric}"),
        settings=settings.model_dump(mode="json"),
        layers=list(group),
        scrub=settings.scrub,
        method=settings.method,
        rank=fit.eraser.rank,
        rounds=fit.rounds,
        probe_before=fit.before,
        probe_after=fit.after,
        probe_after_pooled=fit.after_pooled,
        probe_chance=fit.chance,
        surviving_share=fit.surviving_share,
        metric=behaviour.metric,
        base=base[:, LOSS].mean(),
        increase=real.estimate(),
        random_increase=random.estimate(),
        control_increase=control.estimate(),
        over_random=(real - random).estimate(),
        over_control=(real - control).estimate(),
        uncorrected_p=weakest_p([real, real - random, real - control]),
        p_value=None,
        beats_controls=False,
        base_accuracy=base[:, ACCURACY].mean() if has_predictions else None,
        accuracy_change=change("real", ACCURACY).estimate() if has_predictions else None,
        kl=change("real", KL).estimate() if has_predictions else None,
        by_class=by_class,
        edit_size=fit.size,
        fitted_rows=fit.rows,
        measured_rows=len(base),
        outliers=max(fitted[layer].outliers for layer in group),
        text="",
    )


def _with_erasures(new: list[Erasure], files: dict[str, bytes], outcome: Outcome) -> Outcome:
    """Every erasure in the run counts toward the correction, or trying layers one by one would evade it."""
    result = outcome.result
    entries = [old for old in result.erasure if old.id not in {entry.id for entry in new}] + new
    judged = []
    for entry, p in zip(entries, holm([entry.uncorrected_p for entry in entries]), strict=True):
        entry = entry.model_copy(update={"p_value": p, "beats_controls": p is not None and p < SIGNIFICANT})
        judged.append(entry.model_copy(update={"text": _describe(entry)}))
    tested = any(entry.p_value is not None for entry in judged)
    causal = "used" if any(e.beats_controls for e in judged) else "no_effect_found" if tested else "untested"
    update = {
        "erasure": judged,
        "verdict": result.verdict.model_copy(update={"causal": causal}),
        "findings": result.findings | {"erasure": _finding(result, judged, causal)},
    }
    return replace(outcome, result=result.model_copy(update=update), files={**outcome.files, **files})


def _where(entry: Erasure) -> str:
    return f"layers {listing(entry.layers)} at once" if entry.scrub else f"layer {entry.layers[0]}"


def _damage(entry: Erasure) -> str:
    return (
        f"Erasing it at {_where(entry)} changes {entry.metric.replace('_', ' ')} "
        f"by {interval(entry.increase, '+.3f')}, "
        f"against {entry.random_increase.value:+.3f} for random subspaces and {entry.control_increase.value:+.3f} "
        "for control labels at the same size."
    )


def _describe(entry: Erasure) -> str:
    outcome = "That beats both." if entry.beats_controls else "That does not reliably beat both."
    pooled = ""
    if entry.probe_after_pooled is not None:
        pooled = f" Reading words as the run's probe does, and not each piece, it gets {entry.probe_after_pooled:.3f}."
    survival = "" if entry.surviving_share is None else f": {entry.surviving_share:.0%} of its lead survives"
    return (
        f"{_damage(entry)} {'There are too few texts to compare them.' if entry.p_value is None else outcome} "
        f"A fresh probe on unseen rows goes from {entry.probe_before:.3f} to {entry.probe_after:.3f}, where "
        f"guessing gets {entry.probe_chance:.3f}{survival}.{pooled}"
    )


def _finding(result: Result, entries: list[Erasure], causal: str) -> str:
    label = result.method.label
    winners = [entry for entry in entries if entry.beats_controls]
    top = max(winners or entries, key=lambda entry: min(entry.over_random.value, entry.over_control.value))
    if causal == "used":
        places = sorted({entry.layers[0] for entry in winners if not entry.scrub})
        where = [f"at layer{'s' * (len(places) > 1)} {listing(places, 100)}"] if places else []
        where += ["when scrubbed"] * any(entry.scrub for entry in winners)
        opening = f"The model uses {label}: erasing it hurts more than both controls {' and '.join(where)}."
    elif causal == "no_effect_found":
        opening = f"No effect found: erasing {label} does not reliably hurt more than both controls."
    else:
        opening = f"Too few texts were measured to tell whether the model uses {label}."
    caveat = ""
    if causal != "used" and (top.surviving_share or 0) > _MUCH_SURVIVES:
        caveat = (
            f" The erasure was weak, though: {top.surviving_share:.0%} of a fresh probe's lead survives it."
        )
    return f"{opening} {_damage(top)}{caveat}"
