"""A walk up the model that fits each eraser and its controls, and prepares their swaps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from layerprobe.errors import LayerprobeError
from layerprobe.evidence.controls import control_labels, control_seeds
from layerprobe.evidence.task import class_numbers
from layerprobe.interventions.edits import Eraser
from layerprobe.interventions.erase.erasers import EraserFitter, rms_length
from layerprobe.interventions.erase.swaps import Donors, Swap
from layerprobe.interventions.samples import LabelledText, labelled_texts, masked, reads_cls, unseen_rows
from layerprobe.progress import progress
from layerprobe.results.provenance import WHOLE_INPUTS
from layerprobe.results.result import Result
from layerprobe.seeds import generator
from layerprobe.settings.reuse import EraseSettings
from layerprobe.site import Site
from layerprobe.studies.editing.pieces import LabelledWalk, PieceStates
from layerprobe.studies.erase.survival import Survival, SurvivalCheck, some_groups
from layerprobe.studies.inputs.preparation import Prepared

_DEFAULT_L2 = 0.01
_INLP_HELD_BACK = 0.2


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
        self.check = SurvivalCheck(
            targets, self.gold, prepared.encoding.rule, self.prior, settings.seed, prepared.model.device
        )
        trained, seeds = self.gold[targets.rows_of("train")], control_seeds(settings.seed, draws)
        if result.method.control_seeds and targets.keys is not None:
            self.controls = [control_labels(targets.keys, trained, seed) for seed in seeds]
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
                held_out = checking.source.states(site)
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
                fitting.source.edit(erasers.real)
                checking.source.edit(erasers.real)
                advance(1)
        return removals

    def _walks(self, sites: Sequence[Site]) -> tuple[LabelledWalk, LabelledWalk]:
        """Over training texts, and over held-out ones."""
        model, targets, words = self.prepared.model, self.targets, self.settings.fit_words
        # Survival should describe the text that damage is measured on, so dev only tops up a small test set.
        fresh = (unseen_rows(targets, split) for split in ("test", "dev"))
        held_out = (text for rows in fresh if len(rows) for text in self.texts(rows, "check"))
        training = self.texts(targets.rows_of("train"), "fit")
        return LabelledWalk(model, training, words, sites), LabelledWalk(model, held_out, words, sites)

    def _donors(self, checking: LabelledWalk) -> Donors:
        usable, source = np.flatnonzero(~checking.is_sink), generator(self.settings.seed, "donors")
        if not len(usable):
            raise LayerprobeError(
                "Every held-out row is a first token, which is never edited. Sweep with --bos."
            )
        if self.targets.unit in WHOLE_INPUTS:
            return Donors.of_texts(usable, checking.rows[usable], source)
        return Donors.of_tokens(usable, source)

    def _erasers(self, site: Site, fitting: LabelledWalk, controls: list[np.ndarray]) -> _Erasers:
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
            held_back = some_groups(self.targets, rows, _INLP_HELD_BACK, self.settings.seed)
            return fitter.inlp(chosen, held_back, self.prior / len(rows), rank)
        return (fitter.leace if self.settings.method == "leace" else fitter.mean_projection)(chosen), []

    def _removal(self, erasers: _Erasers, checking: LabelledWalk) -> Removal:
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
