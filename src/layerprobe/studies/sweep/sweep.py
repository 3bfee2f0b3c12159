"""The layer sweep, on a text model or on states from anywhere."""

import re
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from layerprobe.activations.states import States, StoredFeatures
from layerprobe.data.targets.selection import array_targets
from layerprobe.errors import LayerprobeError, listing
from layerprobe.probes.design import ArrayFeatures, Features, read_in_parts
from layerprobe.results.outcome import Outcome
from layerprobe.results.provenance import ModelRecord
from layerprobe.settings.sweep import ArraySettings, SweepSettings
from layerprobe.studies.inputs.extraction import Extraction, run_extractions
from layerprobe.studies.inputs.preparation import Prepared, announce, prepare
from layerprobe.studies.inputs.training_hashes import MARKS_PATH, training_marks
from layerprobe.studies.sweep.array_origin import ArrayOrigin
from layerprobe.studies.sweep.probing import Probing, Subject, checked_task
from layerprobe.studies.sweep.records import command_line


def sweep(model: Any, data: Any, settings: SweepSettings, executor: Executor | None = None) -> Outcome:
    prepared = prepare(model, data, settings)
    targets, loaded = prepared.targets, prepared.model
    layers = loaded.choose_layers(settings.layers)
    task = checked_task(targets, settings, layers, max(loaded.sites.widths) * targets.spans.shape[1])
    announce(targets)
    states, *untrained = run_extractions(sweep_extractions(prepared, settings), executor)
    subject = Subject(
        layers={layer: prepared.features(states, layer) for layer in layers},
        layer_0=prepared.features(states, 0) if 0 in states else None,
        untrained={layer: prepared.features(twin, layer) for twin in untrained for layer in layers},
        model=loaded.record(),
        command=command_line("sweep", loaded.name, data, prepared.corpus, settings),
        data_name=prepared.corpus.name,
        corpus=prepared.corpus,
        alignment=prepared.encoding.summary,
        bos=prepared.encoding.has_bos,
    )
    outcome = Probing(subject, targets, task, settings, executor).outcome()
    marks = training_marks(prepared.corpus, targets, settings.group)
    return replace(outcome, files={**outcome.files, MARKS_PATH: marks})


def sweep_extractions(prepared: Prepared, settings: SweepSettings) -> list[Extraction]:
    """The model's states, then its untrained twin's if they are wanted."""
    model, encoding, name = prepared.model, prepared.encoding, prepared.corpus.name
    layers = model.choose_layers(settings.layers)
    extractions = [
        Extraction(model, encoding, sorted({0, *layers}) if settings.conditional else layers, settings, name)
    ]
    if settings.untrained or (
        settings.untrained is None and prepared.targets.unit in ("sentence", "text_pair")
    ):
        extractions.append(Extraction(model, encoding, layers, settings, name, untrained_seed=settings.seed))
    return extractions


def sweep_arrays(
    states: Any, columns: Mapping[str, Any], settings: ArraySettings, origin: ArrayOrigin
) -> Outcome:
    """`columns` holds the labels, and any groups, keys and split."""
    targets = origin.naming(array_targets(**columns, seed=settings.seed, regression=settings.regression))
    if settings.untrained:
        raise LayerprobeError("--untrained needs the model. Capture an untrained copy and sweep it as well.")
    keys = _layer_keys(states)
    if missing := set(settings.layers or ()) - set(keys):
        raise LayerprobeError(
            f"There is no layer {listing(sorted(missing))}. The states have {listing(keys)}."
        )
    if settings.conditional and 0 not in keys:
        raise LayerprobeError("--conditional compares each layer with layer 0, which these states lack.")
    layers = settings.layers or tuple(keys)
    needed = {*layers, *([0] if settings.conditional else [])}
    features = {layer: _checked_features(states, keys[layer], len(targets)) for layer in sorted(needed)}
    width = max(rows.shape[1] for rows in features.values())
    task = checked_task(targets, settings, layers, width)
    announce(targets)
    subject = Subject(
        layers={layer: features[layer] for layer in layers},
        layer_0=features.get(0),
        names={layer: str(key) for layer, key in keys.items() if _numbered(key) != layer},
        model=ModelRecord(name=origin.states, depth=None, width=width),
        command=origin.command,
        data_name=origin.data,
    )
    return Probing(subject, targets, task, settings, None).outcome()


def _numbered(key: Any) -> int | None:
    match = re.fullmatch(r"(?:layer_)?(\d+)", str(key))
    return int(match[1]) if match else None


def _layer_keys(states: Any) -> dict[int, Any]:
    """Numbers and `layer_N` keep their number; named layers are numbered in the order given."""
    if not isinstance(states, Mapping) or not states:
        raise LayerprobeError("The states must be a mapping from each layer to an array of rows x width.")
    numbered = {number: key for key in states if (number := _numbered(key)) is not None}
    return dict(sorted(numbered.items())) if len(numbered) == len(states) else dict(enumerate(states))


def _checked_features(states: Any, key: Any, rows: int) -> Features:
    features: Features
    if isinstance(states, States):
        features = StoredFeatures(states.shards, key, states.span_rows[states.kept][:, None])
    else:
        given = states[key]
        array = given if isinstance(given, torch.Tensor) else np.asarray(given)
        if (
            array.ndim != 2
            or not array.shape[1]
            or (isinstance(array, np.ndarray) and array.dtype.kind not in "fiub")
        ):
            raise LayerprobeError(
                f"Layer {key} must be numbers of shape rows x width, not {array.dtype} {tuple(array.shape)}. "
                "Pool or flatten it first."
            )
        features = ArrayFeatures(array)
    if features.shape[0] != rows:
        hint = " Select the labels with states.kept." if isinstance(states, States) else ""
        raise LayerprobeError(
            f"Layer {key} has {features.shape[0]:,} rows, and there are {rows:,} labels.{hint}"
        )
    done = 0
    for part in read_in_parts(features, np.arange(rows)):
        if len(bad := (~part.sum(1).isfinite()).nonzero()):
            raise LayerprobeError(
                f"Layer {key} has non-finite states (NaN or infinity) in row {done + int(bad[0])}."
            )
        done += len(part)
    return features
