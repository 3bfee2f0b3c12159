"""A run's probes, unchanged, on another labelled set."""

from dataclasses import replace
from typing import Any

import numpy as np

from layerprobe.data.corpus import Corpus
from layerprobe.data.selection import build_targets, group_values
from layerprobe.errors import LayerprobeError
from layerprobe.evidence.bootstrap import Resampler
from layerprobe.evidence.detection import auroc, detection
from layerprobe.evidence.measures import estimate
from layerprobe.evidence.predictions import predict
from layerprobe.evidence.scores import Scorer
from layerprobe.evidence.task import class_numbers
from layerprobe.evidence.verdict import METRIC_NAMES, interval, is_inverted
from layerprobe.results.layers import EvaluatedLayer, Evaluation
from layerprobe.results.outcome import Outcome
from layerprobe.results.result import Result
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.reuse import EvaluateSettings
from layerprobe.settings.sweep import SweepSettings
from layerprobe.studies.new_data import read_like_run
from layerprobe.studies.preparation import align_targets, model_of, settings_of
from layerprobe.studies.records import stored_probe
from layerprobe.studies.storing import Extraction, run_extractions
from layerprobe.studies.training_marks import MARKS_PATH, shared_with_training


def evaluate(outcome: Outcome, data: Any, settings: EvaluateSettings, model: Any = None) -> Evaluation:
    result = outcome.result
    trained = settings_of(result, settings)
    corpus = read_like_run(data, settings, trained, result)
    if only_test := len({text.split for text in corpus.texts}) > 1:
        corpus = replace(corpus, texts=tuple(text for text in corpus.texts if text.split == "test"))
    classes = trained_classes(outcome)
    choices = _target_settings(corpus, settings, trained, result)
    targets = build_targets(corpus, choices, held_out=True, classes=classes or None)
    if (targets.unit, len(targets.outputs)) != (result.method.unit, len(result.data.outputs)):
        raise LayerprobeError(
            f"This run's probes predict {result.method.label} for each {result.method.unit}, but {corpus.name} "
            f"gives {targets.label} for each {targets.unit}. Choose the matching column with --label."
        )
    prepared = align_targets(
        corpus, targets, model_of(result, model, trained), trained.model_copy(update={"by": ()})
    )
    targets, layers = prepared.targets, [entry.layer for entry in result.layers]
    (states,) = run_extractions([Extraction(prepared.model, prepared.encoding, layers, trained, corpus.name)])
    gold = class_numbers(targets.labels, classes) if classes else targets.labels
    resampler = Resampler.over(targets.groups, targets.sentences, targets.group_unit, trained.seed)
    scorer = Scorer(result.metric, resampler)
    entries = []
    for entry in result.layers:
        probe = stored_probe(outcome, entry.layer)
        said = predict([probe], prepared.features(states, entry.layer), np.arange(len(gold)), gold[None])
        if (score := estimate(scorer.score(gold, said.predicted[0]))) is None:
            raise LayerprobeError(
                f"{targets.label} is the same in every row of {corpus.name}, so R² is undefined."
            )
        extras: dict[str, Any] = {}
        if classes:
            extras["balanced_accuracy"] = estimate(scorer.balanced_accuracy(gold, said.predicted[0]))
        if said.odds is not None and entry.detection:
            extras["auroc"] = estimate(auroc(resampler, gold, said.odds))
            extras["detection"] = detection(
                resampler, gold, said.odds, entry.detection.threshold, tuple(classes)
            )
        inverted = is_inverted(score, extras.get("auroc"), result.metric, 1 / max(1, len(classes)))
        entries.append(EvaluatedLayer(layer=entry.layer, score=score, inverted=inverted, **extras))
    texts, groups = shared_with_training(outcome.files[MARKS_PATH], corpus, targets, choices.group)
    majority = np.full(len(gold), classes.index(result.data.majority)) if result.data.majority else None
    evaluation = Evaluation(
        name=settings.name or corpus.name,
        rows=len(targets),
        chance=None if majority is None else scorer.score(gold, majority).value,
        shared_texts=texts,
        shared_groups=groups if trained.group else None,
        dropped_reasons=dict(targets.dropped),
        layers=entries,
        text="",
    )
    return evaluation.model_copy(update={"text": _describe(evaluation, result, only_test, trained.group)})


def trained_classes(outcome: Outcome) -> list[str]:
    """The classes that the probes can predict; empty for regression."""
    _, bias = stored_probe(outcome, outcome.result.verdict.layer).maps[-1]
    return outcome.result.data.classes[: len(bias)]


def _target_settings(
    corpus: Corpus, given: EvaluateSettings, trained: SweepSettings, result: Result
) -> TargetSettings:
    options = trained.part(TargetSettings).model_dump() | {"control_key": None, "by": (), "decimal": None}
    options["regression"] = bool(result.data.outputs)
    if trained.group and not group_values(corpus, trained.group):
        options["group"] = None
    return TargetSettings.of(options | given.part(TargetSettings).model_dump(exclude_defaults=True))


def _describe(evaluation: Evaluation, result: Result, only_test: bool, group: str | None) -> str:
    at = {entry.layer: entry for entry in evaluation.layers}[result.verdict.layer]
    text = (
        f"On {'the test split of ' * only_test}{evaluation.name}, layer {at.layer} (chosen on the original dev "
        f"set) has {METRIC_NAMES[result.metric]} {interval(at.score)}"
    )
    text += f" and AUROC {interval(at.auroc)}" if at.auroc else ""
    text += "." if evaluation.chance is None else f"; the training majority scores {evaluation.chance:.3f}."
    if at.inverted:
        text += " The probe is inverted here: it is reliably below chance."
    if evaluation.shared_texts:
        text += f" {evaluation.shared_texts:,} of its texts are also in train."
    if evaluation.shared_groups:
        text += f" It shares {evaluation.shared_groups:,} values of {group} with train."
    return text
