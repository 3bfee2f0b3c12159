"""Amnesic probing: erase a property from the live model, and compare the damage with matched controls."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.evidence.bootstrap import Resampler, Statistic, across_seeds, weakest_p
from layerprobe.folders import file_name
from layerprobe.interventions.erase.behaviour import (
    ACCURACY,
    KL,
    LOSS,
    Behaviour,
    metric_values,
    own_behaviour,
    user_behaviour,
)
from layerprobe.interventions.erase.erasers import scaled_to
from layerprobe.interventions.trials import Edit, group_name, layer_groups
from layerprobe.models.heads import head_of
from layerprobe.results.interventions import ClassDamage, Erasure, rounded_base
from layerprobe.results.outcome import Outcome
from layerprobe.results.saved_edits import edit_path
from layerprobe.seeds import stable_hash
from layerprobe.settings.reuse import EraseSettings
from layerprobe.studies.erase.findings import NewErasures
from layerprobe.studies.erase.fitting import ErasureFitting, FittedErasure
from layerprobe.studies.inputs.saved_run import (
    reopen,
    reopen_for_passes,
    require_editable,
)


def erase(
    outcome: Outcome, settings: EraseSettings, model: Any, data: Any, metric: Callable[[Any, Any], Any] | None
) -> NewErasures:
    """Do the work, and return it ready to be added to the run."""
    result = outcome.result
    require_editable(result)
    if result.data.outputs and settings.method != "leace":
        raise LayerprobeError(f"{result.method.label} is a number, and only --method leace erases numbers.")
    inputs = (result, model, data, settings)
    prepared = reopen(*inputs, with_head="if_saved") if metric else reopen_for_passes(*inputs)
    loaded, targets = prepared.model, prepared.targets
    layers = loaded.choose_layers(settings.layers or [entry.layer for entry in result.layers])
    if metric:
        metric_values(loaded, metric)  # a mistake in it should not wait for the fit
    groups = layer_groups(layers, together=settings.scrub)
    draws = settings.draws or (8 if len(groups) <= 4 else 5)
    fitting = ErasureFitting(
        prepared, result, settings, draws, masks=not metric and head_of(loaded) == "masked_token"
    )
    fitted = fitting.fit(layers)
    edits = matched_edits(groups, fitted)
    if metric:
        behaviour = user_behaviour(loaded, metric, edits, fitted[layers[0]].eraser.spares_first)
    else:
        texts = fitting.texts(targets.rows_of("test"), "measure")
        behaviour = own_behaviour(loaded, targets, texts, settings.measure_tokens, edits)
    entries = [_entry(group, fitted, behaviour, targets, settings) for group in groups]
    files = {edit_path(entry, k): fitted[k].eraser.to_bytes() for entry in entries for k in entry.layers}
    return NewErasures(entries, files)


def matched_edits(groups: list[tuple[int, ...]], fitted: Mapping[int, FittedErasure]) -> dict[tuple, Edit]:
    """For each group of layers: the real edit, and every draw of both controls at its size."""
    edits: dict[tuple, Edit] = {}
    for group in groups:
        edits[group, "real", 0] = {layer: fitted[layer].eraser.shift for layer in group}
        # Higher up in a scrub, a control's states differ from the real edit's, so it cannot be matched on them.
        sizes = {k: fitted[k].eraser if k == group[0] else fitted[k].size for k in group}
        for kind in ("random", "control"):
            for draw in range(len(getattr(fitted[group[0]], kind))):
                edits[group, kind, draw] = {
                    layer: scaled_to(getattr(fitted[layer], kind)[draw], sizes[layer]) for layer in group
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
    place = f"scrub-{group_name(group)}" if settings.scrub else f"layer{group[0]}"
    place += f"-seed{settings.seed}" if settings.seed else ""
    if not has_predictions:  # two of the user's functions may share a name
        place += f"-{file_name(behaviour.metric)}-{stable_hash(rounded_base(base.mean())) % 16**4:04x}"
    of_controls = {
        f"{kind}_{name}": change(kind, column).estimate()
        for kind in ("random", "control")
        for name, column in (("accuracy_change", ACCURACY), ("kl", KL))
        if has_predictions
    }
    return Erasure(
        **of_controls,
        id=f"{settings.method}-{place}",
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
        over_random=real.beyond(random).estimate(),
        over_control=real.beyond(control).estimate(),
        uncorrected_p=weakest_p([real, real.beyond(random), real.beyond(control)]),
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
        caveat="" if rows is None else resampler.caveat(targets.group_unit),
        text="",
    )
