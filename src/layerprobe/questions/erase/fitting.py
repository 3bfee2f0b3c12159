"""A walk up the model that fits each eraser and its controls, and prepares their swaps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from layerprobe.data.rows.rows import Targets
from layerprobe.edits.samples import (
    LabelledText,
    PieceStates,
    Walk,
    labelled_texts,
    masked,
    reads_cls,
    unseen_rows,
)
from layerprobe.edits.saved import Eraser
from layerprobe.errors import LayerprobeError
from layerprobe.evidence.scores import metric_of, plain_score
from layerprobe.evidence.task import class_numbers, control_seeds, drawn_labels
from layerprobe.inputs.preparation import Prepared
from layerprobe.probes.closed_form import RidgeProbe
from layerprobe.probes.design import ArrayFeatures, Design
from layerprobe.probes.linear import LinearProbe
from layerprobe.probes.probe import Training
from layerprobe.progress import progress
from layerprobe.questions.erase.erasers import Donors, EraserFitter, Swap, rms_length
from layerprobe.questions.erase.settings import EraseSettings
from layerprobe.results.provenance import WHOLE_INPUTS
from layerprobe.results.result import Result
from layerprobe.seeds import generator
from layerprobe.site import Site

_DEFAULT_L2 = 0.01
_INLP_HELD_BACK = 0.2


@dataclass(frozen=True)
class Survival:
    """A fresh probe's scores on held-out rows, without the erasure and with it."""

    before: float
    after: float
    chance: float

    @property
    def share(self) -> float | None:
        """Of the probe's lead over chance."""
        lead = self.before - self.chance
        return float(np.clip((self.after - self.chance) / lead, 0, 1)) if lead > 0 else None


@dataclass(frozen=True, repr=False)
class Removal:
    """An eraser, and the controls that will be scaled to its size."""

    eraser: Eraser
    random: list[Eraser]
    control: list[Eraser]
    size: float  # the RMS length of its edit on held-out tokens
    rounds: list[float]
    survival: Survival
    rows: int
    outliers: int


@dataclass(frozen=True, repr=False)
class FittedErasure:
    removal: Removal
    swap: Swap
    control_swaps: list[Swap]
    fills_site: bool


@dataclass(frozen=True, repr=False)
class _Erasers:
    """For the real labels and for control labels, fitted on the same rows."""

    pieces: PieceStates
    fitter: EraserFitter
    real: Eraser
    rounds: list[float]
    control: list[Eraser]


def default_draws(interventions: int) -> int:
    return 8 if interventions <= 4 else 5


