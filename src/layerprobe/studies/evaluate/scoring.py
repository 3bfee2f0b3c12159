"""A run's saved probes, unchanged, scored on other rows."""

from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import numpy as np

from layerprobe.activations.sources import StateSource
from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.evidence.bootstrap import Resampler
from layerprobe.evidence.comparisons import estimate
from layerprobe.evidence.detection import auroc, detection
from layerprobe.evidence.lengths import errors_by_length
from layerprobe.evidence.predictions import Predictions, predict
from layerprobe.evidence.scores import Scorer
from layerprobe.evidence.task import class_numbers
from layerprobe.evidence.verdict import is_inverted
from layerprobe.probes.design import Features, SomeColumns
from layerprobe.probes.probe import FittedProbe
from layerprobe.probes.sequence.features import TokenFeatures
from layerprobe.results.layers import EvaluatedLayer, Evaluation, LayerResult
from layerprobe.results.outcome import Outcome
from layerprobe.results.record import site_fields
from layerprobe.studies.inputs.saved_probes import stored_probe, stored_sparse_probe, trained_classes
from layerprobe.studies.sweep.records import data_fingerprint


@dataclass(frozen=True)
class NewEvaluation:
    entry: Evaluation
    is_named: bool  # by the user

    def added_to(self, outcome: Outcome) -> Outcome:
        """A name that the user gave replaces its earlier use. A file's name does so only for the same rows."""
        earlier, new = outcome.result.evaluations, self.entry
        taken = {old.name for old in earlier if old.fingerprint != new.fingerprint}
        names = chain([new.name], (f"{new.name} ({number})" for number in count(2)))
        name = next(name for name in names if self.is_named or name not in taken)
        evaluations = [old for old in earlier if old.name != name] + [new.model_copy(update={"name": name})]
        return replace(outcome, result=outcome.result.model_copy(update={"evaluations": evaluations}))


def scored_fields(outcome: Outcome, targets: Targets, states: StateSource, name: str) -> dict[str, Any]:
    """The fields of an Evaluation that are the same for texts and for arrays."""
    scoring = _Scoring(outcome, targets, name)
    return {
        "fingerprint": data_fingerprint(targets),
        "rows": len(targets),
        "majority_score": scoring.majority_score(),
        "dropped_reasons": dict(targets.dropped),
        "warnings": list(targets.warnings),
        "layers": [scoring.at(outcome.result.at(site), features) for site, features in states],
    }


class _Scoring:
    def __init__(self, outcome: Outcome, targets: Targets, name: str) -> None:
        self.outcome, self.result, self.targets, self.name = outcome, outcome.result, targets, name
        self.classes = trained_classes(outcome)
        self.gold = class_numbers(targets.labels, self.classes) if self.classes else targets.labels
        self.resampler = Resampler(targets.groups, self.result.method.seed)
        self.scorer = Scorer(self.result.metric, self.resampler)

    def majority_score(self) -> float | None:
        if self.result.data.majority not in self.classes:
            return None
        guesses = np.full(len(self.gold), self.classes.index(self.result.data.majority))
        return self.scorer.score(self.gold, guesses).value

    def at(self, trained: LayerResult, features: Features) -> EvaluatedLayer:
        site = trained.place
        said = self._said(stored_probe(self.outcome, site), features)
        score = estimate(self.scorer.score(self.gold, said.predicted[0]))
        if score is None:
            raise LayerprobeError(
                f"{self.targets.label} is the same in every row of {self.name}, so R² is undefined."
            )
        fields: dict[str, Any] = {"sparse": {}}
        for size in (sparse.k for sparse in trained.sparse):
            few = stored_sparse_probe(self.outcome, site, size)
            guesses = self._said(few.probe, SomeColumns(features, few.columns)).predicted[0]
            fields["sparse"][size] = self.scorer.score(self.gold, guesses).estimate()
        if self.classes:
            fields["balanced_accuracy"] = estimate(
                self.scorer.balanced_accuracy(self.gold, said.predicted[0])
            )
        if isinstance(features, TokenFeatures):
            rows = (features.lengths, self.gold, said.predicted[0])
            fields["by_length"] = errors_by_length(self.resampler, *rows, self.classes)
        if trained.detection:
            threshold, classes = trained.detection.threshold, tuple(self.classes)
            fields["auroc"] = estimate(auroc(self.resampler, self.gold, said.odds))
            fields["detection"] = detection(self.resampler, self.gold, said.odds, threshold, classes)
        if fields.get("auroc"):
            fields["inverted"] = is_inverted(fields["auroc"], 0.5, self.resampler.count)
        elif self.classes:
            fields["inverted"] = is_inverted(score, 1 / len(self.classes), self.resampler.count)
        return EvaluatedLayer(**site_fields(site), score=score, **fields)

    def _said(self, probe: FittedProbe, features: Features) -> Predictions:
        return predict([probe], features, np.arange(len(self.gold)), self.gold[None])
