"""One walk up the layers that fits each eraser and its controls, and checks what survives it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.evidence.controls import control_labels, control_seeds
from layerprobe.evidence.scores import metric_of, plain_score
from layerprobe.evidence.task import class_numbers
from layerprobe.interventions.edits import Eraser
from layerprobe.interventions.erase.erasers import EraserFitter, rms_length
from layerprobe.interventions.samples import (
    LabelledText,
    Walk,
    labelled_texts,
    masked,
    norm_limit,
    reads_cls,
    within,
)
from layerprobe.probes.closed_form import Ridge
from layerprobe.probes.design import ArrayFeatures, Design
from layerprobe.probes.linear import fit_linear
from layerprobe.progress import progress
from layerprobe.results.result import Result
from layerprobe.seeds import generator
from layerprobe.settings.reuse import EraseSettings
from layerprobe.studies.inputs.preparation import Prepared

_DEFAULT_L2 = 0.01


@dataclass(frozen=True, repr=False)
class FittedErasure:
    eraser: Eraser
    random: list[Eraser]
    control: list[Eraser]
    size: float  # the RMS length of its edit on held-out tokens
    rounds: list[float]
    before: float
    after: float
    after_pooled: float | None
    chance: float
    rows: int
    outliers: int

    @property
    def surviving_share(self) -> float | None:
        lead = self.before - self.chance
        return float(np.clip((self.after - self.chance) / lead, 0, 1)) if lead > 0 else None


class ErasureFitting:
    def __init__(
        self, prepared: Prepared, result: Result, settings: EraseSettings, draws: int, masks: bool
    ) -> None:
        self.prepared, self.settings, self.masks = prepared, settings, masks
        self.targets = targets = prepared.targets
        # The run's prior on the weights: with fewer rows, that is a stronger penalty on their mean loss.
        self.prior = (result.method.l2 or _DEFAULT_L2) * result.data.counts.train
        self.gold = (
            targets.labels if targets.is_regression else class_numbers(targets.labels, result.data.classes)
        )
        self.metric = metric_of(targets.is_regression, False)
        train, seeds = targets.rows_of("train"), control_seeds(settings.seed, draws)
        if result.method.control_seeds and targets.keys is not None:
            self.controls = [control_labels(targets.keys, self.gold[train], seed) for seed in seeds]
        else:
            self.controls = [
                generator(seed, "shuffle").choice(self.gold[train], len(targets)) for seed in seeds
            ]

    def texts(self, rows: np.ndarray, purpose: str) -> Iterator[LabelledText]:
        """Masked if the model will be measured on masked text, so that fit and edit see alike states."""
        model, source = self.prepared.model, generator(self.settings.seed, purpose)
        for text in labelled_texts(model, self.targets, self.prepared.encoding, rows, source):
            yield masked(text, model.tokenizer.mask_token_id, source) if self.masks else text

    def fit(self, layers: Sequence[int]) -> dict[int, FittedErasure]:
        targets = self.targets
        fitting = self._walk(self.texts(targets.rows_of("train"), "fit"))
        # Survival should describe the text that damage is measured on, so dev only tops up a small test set.
        fresh = (np.flatnonzero((targets.split == split) & ~targets.in_train) for split in ("test", "dev"))
        checking = self._walk(text for rows in fresh if len(rows) for text in self.texts(rows, "check"))
        fitted = {}
        with progress("Fitting erasers", max(layers) + len(layers)) as advance:
            for layer, below in zip(layers, [0, *layers], strict=False):
                fitted[layer] = self._fit_layer(layer, fitting, checking)
                if self.settings.scrub:
                    fitting.edit(fitted[layer].eraser.shift)
                    checking.edit(fitted[layer].eraser.shift)
                advance(layer - below + 1)
        return fitted

    def _walk(self, texts: Iterator[LabelledText]) -> Walk:
        sized = ((text, text.words) for text in texts)
        return Walk(self.prepared.model, within(self.settings.fit_words, sized))

    def _fit_layer(self, layer: int, fitting: Walk, checking: Walk) -> FittedErasure:
        states = fitting.rise_to(layer)
        limit = norm_limit(states)
        usual = fitting.usual(states, limit)
        rows = fitting.rows[usual]
        if len(np.unique(self.gold[rows], axis=0)) < 2:
            raise LayerprobeError("The sample to fit on holds only one label. Raise --fit-words.")
        fitter = EraserFitter(states[usual], layer, limit, not reads_cls(self.prepared.model, self.targets))
        eraser, rounds = self._eraser(fitter, self.gold, rows)
        held_out = checking.rise_to(layer)
        held_usual = checking.usual(held_out, limit)
        shifts = eraser.shift(held_out)
        erased, rule = held_out + shifts, self.prepared.encoding.rule
        as_the_run_reads = None
        if self.targets.unit == "sentence":  # one token says little of its sentence, erased or not
            before, chance = self._fresh_probe(*checking.pool(held_out, held_usual, rule))
            after, _ = self._fresh_probe(*checking.pool(erased, held_usual, rule))
        else:
            before, chance = self._fresh_probe(checking.rows[held_usual], held_out[held_usual])
            after, _ = self._fresh_probe(checking.rows[held_usual], erased[held_usual])
            as_the_run_reads, _ = self._fresh_probe(*checking.pool(erased, held_usual, rule))
        # Random subspaces differ far less than control labels do, so half as many will do.
        sources = (
            generator(self.settings.seed, "subspace", layer, draw)
            for draw in range(max(2, len(self.controls) // 2))
        )
        return FittedErasure(
            eraser=eraser,
            random=[fitter.random_subspace(eraser.rank, source) for source in sources],
            control=[self._eraser(fitter, labels, rows, eraser.rank)[0] for labels in self.controls],
            size=rms_length(shifts[held_usual]),
            rounds=rounds,
            before=before,
            after=after,
            after_pooled=as_the_run_reads,
            chance=chance,
            rows=len(np.unique(rows)),
            outliers=int((~usual).sum()),
        )

    def _eraser(
        self, fitter: EraserFitter, labels: np.ndarray, rows: np.ndarray, rank: int | None = None
    ) -> tuple[Eraser, list[float]]:
        chosen = torch.from_numpy(labels[rows])
        if self.settings.method == "inlp":
            return fitter.inlp(chosen, self._some_groups(rows, 0.2), self.prior / len(rows), rank)
        return (fitter.leace if self.settings.method == "leace" else fitter.mean_projection)(chosen), []

    def _fresh_probe(self, rows: np.ndarray, states: Tensor) -> tuple[float, float]:
        """A probe's score and the trivial one's, trained on half of these rows and scored on the rest."""
        scoring = self._some_groups(rows, 0.5)
        design, gold = Design(ArrayFeatures(states), np.flatnonzero(~scoring)), self.gold[rows]
        known, truth = torch.from_numpy(gold[~scoring])[None], gold[scoring]
        l2 = self.prior / design.count
        if self.targets.is_regression:
            said = Ridge(design, known).fit(l2)[0](states[scoring]).numpy()
            trivial = gold[~scoring].mean(0)
        else:
            said = fit_linear(design, known, int(known.max()) + 1, l2)[0](states[scoring]).argmax(1).numpy()
            trivial = np.bincount(gold[~scoring]).argmax()
        return plain_score(self.metric, truth, said), plain_score(self.metric, truth, np.asarray(trivial))

    def _some_groups(self, rows: np.ndarray, share: float) -> np.ndarray:
        """[rows] True for whole groups that hold about this share of the rows."""
        units = self.targets.groups[rows]
        if np.unique(units, return_counts=True)[1].max() > len(rows) * share / 2:
            units = self.targets.sentences[rows]
        _, numbers, sizes = np.unique(units, return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            raise LayerprobeError(
                "Too few texts are left to check the erasure on. Raise --fit-words, or add data."
            )
        order = generator(self.settings.seed, "halves").permutation(len(sizes))
        count = np.clip(np.searchsorted(np.cumsum(sizes[order]), share * len(rows)), 1, len(sizes) - 1)
        return np.isin(numbers, order[:count])