class ErasureFitting:
    """Holds the labels and the control labels, and fits their erasers site by site."""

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
        self.check = _SurvivalCheck(
            targets, self.gold, prepared.encoding.rule, self.prior, settings.seed, prepared.model.device
        )
        trained, seeds = self.gold[targets.rows_of("train")], control_seeds(settings.seed, draws)
        if result.method.control_seeds and targets.keys is not None:
            self.controls = [drawn_labels(targets.keys, trained, seed) for seed in seeds]
        else:
            self.controls = [generator(seed, "shuffle").choice(trained, len(targets)) for seed in seeds]
        # Only the swap is judged, so only its controls need every draw.
        self.scaled_draws, self.random_draws = max(3, draws // 2), max(2, draws // 2)

    def texts(self, rows: np.ndarray, purpose: str) -> Iterator[LabelledText]:
        """Masked if the model will be measured on masked text, so that fit and edit see alike states."""
        model, source = self.prepared.model, generator(self.settings.seed, purpose)
        for text in labelled_texts(model, self.targets, self.prepared.encoding, rows, source):
            yield (
                masked(text, self.prepared.text_model.tokenizer.mask_token_id, source) if self.masks else text
            )

    def fit(self, sites: Sequence[Site]) -> dict[Site, FittedErasure]:
        """Swaps are fitted on unedited states even in a scrub, since a swap leaves the property in them."""
        scrubbed = self._scrub(sites) if self.settings.scrub and len(sites) > 1 else {}
        fitting, checking = self._walks(sites)
        donors, fitted = self._donors(checking), {}
        with progress("Fitting erasers", len(sites)) as advance:
            for site in sites:
                erasers = self._erasers(site, fitting, self.controls)
                held_out = checking.states(site)
                fitted[site] = FittedErasure(
                    removal=scrubbed[site] if scrubbed else self._removal(erasers, checking),
                    swap=Swap.of(erasers.real, donors, held_out),
                    control_swaps=[Swap.of(eraser, donors, held_out) for eraser in erasers.control],
                    fills_site=erasers.fitter.is_filled_by(erasers.real),
                )
                advance(1)
        return fitted

    def _scrub(self, sites: Sequence[Site]) -> dict[Site, Removal]:
        """Each eraser is fitted on states that those below it have already changed."""
        fitting, checking = self._walks(sites)
        removals = {}
        with progress("Scrubbing", len(sites)) as advance:
            for site in sites:
                erasers = self._erasers(site, fitting, self.controls[: self.scaled_draws])
                removals[site] = self._removal(erasers, checking)
                fitting.edit(erasers.real)
                checking.edit(erasers.real)
                advance(1)
        return removals

    def _walks(self, sites: Sequence[Site]) -> tuple[Walk, Walk]:
        """Over training texts, and over held-out ones."""
        model, targets, words = self.prepared.model, self.targets, self.settings.fit_words
        # Survival should describe the text that damage is measured on, so dev only tops up a small test set.
        fresh = (unseen_rows(targets, split) for split in ("test", "dev"))
        held_out = (text for rows in fresh if len(rows) for text in self.texts(rows, "check"))
        training = self.texts(targets.rows_of("train"), "fit")
        return Walk.over(model, training, words, sites), Walk.over(model, held_out, words, sites)

    def _donors(self, checking: Walk) -> Donors:
        usable, source = np.flatnonzero(~checking.is_sink), generator(self.settings.seed, "donors")
        if not len(usable):
            raise LayerprobeError(
                "Every held-out row is a first token, which is never edited. Sweep with --bos."
            )
        if self.targets.unit in WHOLE_INPUTS:
            return Donors.of_texts(usable, checking.rows[usable], source)
        return Donors.of_tokens(usable, source)

    def _erasers(self, site: Site, fitting: Walk, controls: list[np.ndarray]) -> _Erasers:
        pieces = fitting.usual_at(site)
        rows, pooled = pieces.by_row(self.prepared.encoding.rule)
        if len(np.unique(self.gold[rows], axis=0)) < 2:
            raise LayerprobeError("The sample to fit on holds only one label. Raise `--fit-words`.")
        fitter = self._fitter(site, pieces, pooled)
        real, rounds = self._eraser(fitter, self.gold, rows)
        control = [self._eraser(fitter, labels, rows, real.rank)[0] for labels in controls]
        return _Erasers(pieces, fitter, real, rounds, control)

    def _fitter(self, site: Site, pieces: PieceStates, pooled: torch.Tensor) -> EraserFitter:
        """For the rows [rows, width] that the run's probe reads."""
        model = self.prepared.model
        fitter = partial(
            EraserFitter, pooled, site, pieces.norm_limit, not reads_cls(model, self.targets), model.device
        )
        if self.prepared.encoding.rule == "max":
            # A maximum lies outside the tokens' cloud, so their spread says nothing of it, nor its mean of them.
            return fitter(centre=pieces.states.mean(0))
        return fitter(tokens=pieces.states)

    def _eraser(
        self, fitter: EraserFitter, labels: np.ndarray, rows: np.ndarray, rank: int | None = None
    ) -> tuple[Eraser, list[float]]:
        chosen = torch.from_numpy(labels[rows])
        if self.settings.method == "inlp":
            held_back = _some_groups(self.targets, rows, _INLP_HELD_BACK, self.settings.seed)
            return fitter.inlp(chosen, held_back, self.prior / len(rows), rank)
        return (fitter.leace if self.settings.method == "leace" else fitter.mean_projection)(chosen), []

    def _removal(self, erasers: _Erasers, checking: Walk) -> Removal:
        eraser = erasers.real
        held_out = checking.usual_at(eraser.site, eraser.norm_limit)
        sources = (
            generator(self.settings.seed, "subspace", eraser.layer, n) for n in range(self.random_draws)
        )
        return Removal(
            eraser=eraser,
            random=[erasers.fitter.random_subspace(eraser.rank, source) for source in sources],
            control=erasers.control[: self.scaled_draws],
            size=rms_length(eraser.shift(held_out.states)),
            rounds=erasers.rounds,
            survival=self.check.of(eraser, held_out),
            rows=len(erasers.fitter.states),
            outliers=erasers.pieces.outliers,
        )


@dataclass(frozen=True, repr=False)
class _SurvivalCheck:
    targets: Targets
    gold: np.ndarray  # [rows] class numbers, or [rows, outputs] values
    rule: str
    prior: float  # the penalty on the weights, against the summed loss
    seed: int
    device: torch.device

    def of(self, eraser: Eraser, held_out: PieceStates) -> Survival:
        """Each token is erased, as in the live model, and then read as the run's probe reads it."""
        erased = replace(held_out, states=eraser(held_out.states))
        before, chance = self._fresh_probe(*held_out.by_row(self.rule))
        after, _ = self._fresh_probe(*erased.by_row(self.rule))
        return Survival(before, after, chance)

    def _fresh_probe(self, rows: np.ndarray, states: Tensor) -> tuple[float, float]:
        """A probe's score and the trivial one's, trained on half of these rows and scored on the rest."""
        scoring = _some_groups(self.targets, rows, 0.5, self.seed)
        design = Design(ArrayFeatures(states), np.flatnonzero(~scoring), self.device)
        known, truth = self.gold[rows[~scoring]], self.gold[rows[scoring]]
        labels, l2 = torch.from_numpy(known)[None], self.prior / design.count
        if self.targets.is_regression:
            (ridge,) = RidgeProbe(l2).fit(Training(design, labels))
            said, trivial = ridge(states[scoring]), known.mean(0)
        else:
            (linear,) = LinearProbe(l2).fit(Training(design, labels, int(known.max()) + 1))
            said, trivial = linear(states[scoring]).argmax(1), np.bincount(known).argmax()
        metric = metric_of(self.targets.is_regression, False)
        return plain_score(metric, truth, said.numpy()), plain_score(metric, truth, np.asarray(trivial))


def _some_groups(targets: Targets, rows: np.ndarray, share: float, seed: int) -> np.ndarray:
    """[rows] True for whole groups that hold about this share of the rows."""
    units = targets.groups[rows]
    if len(rows) and np.unique(units, return_counts=True)[1].max() > len(rows) * share / 2:
        units = targets.sentences[rows]
    _, numbers, sizes = np.unique(units, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise LayerprobeError(
            "Too few texts are left to check the erasure on. Raise `--fit-words`, or add data."
        )
    order = generator(seed, "halves").permutation(len(sizes))
    count = np.clip(np.searchsorted(np.cumsum(sizes[order]), share * len(rows)), 1, len(sizes) - 1)
    return np.isin(numbers, order[:count])
