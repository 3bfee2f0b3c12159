"""Evaluating a run's probes on states that come as arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from layerprobe.activations.sources import GivenFeatures
from layerprobe.data.targets.arrays import held_out_array_targets
from layerprobe.errors import LayerprobeError, listing
from layerprobe.probes.design import Features, read_in_parts
from layerprobe.results.layers import Evaluation
from layerprobe.results.outcome import Outcome
from layerprobe.settings.base import flag
from layerprobe.settings.reuse import EvaluateSettings
from layerprobe.site import Site
from layerprobe.studies.evaluate.scoring import NewEvaluation, scored_fields
from layerprobe.studies.inputs.array_files import read_arrays
from layerprobe.studies.inputs.arrays import array_sites, checked_features
from layerprobe.studies.inputs.saved_probes import stored_probe, trained_classes

_APPLICABLE = {"name", "device"}


def evaluate_arrays(
    outcome: Outcome, states: Any, labels: Any, groups: Any, settings: EvaluateSettings
) -> NewEvaluation:
    """`states` must have an array for each of the run's sites, under the same key or name."""
    _refuse_options(settings, _APPLICABLE)
    return _evaluate(outcome, states, {"labels": labels, "groups": groups}, settings, None)


def evaluate_array_file(
    outcome: Outcome, path: Path, table: Path | None, settings: EvaluateSettings
) -> NewEvaluation:
    """`--label` and `--group` name arrays of the file, or columns of the table."""
    _refuse_options(settings, _APPLICABLE | {"label", "group"})
    names = {"labels": settings.label or "labels", "groups": settings.group}
    states, columns = read_arrays(path, table, names, bool(outcome.result.data.outputs))
    return _evaluate(outcome, states, columns, settings, path)


def _evaluate(
    outcome: Outcome, states: Any, columns: dict[str, Any], settings: EvaluateSettings, path: Path | None
) -> NewEvaluation:
    result, name = outcome.result, settings.name or (path.name if path else "arrays")
    targets = held_out_array_targets(**columns, classes=trained_classes(outcome))
    if len(targets.outputs) != len(result.data.outputs):
        raise LayerprobeError(
            f"This run predicts {len(result.data.outputs)} numbers for each row, and the labels have "
            f"{len(targets.outputs)}."
        )
    features = _features_of_run(outcome, states, len(targets))
    fields = scored_fields(outcome, targets, GivenFeatures(features), name)
    # Other states for the same labels are another evaluation, and must not replace this one.
    fields["fingerprint"] += _checksum(features[result.verdict.place])
    entry = Evaluation(
        name=name,
        source=str(path.resolve()) if path else None,
        settings=settings.model_dump(mode="json", include=set(EvaluateSettings.options())),
        shared_texts=0,
        shared_groups=None,
        **fields,
    )
    return NewEvaluation(entry, settings.name is not None)


def _features_of_run(outcome: Outcome, states: Any, rows: int) -> dict[Site, Features]:
    keys = {site.name or site.key: key for site, key in array_sites(states).items()}
    keys |= {str(key): key for key in states}
    features = {}
    for site in (entry.place for entry in outcome.result.layers):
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
