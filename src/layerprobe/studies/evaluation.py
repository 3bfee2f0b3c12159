"""A run's probes, unchanged, on another labelled set."""

from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import numpy as np

from layerprobe.data.corpus import Corpus
from layerprobe.data.targets.selection import build_targets, group_values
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
from layerprobe.studies.inputs.extraction import Extraction, run_extractions
from layerprobe.studies.inputs.new_data import read_like_run
from layerprobe.studies.inputs.preparation import align_targets, announce
from layerprobe.studies.inputs.saved_run import (
    model_of,
    settings_of,
    stored_probe,
    trained_classes,
)
from layerprobe.studies.inputs.training_hashes import MARKS_PATH, shared_with_training
from layerprobe.studies.sweep.records import data_fingerprint


def evaluate(outcome: Outcome, data: Any, settings: EvaluateSettings, model: Any = None) -> "NewEvaluation":
    result = outcome.result
    trained = settings_of(result, settings)
    corpus = read_like_run(data, settings, trained, result)
    splits = {text.split for text in corpus.texts}
    only = None if len(splits) == 1 else "test" if "test" in splits else "dev"
    corpus = replace(corpus, texts=tuple(text for text in corpus.texts if only in (None, text.split)))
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
    announce(targets)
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
    used = {
        k: v for part in (settings, corpus.settings, choices) for k, v in part.model_dump(mode="json").items()
    }
    evaluation = Evaluation(
        name=settings.name or corpus.name,
        source=corpus.source,
        settings={name: used[name] for name in EvaluateSettings.options()},
        fingerprint=data_fingerprint(targets),
        rows=len(targets),
        majority_score=None if majority is None else scorer.score(gold, majority).value,
        shared_texts=texts,
        shared_groups=groups if trained.group else None,
        dropped_reasons=dict(targets.dropped),
        layers=entries,
        text="",
    )
    caveats = (*targets.warnings, resampler.caveat(targets.group_unit))
    text = " ".join(filter(None, [_describe(evaluation, result, only, trained.group), *caveats]))
    return NewEvaluation(evaluation.model_copy(update={"text": text}), settings.name is not None)


def _target_settings(
    corpus: Corpus, given: EvaluateSettings, trained: SweepSettings, result: Result
) -> TargetSettings:
    options = trained.part(TargetSettings).model_dump() | {"control_key": None, "by": (), "decimal": None}
    options["regression"] = bool(result.data.outputs)
    if trained.group and not group_values(corpus, trained.group):
        options["group"] = None
    options |= given.part(TargetSettings).model_dump(exclude_defaults=True)
    # A new filter adds to the run's, unless it is on the same column.
    filtered = set(map(_filtered_column, given.where))
    kept = [condition for condition in trained.where if _filtered_column(condition) not in filtered]
    return TargetSettings.of(options | {"where": (*kept, *given.where)})


def _filtered_column(condition: str) -> str:
    return condition.partition("=")[0].strip(" !").lower()


def with_evaluation(new: Evaluation, is_named: bool, outcome: Outcome) -> Outcome:
    """A name that the user gave replaces its earlier use. A file's name does so only for the same rows."""
    taken = {old.name for old in outcome.result.evaluations if old.fingerprint != new.fingerprint}
    names = chain([new.name], (f"{new.name} ({number})" for number in count(2)))
    name = next(name for name in names if is_named or name not in taken)
    new = new.model_copy(
        update={"name": name, "text": new.text.replace(new.name, name, 1) if name != new.name else new.text}
    )
    evaluations = [old for old in outcome.result.evaluations if old.name != name] + [new]
    return replace(outcome, result=outcome.result.model_copy(update={"evaluations": evaluations}))


def _describe(evaluation: Evaluation, result: Result, only: str | None, group: str | None) -> str:
    at = {entry.layer: entry for entry in evaluation.layers}[result.verdict.layer]
    text = (
        f"On {f'the {only} split of ' if only else ''}{evaluation.name}, layer {at.layer} (chosen on the original dev "
        f"set) has {METRIC_NAMES[result.metric]} {interval(at.score)}"
    )
    text += f" and AUROC {interval(at.auroc)}" if at.auroc else ""
    text += (
        "."
        if evaluation.majority_score is None
        else f"; the training majority scores {evaluation.majority_score:.3f}."
    )
    if at.inverted:
        text += " The probe is inverted here: it is reliably below chance."
    if evaluation.shared_texts:
        text += f" {evaluation.shared_texts:,} of its texts are also in train."
    if evaluation.shared_groups:
        text += f" It shares {evaluation.shared_groups:,} values of {group} with train."
    return text


@dataclass(frozen=True)
class NewEvaluation:
    entry: Evaluation
    is_named: bool

    def added_to(self, outcome: Outcome) -> Outcome:
        return with_evaluation(self.entry, self.is_named, outcome)
