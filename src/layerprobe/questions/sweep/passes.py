"""Going over the model's sites, under one penalty that is chosen where the signal is.

The middle site chooses it first. If the signal then proves to lie elsewhere, that site chooses again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from layerprobe.data.rows.rows import Targets
from layerprobe.evidence.measures import Answers
from layerprobe.progress import log
from layerprobe.questions.sweep.choosing import (
    PenaltySearch,
    best_on_dev,
    holds_most_of_the_signal,
    is_worth_refitting,
)
from layerprobe.questions.sweep.further import sending_units
from layerprobe.questions.sweep.site_fits import FoldFitting, SiteFit
from layerprobe.settings.sweep import ProbeSettings
from layerprobe.site import Site
from layerprobe.states.sources import StateSource

FoldFits = dict[Site, SiteFit]


@dataclass
class Passes:
    """A pass is free at any site that an earlier one fitted under the same penalty: the journal has its fits."""

    states: StateSource
    layer_0: StateSource | None  # what --conditional compares each site with
    folds: Sequence[FoldFitting]
    targets: Targets
    settings: ProbeSettings
    _leader: dict[Site, Answers] = field(default_factory=dict)  # the best site so far, on the first fold

    def fit(self) -> list[FoldFits]:
        if self.settings.l2 == "auto" and self.folds[0].fitter.kind.wants_penalty_search:
            self._settle_penalties()
            self.states.rest()  # so that a second pass goes from the bottom, as a stored one does
        for fold in self.folds:
            fold.unconverged.clear()  # of fits under a penalty that did not stand
        return self._pass(self.states.sites, in_full=True)

    def _settle_penalties(self) -> None:
        states = self.states
        middle = _middle(states.sites)
        for fold in self.folds:
            fold.cold_layers = (1, middle.layer)  # where a stream may not have come from the layer below
        if states.is_streamed:
            self._fit_on_the_way_to(middle)
        for fold in self.folds:
            _choose(fold, fold.search_at(states, middle))
        # A streamed site is dear to get back, so it has all its work done under a penalty that may not stand.
        fits = self._pass(states.sites, in_full=states.is_streamed)
        best = [best_on_dev(_answers(own)) for own in fits]
        for number in sorted(range(len(fits)), key=best.__getitem__):  # upward, as a stream goes
            self._reconsider(self.folds[number], fits[number], middle, best[number])

    def _fit_on_the_way_to(self, middle: Site) -> None:
        """Fit the layers below it under the penalty that the lowest would choose, which is often the middle's too.

        Where it is not, these fits are never looked up, and the stream goes back for those layers. It would have
        had to anyway. Layer 0 waits, since going back to it runs no block.
        """
        below = [site for site in self.states.sites if 0 < site.layer < middle.layer]
        if not below:
            return
        lowest = _middle([site for site in below if site.layer == below[0].layer])
        for fold in self.folds:
            fold.adopt(fold.search_at(self.states, lowest))
        self._pass(below, in_full=True)

    def _reconsider(self, fold: FoldFitting, fits: FoldFits, middle: Site, best: Site) -> None:
        task, said = fits[best].answers.task, fits[best].answers.dev
        if best == middle or holds_most_of_the_signal(task, fits[middle].answers.dev, said):
            return
        again = fold.search_at(self.states, best)
        if again.l2 != fold.fitter.kind.l2 and is_worth_refitting(task, said, again):
            _choose(fold, again)

    def _pass(self, sites: Sequence[Site], *, in_full: bool) -> list[FoldFits]:
        """For each fold, the fits of these sites. A site is fitted on every fold while it is in hand."""
        fits: list[FoldFits] = [{} for _ in self.folds]
        for stage in self.states.stages(sites):
            for fold, own in zip(self.folds, fits, strict=True):
                l2 = fold.fitter.kind.l2
                plain = {site: SiteFit(fit, l2) for site, fit in fold.fit("Fitting", stage).items()}
                own.update(self._with_further_evidence(fold, stage, plain) if in_full else plain)
            if self.states.is_streamed:
                self._keep_for_later(_answers({site: fits[0][site] for site in stage.sites}))
        return [{site: own[site] for site in sites} for own in fits]

    def _with_further_evidence(self, fold: FoldFitting, stage: StateSource, fits: FoldFits) -> FoldFits:
        settings = self.settings
        if settings.sparse:
            fits = fold.with_sparse(stage, fits, settings.sparse, settings.seed)
        if settings.mdl:
            units = sending_units(self.targets, fold.tasks[0].fold)
            fits = fold.with_codes(stage, fits, units, settings.seed)
        if self.layer_0 is not None:
            fits = fold.with_conditional(stage, fits, self.layer_0)
        return fits

    def _keep_for_later(self, newest: Mapping[Site, Answers]) -> None:
        """The best site may yet choose the penalty, and be examined."""
        rivals = dict(sorted((self._leader | dict(newest)).items()))
        best = best_on_dev(rivals)
        self._leader = {best: rivals[best]}
        for_capacity = [site for site in self.states.sites if site.layer == self.settings.capacity_layer]
        self.states.keep([best, *for_capacity])


def _middle(sites: Sequence[Site]) -> Site:
    own = [site for site in sites if not site.offset] or sites
    return own[len(own) // 2]


def _choose(fold: FoldFitting, search: PenaltySearch) -> None:
    fold.adopt(search)
    log.info("Chose l2 = %g by dev loss at %s%s.", search.l2, search.site.label, fold.name)


def _answers(fits: FoldFits) -> dict[Site, Answers]:
    return {site: fit.answers for site, fit in fits.items()}
