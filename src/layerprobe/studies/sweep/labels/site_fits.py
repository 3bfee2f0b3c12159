"""Fitting every site on one fold, under one penalty that is chosen where the signal is."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from layerprobe.activations.sources import StateSource
from layerprobe.evidence.code_length import OnlineCode
from layerprobe.evidence.measures import Answers
from layerprobe.evidence.task import Task
from layerprobe.probes.design import Features, JoinedFeatures
from layerprobe.probes.kind import ProbeKind
from layerprobe.progress import log
from layerprobe.site import Site
from layerprobe.studies.sweep.labels.choosing import best_on_dev
from layerprobe.studies.sweep.labels.fitting import Fitter, ProbeFit
from layerprobe.studies.sweep.labels.online_code import online_code
from layerprobe.studies.sweep.labels.penalty import (
    WORTHWHILE,
    PenaltySearch,
    dev_loss,
    holds_most_of_the_signal,
    search_penalty,
)
from layerprobe.studies.sweep.labels.sparse import SparseFits, fit_sparse
from layerprobe.studies.workers import run_jobs

_NARROW = 128  # features; a pass over one such site is too little work to keep the processor busy
_BUNDLE_FEATURES = 1024
_MOST_IN_A_BUNDLE = 16
_SPARSE_L2 = 1e-3  # at most: a penalty that suits thousands of features would smother a handful


@dataclass(frozen=True, repr=False)
class SiteFit:
    """All that was found at one site, or for one baseline, on one fold."""

    answers: Answers
    l2: float | None = None
    code: OnlineCode | None = None
    sparse: SparseFits | None = None
    conditional: tuple[Answers, Answers] | None = None  # from layer 0 alone, and joined with this site

    @property
    def probe_fit(self) -> ProbeFit:
        assert isinstance(self.answers, ProbeFit)
        return self.answers

    @property
    def converged(self) -> bool:
        sparse = self.sparse.by_size.values() if self.sparse else ()
        return all(part.converged for part in (self.probe_fit, self.code, *sparse) if part)


@dataclass
class FoldFitting:
    """`fitter` takes on the penalty once it has been chosen, so that every later fit shares it."""

    tasks: Mapping[int, Task]  # by offset
    fitter: Fitter
    searches_penalty: bool
    executor: Executor | None = None
    name: str = ""  # of the fold, for progress bars
    search: PenaltySearch | None = None
    unconverged: list[str] = field(default_factory=list)

    def fit_sites(self, states: StateSource) -> dict[Site, SiteFit]:
        fits = self._fit_with_penalty_search(states) if self.searches_penalty else self.fit("Fitting", states)
        return {site: SiteFit(fit, self.fitter.kind.l2) for site, fit in fits.items()}

    def fit(self, description: str, states: StateSource) -> dict[Site, ProbeFit]:
        """Under the penalty as it stands."""
        bundles = list(_bundles(states))
        jobs = [
            ([states.features(site) for site in bundle], self.tasks[bundle[0].offset]) for bundle in bundles
        ]
        solved = run_jobs(description + self.name, self.fitter.fit, jobs, self.executor)
        fits = {
            site: fit
            for bundle, some in zip(bundles, solved, strict=True)
            for site, fit in zip(bundle, some, strict=True)
        }
        return {site: fits[site] for site in states.sites}

    def fit_others(
        self, description: str, jobs: Mapping[str, tuple[Features, Task, ProbeKind]]
    ) -> dict[str, ProbeFit]:
        """Each under a probe of its own. The names are for the warning about those that do not converge."""
        calls = [
            (replace(self.fitter, kind=kind), [features], task) for features, task, kind in jobs.values()
        ]
        solved = run_jobs(description + self.name, Fitter.fit, calls, self.executor)
        fits = {name: fit for name, (fit,) in zip(jobs, solved, strict=True)}
        self.unconverged += [name for name, fit in fits.items() if not fit.converged]
        return fits

    def with_sparse(
        self, states: StateSource, fits: Mapping[Site, SiteFit], sizes: Sequence[int], seed: int
    ) -> dict[Site, SiteFit]:
        fitter = self.fitter
        if self.search:
            fitter = replace(fitter, kind=fitter.kind.with_penalty(min(self.search.l2, _SPARSE_L2)))
        jobs = [(features, self.tasks[site.offset], fitter, sizes, seed) for site, features in states]
        found = run_jobs("Fitting sparse probes" + self.name, fit_sparse, jobs, self.executor)
        return {
            site: replace(fits[site], sparse=sparse) for site, sparse in zip(states.sites, found, strict=True)
        }

    def with_codes(
        self, states: StateSource, fits: Mapping[Site, SiteFit], units: np.ndarray, seed: int
    ) -> dict[Site, SiteFit]:
        jobs = [(features, fits[site].probe_fit, self.fitter, units, seed) for site, features in states]
        codes = run_jobs("Sending the online code" + self.name, online_code, jobs, self.executor)
        return {site: replace(fits[site], code=code) for site, code in zip(states.sites, codes, strict=True)}

    def with_conditional(
        self, states: StateSource, fits: Mapping[Site, SiteFit], layer_0: StateSource
    ) -> dict[Site, SiteFit]:
        """For H(label | layer 0) - H(label | layer 0 and this site), under the same probe and penalty."""
        fits, kind = dict(fits), self.fitter.kind
        for base_site, base in layer_0:
            task = self.tasks[base_site.offset].without_controls()
            later = [site for site in states.sites if site.offset == base_site.offset and site != base_site]
            # A second copy of layer 0 would halve the penalty on it and so seem to add bits. Layer 0
            # alone therefore gets that choice too, and dev picks.
            penalties = (kind.l2 or 0, (kind.l2 or 0) / 2)
            jobs = {f"layer 0 at l2 {l2:g}": (base, task, kind.with_penalty(l2)) for l2 in penalties}
            jobs |= {
                f"layer 0 with {site.label}": (JoinedFeatures((base, states.features(site))), task, kind)
                for site in later
            }
            solved = list(self.fit_others("Fitting conditional probes", jobs).values())
            alone = min(solved[:2], key=lambda fit: dev_loss(task, fit.dev))
            for site, together in zip(later, solved[2:], strict=True):
                fits[site] = replace(fits[site], conditional=(alone, together))
        return fits

    def _fit_with_penalty_search(self, states: StateSource) -> dict[Site, ProbeFit]:
        """The middle site chooses first. If the signal then proves to lie elsewhere, that site chooses again."""
        own = [site for site in states.sites if not site.offset] or states.sites
        middle = own[len(own) // 2]
        self._adopt(self._search_at(states, middle))
        fits = self.fit("Fitting", states)
        best = best_on_dev(fits)
        task = fits[best].task
        if best == middle or holds_most_of_the_signal(task, fits[middle].dev, fits[best].dev):
            return fits
        again = self._search_at(states, best)
        if again.l2 == self.fitter.kind.l2 or again.losses[again.l2] > WORTHWHILE * dev_loss(
            task, fits[best].dev
        ):
            return fits
        self._adopt(again)
        return self.fit("Fitting again", states)

    def _search_at(self, states: StateSource, site: Site) -> PenaltySearch:
        job = (site, states.features(site), self.tasks[site.offset], self.fitter)
        return run_jobs("Choosing the penalty" + self.name, search_penalty, [job], self.executor)[0]

    def _adopt(self, search: PenaltySearch) -> None:
        self.search, self.fitter = search, replace(self.fitter, kind=self.fitter.kind.with_penalty(search.l2))
        log.info("Chose l2 = %g by dev loss at %s%s.", search.l2, search.site.label, self.name)


def _bundles(states: StateSource) -> Iterator[list[Site]]:
    """Narrow sites of one width and offset, several at a time; any other site alone."""

    def likeness(site: Site) -> tuple[int, int]:
        return site.offset, states.features(site).shape[1]

    for (_, width), alike in groupby(sorted(states.sites, key=likeness), likeness):
        sites = list(alike)
        size = min(_MOST_IN_A_BUNDLE, _BUNDLE_FEATURES // width) if width <= _NARROW else 1
        yield from (sites[start : start + size] for start in range(0, len(sites), size))
