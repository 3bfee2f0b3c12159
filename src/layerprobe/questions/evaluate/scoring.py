"""Scoring a run's saved probes on other rows, however their states were come by, and adding that to the run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import numpy as np
import torch

from layerprobe.data.rows.rows import Targets
from layerprobe.data.splits.folds import resampled_together
from layerprobe.errors import LayerprobeError
from layerprobe.evidence.alarms import TextOdds, log_odds, measured
from layerprobe.evidence.bootstrap import Resampler
from layerprobe.evidence.comparisons import estimate
from layerprobe.evidence.detection import auroc, detection, errors_by_length, facing
from layerprobe.evidence.scores import Predictions, Scorer, best_constant, predict
from layerprobe.evidence.task import class_numbers
from layerprobe.evidence.verdict import is_inverted
from layerprobe.inputs.records import data_fingerprint
from layerprobe.inputs.saved_probes import stored_probe, stored_sparse_probe, trained_classes
from layerprobe.probes.design import Features, SomeColumns
from layerprobe.probes.probe import FittedProbe
from layerprobe.probes.sequence.probe import TokenFeatures
from layerprobe.results.layers import Detection, EvaluatedLayer, Evaluation, LayerResult
from layerprobe.results.record import Alarm, site_fields
from layerprobe.results.result import Outcome
from layerprobe.site import Site
from layerprobe.states.states import States


@dataclass(frozen=True, repr=False)
class Probes:
    """Those of a run that are scored. A single probe's `alarm` takes the place of the sweep's threshold."""

    outcome: Outcome
    sites: Sequence[Site]
    alarm: Alarm | None = None


@dataclass(frozen=True, repr=False)
class OtherSet:
    """Labelled rows and their states."""

    name: str
    targets: Targets
    states: States
    provenance: dict[str, Any]  # the fields of an Evaluation that say where they came from
    warnings: list[str]
    mark: str = ""  # tells apart other states for the same rows, which must not replace these
    rows: np.ndarray | None = None  # finds the targets among the states, if those are more
    peaks: TextOdds | None = None  # of each text, which an alarm at any token is measured on


def evaluation_of(probes: Probes, other: OtherSet) -> Evaluation:
    outcome, alarm, targets = probes.outcome, probes.alarm, other.targets
    scoring, layers = _Scoring(outcome, other), []
    for site in other.states.sites:
        features = other.states.features(site)
        entry = scoring.at(outcome.result.at(site), features)
        if alarm:
            alarm, found = scoring.of_alarm(alarm, stored_probe(outcome, site), features, other.peaks)
            entry = entry.model_copy(update={"detection": found})
        layers.append(entry)
    return Evaluation(
        name=other.name,
        fingerprint=data_fingerprint(targets) + other.mark,
        rows=len(targets),
        majority_score=scoring.majority_score(),
        constant_score=scoring.constant_score(),
        dropped_reasons=dict(targets.dropped),
        warnings=[*targets.warnings, *other.warnings],
        layers=layers,
        alarm=alarm,
        **other.provenance,
    )


class _Scoring:
    def __init__(self, outcome: Outcome, other: OtherSet) -> None:
        targets, every = other.targets, np.arange(len(other.targets))
        self.outcome, self.result, self.targets, self.name = outcome, outcome.result, targets, other.name
        self.rows = every if other.rows is None else other.rows
        self.groups = resampled_together(targets, every)
        self.classes = trained_classes(outcome)
        self.gold = class_numbers(targets.labels, self.classes) if self.classes else targets.labels
        self.resampler = Resampler(self.groups, self.result.method.seed)
        self.scorer = Scorer(self.result.metric, self.resampler)

    def majority_score(self) -> float | None:
        if self.result.data.majority not in self.classes:
            return None
        guesses = np.full(len(self.gold), self.classes.index(self.result.data.majority))
        return self.scorer.score(self.gold, guesses).value

    def constant_score(self) -> float | None:
        if not self.classes:
            return None
        guesses = np.full(len(self.gold), best_constant(self.result.metric, self.gold))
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
            column = self.classes.index(trained.detection.positive)
            names = self.classes[1 - column], self.classes[column]
            faced = facing(self.gold, said.odds, column)
            fields["auroc"] = estimate(auroc(self.resampler, self.gold, said.odds))
            found = detection(self.resampler, *faced, trained.detection.threshold, names)
            fields["detection"] = found.model_copy(update={"note": trained.detection.note})
        if fields.get("auroc"):
            fields["inverted"] = is_inverted(fields["auroc"], 0.5, self.resampler.count)
        elif self.classes:
            fields["inverted"] = is_inverted(score, 1 / len(self.classes), self.resampler.count)
        return EvaluatedLayer(**site_fields(site), score=score, **fields)

    def of_alarm(
        self, alarm: Alarm, probe: FittedProbe, features: Features, peaks: TextOdds | None
    ) -> tuple[Alarm, Detection]:
        """The alarm with its rates on these rows, and its class against all the others."""
        said = self._said(probe, features, slice(None))
        odds = log_odds(torch.from_numpy(np.asarray(said.log_probabilities)[0])).numpy()
        column, holds = self.classes.index(alarm.on), self.gold[:, None] == np.arange(len(self.classes))
        alarm = measured(alarm, column, peaks or TextOdds(holds, self.groups, final=odds))
        rest = self.classes[1 - column] if len(self.classes) == 2 else f"not {alarm.on}"
        found = detection(
            self.resampler, holds[:, column].astype(int), odds[:, column], None, (rest, alarm.on)
        )
        rates = {"recall_at_1_fpr": alarm.test_recall, "false_positive_rate": alarm.test_false_alarms}
        return alarm, found.model_copy(update={"threshold": alarm.log_odds, **rates})

    def _said(self, probe: FittedProbe, features: Features, ranked: slice = slice(2)) -> Predictions:
        gold = np.zeros((1, features.shape[0], *self.gold.shape[1:]), dtype=self.gold.dtype)
        gold[0, self.rows] = self.gold
        return predict([probe], features, self.rows, gold, ranked)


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
