"""The sweep for a label, on states from anywhere."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from layerprobe.activations.sources import GivenFeatures
from layerprobe.data.targets.arrays import array_targets
from layerprobe.errors import LayerprobeError, listing
from layerprobe.results.outcome import Outcome
from layerprobe.results.provenance import ModelRecord
from layerprobe.settings.sweep import ArraySettings
from layerprobe.site import Site
from layerprobe.studies.inputs.arrays import array_sites, checked_features, precision_warnings
from layerprobe.studies.inputs.preparation import announce
from layerprobe.studies.sweep.array_origin import ArrayOrigin
from layerprobe.studies.sweep.experiment import Subject
from layerprobe.studies.sweep.labels.experiment import LabelExperiment
from layerprobe.studies.sweep.loop import run_sweep


def sweep_arrays(
    states: Any, columns: Mapping[str, Any], settings: ArraySettings, origin: ArrayOrigin
) -> Outcome:
    """`columns` holds the labels, and any groups, keys and split."""
    if settings.untrained or settings.twins:
        raise LayerprobeError("--untrained needs the model. Capture an untrained copy and sweep it as well.")
    if settings.folds and columns.get("split") is not None:
        raise LayerprobeError(
            "--folds tests every row in turn, so it takes no --split. Leave out one of them."
        )
    targets = origin.naming(array_targets(**columns, seed=settings.seed, regression=settings.regression))
    keys = array_sites(states, settings.order)
    sites = _chosen_sites(keys, settings)
    features = {site: checked_features(states, keys[site], len(targets)) for site in sites}
    widths = {site: matrix.shape[1] for site, matrix in features.items()}
    ordered = bool(settings.order) or sites[0].name is None
    warnings = [warning for site in sites for warning in precision_warnings(features[site], keys[site])]
    # An array's offset only names it: every array has the same rows, and the same keys.
    targets = replace(targets, neighbours={site.offset: targets.spans[:, 0] for site in sites if site.offset})
    experiment = LabelExperiment(targets, settings, widths)
    if settings.conditional:
        bases = _layer_0(keys, sites)
        experiment.layer_0 = GivenFeatures(
            {s: checked_features(states, keys[s], len(targets)) for s in bases}
        )
        if not ordered:
            warnings.append(
                f"Named arrays have no layer 0, so --conditional took the first, {keys[bases[0]]}, as its base. "
                "Name the order yourself with --order."
            )
    announce(targets, settings.folds)
    subject = Subject(
        states=GivenFeatures(features),
        model=ModelRecord(name=origin.states, depth=None, width=max(widths.values())),
        command=origin.command,
        data_name=origin.data,
        ordered=ordered,
        warnings=tuple(warnings),
    )
    return run_sweep(subject, experiment, settings)


def _chosen_sites(keys: Mapping[Site, Any], settings: ArraySettings) -> list[Site]:
    layers = sorted({site.layer for site in keys})
    if missing := set(settings.layers or ()) - set(layers):
        raise LayerprobeError(
            f"There is no layer {listing(sorted(missing))}. The states have {listing(layers)}."
        )
    return [site for site in keys if site.layer in (settings.layers or layers)]


def _layer_0(keys: Mapping[Site, Any], sites: list[Site]) -> list[Site]:
    bases = [Site(0, offset=offset) for offset in sorted({site.offset for site in sites})]
    if any(base not in keys for base in bases):
        raise LayerprobeError("--conditional compares each layer with layer 0, which these states lack.")
    return bases
