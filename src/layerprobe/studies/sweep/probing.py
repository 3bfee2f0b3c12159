"""From a matrix for each layer to a result. Text sweeps and array sweeps meet here."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.torch

from layerprobe.data.corpus import Corpus
from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError, listing
from layerprobe.evidence.baselines import random_vectors, simple_baselines
from layerprobe.evidence.capacity import LINEAR, capacity_ladder, summarise_capacity
from layerprobe.evidence.fitting import LayerFit, check_memory, fit_layer
from layerprobe.evidence.measures import (
    Measurer,
    Scored,
    against_untrained,
    best_on_dev,
    comparisons,
    find_peaks,
)
from layerprobe.evidence.penalty import GRID, choose_penalty
from layerprobe.evidence.task import Task, make_task
from layerprobe.evidence.verdict import further_findings, judge
from layerprobe.probes.design import Features, JoinedFeatures
from layerprobe.progress import log
from layerprobe.results.layers import Baseline, Capacity
from layerprobe.results.outcome import Outcome
from layerprobe.results.provenance import Alignment, Method, ModelRecord
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result
from layerprobe.settings.sweep import ProbeSettings
from layerprobe.studies.sweep.records import common_warnings, data_record, method_record, probe_path
from layerprobe.studies.sweep.test_rows import examples, prediction_table
from layerprobe.studies.workers import run_jobs


@dataclass(frozen=True, repr=False)
class Subject:
    """The states to probe, and where they came from."""

    layers: Mapping[int, Features]
    model: ModelRecord
    command: str
    data_name: str
    layer_0: Features | None = None  # for conditional probing, whether or not it is swept
    untrained: Mapping[int, Features] = field(default_factory=dict)
    names: Mapping[int, str] = field(default_factory=dict)
    corpus: Corpus | None = None
    alignment: Alignment | None = None
    bos: bool | None = None


def checked_task(targets: Targets, settings: ProbeSettings, layers: tuple[int, ...], width: int) -> Task:
    """The task, once the options are known to suit these targets and this machine."""
    for_classes = {
        f"--probe {settings.probe}": settings.probe != "linear",
        "--rank": settings.rank,
        "--balance": settings.balance,
        "--mdl": settings.mdl,
        "--conditional": settings.conditional,
        "--capacity": settings.capacity,
    }
    if targets.is_regression and (asked := [name for name, given in for_classes.items() if given]):
        raise LayerprobeError(
            f"{targets.label} is a number, fitted by ridge regression. Drop {listing(asked)}."
        )
    if settings.capacity_layer not in (None, *layers):
        raise LayerprobeError(f"--capacity-layer must be one of the swept layers: {listing(layers)}.")
    task = make_task(targets, settings)
    check_memory(task, width * (2 if settings.conditional else 1), settings)
    return task


class Probing:
    def __init__(
        self,
        subject: Subject,
        targets: Targets,
        task: Task,
        settings: ProbeSettings,
        executor: Executor | None,
    ) -> None:
        self.subject, self.targets, self.task = subject, targets, task
        self.settings, self.executor = settings, executor
        self.measurer = Measurer(targets, task, settings.seed)
        self.unconverged: list[str] = []
        self.l2_layer: int | None = None
        self.l2_search: list[tuple[float, float]] = []
        self.l2 = self._penalty()

    def outcome(self) -> Outcome:
        subject, task, measurer = self.subject, self.task, self.measurer
        fits = self._fit("Fitting", {f"layer {k}": rows for k, rows in subject.layers.items()}, self.settings)
        layer_fits = dict(zip(subject.layers, fits, strict=True))
        scored = {layer: measurer.scored(fit) for layer, fit in layer_fits.items()}
        baselines, untrained = self._baselines()
        bits = self._conditional_bits()
        layers = {}
        for layer, fit in layer_fits.items():
            fields = comparisons(layer, scored, baselines)
            fields |= against_untrained(scored[layer], untrained[layer]) if untrained else {}
            fields |= {"conditional_bits": bits.get(layer), "name": subject.names.get(layer)}
            layers[layer] = measurer.layer_result(fit, fields)
        peaks, best_baseline = find_peaks(scored), best_on_dev(baselines)
        best = peaks.score.layer
        capacity = self._capacity(best, layer_fits) if self.settings.capacity else None
        recorded = {name: baseline.baseline() for name, baseline in baselines.items()}
        if "lookup" in recorded and (ceiling := recorded["lookup"].control):
            recorded["ceiling"] = Baseline(score=ceiling)
        predicted = {layer: fit.test.predicted[0] for layer, fit in layer_fits.items()}
        metric = measurer.scorer.metric
        warnings = self._warnings(baselines)
        result = Result(
            metric=metric,
            model=subject.model,
            method=self._method(max(fit.steps for fit in fits)),
            data=data_record(
                subject.data_name,
                self.targets,
                subject.corpus,
                classes=list(task.classes),
                majority=None if task.is_regression else task.classes[task.majority[0]],
                unseen_classes=self._unseen_classes(task.test),
                seen_share=None if task.seen is None else task.seen.mean(),
            ),
            baselines=recorded,
            best_baseline=best_baseline,
            no_selectivity_reason=task.no_control_reason,
            layers=list(layers.values()),
            peaks=peaks,
            verdict=judge(
                self.targets.label, metric, layers, recorded, best_baseline, peaks, task.trained_classes
            ),
            findings=further_findings(layers[best]),
            capacity=capacity,
            alignment=subject.alignment,
            examples=examples(self.targets, task, predicted, best, self.settings.seed),
            notes=list(self.targets.notes),
            warnings=[*self.targets.warnings, *warnings],
        )
        for warning in warnings:
            log.warning("%s", warning)
        files = {probe_path(k): safetensors.torch.save(fit.probe.tensors()) for k, fit in layer_fits.items()}
        return Outcome(result, prediction_table(self.targets, task, predicted), files)

    def _penalty(self) -> float:
        if self.settings.l2 != "auto":
            return self.settings.l2
        if self.settings.probe != "linear":
            return 0.0
        layers = list(self.subject.layers)
        self.l2_layer = layers[len(layers) // 2]
        job = (self.subject.layers[self.l2_layer], self.task, self.settings)
        ((l2, self.l2_search),) = run_jobs("Choosing the penalty", choose_penalty, [job], self.executor)
        log.info("Chose l2 = %g by dev loss at layer %d.", l2, self.l2_layer)
        return l2

    def _fit(
        self,
        description: str,
        features: Mapping[str, Features],
        settings: ProbeSettings,
        task: Task | None = None,
    ) -> list[LayerFit]:
        jobs = {name: (rows, task or self.task, settings, self.l2) for name, rows in features.items()}
        return self._run(description, jobs)

    def _run(self, description: str, jobs: Mapping[str, tuple]) -> list[LayerFit]:
        fits = run_jobs(description, fit_layer, list(jobs.values()), self.executor)
        self.unconverged += [name for name, fit in zip(jobs, fits, strict=True) if not fit.converged]
        return fits

    def _baselines(self) -> tuple[dict[str, Scored], dict[int, Scored]]:
        """Every baseline, and the untrained model's whole curve."""
        plain, score = self.settings.model_copy(update={"mdl": False}), self.measurer.scored
        baselines = {name: score(guess) for name, guess in simple_baselines(self.targets, self.task).items()}
        if self.targets.keys is not None:
            width = max(features.shape[1] for features in self.subject.layers.values())
            vectors = {"random word vectors": random_vectors(self.targets, width, self.settings.seed)}
            baselines["random_vectors"] = score(self._fit("Fitting the floor", vectors, plain)[0])
        if not self.subject.untrained:
            return baselines, {}
        named = {f"untrained layer {layer}": rows for layer, rows in self.subject.untrained.items()}
        fits = self._fit("Fitting the untrained model", named, plain)
        untrained = dict(zip(self.subject.untrained, map(score, fits), strict=True))
        return baselines | {"untrained": untrained[best_on_dev(untrained)]}, untrained

    def _conditional_bits(self) -> dict[int, Estimate | None]:
        """H(label | layer 0) - H(label | layer 0 and this layer), under the same probe and penalty."""
        base = self.subject.layer_0
        if not self.settings.conditional or base is None:
            return {}
        later = [layer for layer in self.subject.layers if layer != 0]
        task, plain = self.task.without_controls(), self.settings.model_copy(update={"mdl": False})
        # A second copy of layer 0 would halve the penalty on it and so seem to add bits. Layer 0
        # alone therefore gets that choice too, and dev picks.
        jobs: dict[str, tuple] = {
            f"layer 0 at l2 {l2:g}": (base, task, plain, l2) for l2 in (self.l2, self.l2 / 2)
        }
        for layer in later:
            both = JoinedFeatures((base, self.subject.layers[layer]))
            jobs[f"layers 0 and {layer}"] = (both, task, plain, self.l2)
        fits = self._run("Fitting conditional probes", jobs)
        alone = min(fits[:2], key=lambda fit: np.nansum(np.asarray(fit.dev.bits)))
        return {
            layer: self.measurer.bits_gained(alone, fit) for layer, fit in zip(later, fits[2:], strict=True)
        }

    def _capacity(self, best: int, layer_fits: Mapping[int, LayerFit]) -> Capacity:
        layer = best if self.settings.capacity_layer is None else self.settings.capacity_layer
        features = self.subject.layers[layer]
        ladder = capacity_ladder(self.task, features.shape[1], self.settings)
        jobs = {
            name: (features, self.task, settings, 0.0 if settings.probe == "mlp" else self.l2)
            for name, settings in ladder.items()
            if name != LINEAR
        }
        fits = dict(zip(jobs, self._run("Fitting other probes", jobs), strict=True)) | {
            LINEAR: layer_fits[layer]
        }
        return summarise_capacity(
            layer, ladder, fits, {name: self.measurer.scored(fits[name]) for name in fits}
        )

    def _unseen_classes(self, rows: np.ndarray) -> list[str]:
        task = self.task
        present: list[int] = [] if task.is_regression else np.unique(task.heads[0, rows]).tolist()
        return [task.classes[number] for number in present if number >= task.trained_classes]

    def _method(self, steps: int) -> Method:
        subject, settings, resampler = self.subject, self.settings, self.measurer.resampler
        return method_record(
            self.targets,
            subject.corpus,
            settings,
            resampler,
            study="sweep",
            label=self.targets.label,
            probe="ridge" if self.task.is_regression else settings.probe,
            l2=self.l2 or None,
            l2_search=self.l2_search,
            l2_layer=self.l2_layer,
            steps=steps,
            rule=subject.alignment.rule if subject.alignment else None,
            bos=subject.bos,
            control_seeds=list(self.task.control_seeds),
            command=subject.command,
        )

    def _warnings(self, baselines: Mapping[str, Any]) -> list[str]:
        long = getattr(self.settings, "long", "refuse")
        warnings = common_warnings(self.targets, self.measurer.resampler, self.subject.alignment, long)
        if self.unconverged:
            warnings.append(
                f"Some probes did not converge ({listing(self.unconverged, 6)}). An unconverged control "
                "inflates selectivity: raise --max-steps or --l2."
            )
        for split, rows in (("dev", self.task.dev), ("test", self.task.test)):
            if unseen := self._unseen_classes(rows):
                warnings.append(
                    f"These classes occur in {split} but not in train, and count as wrong: {listing(unseen)}."
                )
        if self.settings.mdl and not np.array_equal(
            self.task.train_groups, self.targets.groups[self.task.train]
        ):
            warnings.append("Train has few groups, so the online code's blocks are cut between sentences.")
        if len(self.task.control_seeds) == 1:
            warnings.append("With one control, the intervals leave out the spread between control seeds.")
        if self.l2_search and self.l2 == GRID[0]:
            warnings.append(f"The chosen penalty, {self.l2:g}, is the weakest that --l2 auto tries.")
        prompt, trivial = baselines.get("bag_of_words_prompt"), next(iter(baselines.values()))
        if prompt and (prompt.score - trivial.score).estimate().above_zero:
            warnings.append(
                f"The prompt alone predicts the label: a bag of the words outside the pooled turn scores "
                f"{prompt.score.value:.3f}. The probe may only be reading the prompt through attention."
            )
        return warnings
