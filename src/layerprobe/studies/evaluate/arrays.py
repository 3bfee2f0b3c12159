"""Evaluating a run's probes on states that come as arrays."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from layerprobe.activations.sources import GivenFeatures
from layerprobe.data.targets.arrays import held_out_array_targets
from layerprobe.errors import LayerprobeError, listing
from layerprobe.probes.design import Features, read_in_parts
from layerprobe.results.alarm import Alarm
from layerprobe.results.layers import Evaluation
from layerprobe.results.outcome import Outcome
from layerprobe.settings.base import flag
from layerprobe.settings.reuse import EvaluateSettings
from layerprobe.settings.sweep import TOKEN_PROBES
from layerprobe.site import Site
from layerprobe.studies.evaluate.scoring import NewEvaluation, scored_fields, without_training_rows
from layerprobe.studies.inputs.array_files import read_arrays
from layerprobe.studies.inputs.arrays import array_sites, checked_features, identical_rows
from layerprobe.studies.inputs.saved_probes import stored_probe, trained_classes
from layerprobe.studies.inputs.training_hashes import HASHES_PATH, trained_states

_APPLICABLE = {"name", "device", "keep_training_rows"}


def evaluate_arrays(
    outcome: Outcome,
    states: Any,
    labels: Any,
    groups: Any,
    settings: EvaluateSettings,
    sites: Sequence[Site] = (),
    alarm: Alarm | None = None,
) -> NewEvaluation:
    """`states` must have an array for each of `sites`, by default the run's, under the same key or name."""
    _refuse_options(settings, _APPLICABLE)
    return _evaluate(outcome, states, {"labels": labels, "groups": groups}, settings, None, sites, alarm)


def evaluate_array_file(
    outcome: Outcome,
    path: Path,
    table: Path | None,
    settings: EvaluateSettings,
    sites: Sequence[Site] = (),
    alarm: Alarm | None = None,
) -> NewEvaluation:
    """`--label` and `--group` name arrays of the file, or columns of the table."""
    _refuse_options(settings, _APPLICABLE | {"label", "group", "encoding", "decimal"})
    names = {"labels": settings.label or "labels", "groups": settings.group}
    states, columns = read_arrays(
        path, table, names, bool(outcome.result.data.outputs), settings.encoding, settings.decimal
    )
    return _evaluate(outcome, states, columns, settings, path, sites, alarm)


def _evaluate(
    outcome: Outcome,
    states: Any,
    columns: dict[str, Any],
    settings: EvaluateSettings,
    path: Path | None,
    sites: Sequence[Site],
    alarm: Alarm | None,
) -> NewEvaluation:
    result, name = outcome.result, settings.name or (path.name if path else "arrays")
    if result.method.rule in TOKEN_PROBES:
        raise LayerprobeError(
            f"The {result.method.rule} probe reads every token of a text, and an array has one state for each row. "
            "Give texts."
        )
    targets = held_out_array_targets(**columns, classes=trained_classes(outcome))
    if len(targets.outputs) != len(result.data.outputs):
        raise LayerprobeError(
            f"This run predicts {len(result.data.outputs)} numbers for each row, and the labels have "
            f"{len(targets.outputs)}."
        )
    features = _features_of_run(
        outcome, states, len(targets), sites or [entry.place for entry in result.layers]
    )
    if columns.get("groups") is None:  # copies of one row are no further evidence
        targets = replace(targets, copies=identical_rows(list(features.values())))
    hashes, rows = outcome.files.get(HASHES_PATH), np.arange(len(targets))
    trained_on = trained_states(hashes, features) if hashes else None
    if trained_on is not None and not settings.keep_training_rows:
        targets, rows = without_training_rows(targets, trained_on, name), rows[~trained_on]
    fields = scored_fields(outcome, targets, GivenFeatures(features), name, rows=rows, alarm=alarm)
    if trained_on is None:
        fields["warnings"].append(
            "This run cannot tell its training rows by these states, so none is left out."
        )
    if alarm and alarm.at == "token":
        fields["warnings"].append(
            "The alarm is raised at any token, so its rates can be measured only on texts."
        )
    # Other states for the same labels are another evaluation, and must not replace this one.
    fields["fingerprint"] += _checksum(features[sites[0] if sites else result.verdict.place])
    entry = Evaluation(
        name=name,
        source=str(path.resolve()) if path else None,
        settings=settings.model_dump(mode="json", include=set(EvaluateSettings.options())),
        shared_texts=0 if trained_on is None else trained_on.sum(),
        shared_groups=None,
        **fields,
    )
    return NewEvaluation(entry, settings.name is not None)


def _features_of_run(outcome: Outcome, states: Any, rows: int, sites: Sequence[Site]) -> dict[Site, Features]:
    keys = {site.name or site.key: key for site, key in array_sites(states).items()}
    keys |= {str(key): key for key in states}
    features = {}
    for site in sites:
        if (wanted := site.name or site.key) not in keys:
            raise LayerprobeError(
                f"This run probed {wanted}, which the states lack. They have {listing(states)}."
            )
        features[site] = checked_features(states, keys[wanted], rows)
        if features[site].shape[1] != (width := stored_probe(outcome, site).width):
            raise LayerprobeError(
                f"The probe of {site.label} takes {width:,} features, and this array has {features[site].shape[1]:,}."
            )
    return features


def _refuse_options(settings: EvaluateSettings, applicable: set[str]) -> None:
    if given := sorted(settings.model_dump(exclude_defaults=True).keys() - applicable):
        raise LayerprobeError(
            f"{listing(map(flag, given))} is for texts, and does nothing to arrays. Leave it out."
        )


def _checksum(features: Features) -> str:
    checksum = xxhash.xxh3_64()
    for part in read_in_parts(features, np.arange(features.shape[0])):
        checksum.update(part.numpy().tobytes())
    return checksum.hexdigest()
