"""From fitted layers and baselines to the numbers in a result."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerprobe.data.targets.targets import Targets
from layerprobe.evidence.baselines import Guesses
from layerprobe.evidence.bootstrap import Resampler, Statistic
from layerprobe.evidence.code_length import summarise_code
from layerprobe.evidence.detection import alarm_threshold, auroc, detection
from layerprobe.evidence.fitting import LayerFit, dev_scores
from layerprobe.evidence.scores import Scorer, class_scores, confusions, metric_of
from layerprobe.evidence.task import Task
from layerprobe.results.layers import Baseline, LayerResult, Slice
from layerprobe.results.record import Estimate
from layerprobe.results.result import Peak, Peaks

_MOST_SLICES = 40


@dataclass(frozen=True)
class Scored:
    """A layer or a baseline, with the draws that comparisons need."""

    score: Statistic
    control: Statistic | None
    dev_score: float
    dev_control: float = 0.0

    @property
    def selectivity(self) -> Statistic | None:
        return self.score - self.control if self.control else None

    def baseline(self) -> Baseline:
        return Baseline(
            score=self.score.estimate(),
            control=estimate(self.control),
            selectivity=estimate(self.selectivity),
            dev_score=self.dev_score,
        )


def estimate(statistic: Statistic | None) -> Estimate | None:
    """None also where the measure is undefined, as R² is on rows that are all alike."""
    return statistic.estimate() if statistic and np.isfinite(statistic.value) else None


def best_on_dev(candidates: Mapping[Any, Scored]) -> Any:
    return max(candidates, key=lambda name: candidates[name].dev_score)


def comparisons(layer: int, layers: Mapping[int, Scored], baselines: Mapping[str, Scored]) -> dict[str, Any]:
    """The fields of a LayerResult that every kind of probe has. The first baseline is the trivial one."""
    scored, floor = layers[layer], baselines.get("random_vectors")
    over_floor = (
        scored.selectivity - floor.selectivity if scored.selectivity and floor and floor.selectivity else None
    )
    return {
        "layer": layer,
        "score": scored.score.estimate(),
        "dev_score": scored.dev_score,
        "control": estimate(scored.control),
        "selectivity": estimate(scored.selectivity),
        "margin": (scored.score - baselines[best_on_dev(baselines)].score).estimate(),
        "over_majority": estimate(scored.score - next(iter(baselines.values())).score),
        "over_floor": estimate(over_floor),
        "over_layer_0": estimate(scored.score - layers[0].score) if 0 in layers else None,
    }


def against_untrained(scored: Scored, untrained: Scored) -> dict[str, Any]:
    return {
        "untrained": untrained.score.estimate(),
        "untrained_control": estimate(untrained.control),
        "over_untrained": (scored.score - untrained.score).estimate(),
    }


def find_peaks(layers: Mapping[int, Scored]) -> Peaks:
    """Dev picks each peak. A layer ties with it unless the test set shows it to be reliably lower."""

    def peak(on_dev: dict[int, float], on_test: dict[int, Statistic]) -> Peak:
        top = max(on_dev, key=on_dev.__getitem__)
        lower = {layer for layer in on_test if (on_test[top] - on_test[layer]).estimate().above_zero}
        return Peak(layer=top, ties=sorted(set(on_test) - lower - {top}))

    selectivities = {layer: s.selectivity for layer, s in layers.items() if s.selectivity}
    dev_selectivities = {layer: s.dev_score - s.dev_control for layer, s in layers.items()}
    return Peaks(
        score=peak({k: s.dev_score for k, s in layers.items()}, {k: s.score for k, s in layers.items()}),
        selectivity=peak(dev_selectivities, selectivities) if selectivities else None,
    )


class Measurer:
    """Scores predictions for one task's test rows, all on the same resamples."""

    def __init__(self, targets: Targets, task: Task, seed: int) -> None:
        self.targets, self.task, self.seed = targets, task, seed
        self.gold = task.heads[:, task.test]
        self.resampler = self._resampler(task.test)
        self.scorer = Scorer(metric_of(task.is_regression, task.balance), self.resampler)

    def scored(self, result: Guesses | LayerFit) -> Scored:
        guesses = (
            result if isinstance(result, Guesses) else Guesses(result.dev.predicted, result.test.predicted)
        )
        on_dev = dev_scores(self.task, guesses.dev)
        return Scored(
            self.scorer.score(self.gold[0], guesses.test[0]),
            self.scorer.control(self.gold, guesses.test),
            on_dev[0],
            on_dev[1:].mean() if len(on_dev) > 1 else 0.0,
        )

    def layer_result(self, fit: LayerFit, fields: dict[str, Any]) -> LayerResult:
        task, gold, predicted = self.task, self.gold[0], fit.test.predicted[0]
        if task.is_regression:
            fields["spearman"] = estimate(self.scorer.spearman(gold, predicted))
        else:
            fields["macro_f1"] = estimate(self.scorer.macro_f1(gold, predicted))
            fields["balanced_accuracy"] = estimate(self.scorer.balanced_accuracy(gold, predicted))
            fields["per_class"] = class_scores(gold, predicted, task.classes)
            fields["confusions"] = confusions(gold, predicted)
        if fit.test.odds is not None and fit.dev.odds is not None:
            threshold = alarm_threshold(task.heads[0, task.dev], fit.dev.odds)
            fields["auroc"] = estimate(auroc(self.resampler, gold, fit.test.odds))
            fields["detection"] = detection(self.resampler, gold, fit.test.odds, threshold, task.classes)
        if task.seen is not None:
            fields["seen"], fields["unseen"] = (
                self._part(predicted, task.seen),
                self._part(predicted, ~task.seen),
            )
        if (shared := self.targets.in_train[task.test]).any():
            fields["without_overlap"] = self._part(predicted, ~shared)
        if fit.code is not None:
            code = summarise_code(fit.code, task, fit.dev.predicted, self._resampler(task.train))
            fields["code_length"], fields["compression"] = code, code.compression.value
        return LayerResult(**fields, converged=fit.converged, steps=fit.steps, slices=self._slices(fit))

    def bits_gained(self, alone: LayerFit, joined: LayerFit) -> Estimate | None:
        assert alone.test.bits is not None and joined.test.bits is not None
        gain = alone.test.bits[0] - joined.test.bits[0]
        return estimate(self.resampler.mean(gain, np.isfinite(gain)))

    def _resampler(self, rows: np.ndarray) -> Resampler:
        targets = self.targets
        return Resampler.over(targets.groups[rows], targets.sentences[rows], targets.group_unit, self.seed)

    def _part(self, predicted: np.ndarray, mask: np.ndarray) -> Estimate | None:
        return estimate(self.scorer.score(self.gold[0], predicted, mask)) if mask.any() else None

    def _slices(self, fit: LayerFit) -> list[Slice]:
        slices = []
        for column, values in self.targets.breakdowns.items():
            names, numbers, counts = np.unique(
                values[self.task.test], return_inverse=True, return_counts=True
            )
            shown = np.argsort(-counts, kind="stable")[:_MOST_SLICES]
            masks = {names[n]: numbers == n for n in sorted(shown, key=lambda n: _natural_order(names[n]))}
            if len(names) > _MOST_SLICES:
                masks[f"({len(names) - _MOST_SLICES:,} others)"] = ~np.isin(numbers, shown)
            for value, mask in masks.items():
                if score := self._part(fit.test.predicted[0], mask):
                    control = estimate(self.scorer.control(self.gold, fit.test.predicted, mask))
                    slices.append(
                        Slice(column=column, value=value, rows=mask.sum(), score=score, control=control)
                    )
        return slices


def _natural_order(name: str) -> tuple[float, str]:
    number = re.match(r"-?\d+(\.\d+)?", name)
    return float(number[0]) if number else np.inf, name
