"""Writing down what `patch` ran on."""

import json
from os import PathLike
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash

from layerprobe.data.counterfactuals import Counterfactuals
from layerprobe.evidence.bootstrap import RESAMPLES
from layerprobe.results.outcome import Sheet
from layerprobe.results.patching import PatchExample
from layerprobe.results.provenance import Counts, DataRecord, Method
from layerprobe.settings.patch import PatchSettings
from layerprobe.studies.patch.folds import Folds
from layerprobe.studies.sweep.records import library_versions, shell_command

_SIDES = ("base", "source")


def method_record(
    model_name: str, given: Any, data: Counterfactuals, folds: Folds, settings: PatchSettings, bos: bool
) -> Method:
    arguments = ["patch", model_name, str(given) if isinstance(given, str | PathLike) else "PAIRS"]
    return Method(
        study="patch",
        label=PurePath(data.name.removesuffix(".gz")).stem if data.source else "Base against source",
        unit="text_pair",
        probe="none",
        probe_saved=False,
        folds=folds.count,
        l2=None,
        steps=settings.das_steps if "das" in settings.method else 0,
        rule="last",
        bos=bos,
        seed=settings.seed,
        control_seeds=[],
        control_key=None,
        resamples=RESAMPLES,
        resample_unit=data.group_unit,
        resample_count=folds.group_count,
        settings=settings.model_dump(mode="json", include=set(settings.options())),
        versions=library_versions(),
        command=shell_command(arguments, settings.model_dump(exclude_defaults=True), settings),
    )


def data_record(data: Counterfactuals, folds: Folds) -> DataRecord:
    """Its counts are the pairs of the first fold's split."""
    content = [
        [(s.text, s.regions, s.continuation) for s in pair.sides] + [pair.group] for pair in data.pairs
    ]
    fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(content).encode())
    train, dev, test = (int(pairs.sum()) for pairs in folds.split(0))
    split_text = (
        f"The pairs were divided by {data.group_unit} into {folds.count} folds, and each was tested once."
    )
    return DataRecord(
        name=data.name,
        source=data.source,
        fingerprint=fingerprint,
        test_fingerprint=fingerprint,
        counts=Counts(train=train, dev=dev, test=test),
        split_unit=data.group_unit,
        split_text=split_text if folds.count > 1 else "The pairs make one group, so they were not divided.",
        overlap=None,
        dropped=sum(data.dropped.values()),
        dropped_reasons=data.dropped,
        classes=list(_SIDES),
    )


def example(data: Counterfactuals) -> PatchExample:
    """The first of the pairs that fill most regions."""
    pair = min(data.pairs, key=lambda pair: sum(side.regions.count(None) for side in pair.sides))
    return PatchExample(
        base=pair.base.region_texts,
        source=pair.source.region_texts,
        base_next=pair.base.continuation,
        source_next=pair.source.continuation,
    )


def predictions(data: Counterfactuals, folds: Folds, odds: np.ndarray) -> Sheet:
    """What the unedited model makes of each side."""
    header = ["pair", "side", "fold", "group", "sentence", "own_next", "other_next", "log_odds"]
    rows = []
    for number, (pair, fold) in enumerate(zip(data.pairs, folds.tested_in.tolist(), strict=True)):
        for side, (own, other) in enumerate([pair.sides, pair.sides[::-1]]):
            texts = [pair.group, own.text, own.continuation, other.continuation]
            rows.append([number, _SIDES[side], fold, *texts, round(float(odds[2 * number + side]), 5)])
    return header, rows
