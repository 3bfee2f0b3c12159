"""Every site beside its rivals: the baselines, layer 0 and the untrained model."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic

import numpy as np

from layerprobe.evidence.bootstrap import Statistic, across_seeds
from layerprobe.evidence.comparisons import Rivals, Scored, comparisons
from layerprobe.results.layers import Baseline
from layerprobe.site import Site
from layerprobe.studies.sweep.experiment import Experiment, Fit, along


class Standings(Generic[Fit]):
    """A path is a site for each fold: the same one throughout, or the one that each fold chose."""

    def __init__(
        self,
        experiment: Experiment[Fit],
        fits: Mapping[Site, Sequence[Fit]],
        baselines: Mapping[str, Mapping[int, Sequence[Fit]]],
        ordered: bool,
    ) -> None:
        self.experiment, self.fits, self.ordered = experiment, fits, ordered
        self._baseline_fits = baselines
        # Where the model is read at the best of several offsets, so is each baseline.
        self._best_fits = {name: along(at, experiment.choose(at)) for name, at in baselines.items()}
        self.baselines = {name: experiment.scored(best) for name, best in self._best_fits.items()}
        self.twins: list[Mapping[Site, Sequence[Fit]]] = []
        self._scored: dict[tuple[Site, ...], Scored] = {}
        self._floors: dict[tuple[int, ...], Scored] = {}

    def add_twin(self, fits: Mapping[Site, Sequence[Fit]]) -> None:
        """An untrained model. As a baseline it chooses its own best site, as the model does."""
        self.twins.append(fits)
        best = [along(twin, self.experiment.choose(twin)) for twin in self.twins]
        self._best_fits["untrained"] = best[0]
        self.baselines["untrained"] = _as_draws([self.experiment.scored(one) for one in best])

    @property
    def best_baseline(self) -> str:
        """The highest on test. One that dev chose may fall below another there, and flatter the margin."""
        return max(self.baselines, key=lambda name: self.baselines[name].score.value)

    def scored(self, path: tuple[Site, ...]) -> Scored:
        if path not in self._scored:
            self._scored[path] = self.experiment.scored(along(self.fits, path))
        return self._scored[path]

    def compared(self, path: tuple[Site, ...]) -> dict[str, Any]:
        """The fields of a LayerResult that set it beside its rivals."""
        layer_0 = tuple(Site(0, offset=site.offset) for site in path)
        has_layer_0 = self.ordered and all(site in self.fits for site in layer_0)
        rivals = Rivals(
            trivial=next(iter(self.baselines.values())),
            best_baseline=self.baselines[self.best_baseline],
            floor=self._floor(tuple(site.offset for site in path)),
            layer_0=self.scored(layer_0) if has_layer_0 else None,
            untrained=self._untrained(path),
        )
        return comparisons(self.scored(path), rivals)

    def baselines_along(self, path: tuple[Site, ...]) -> dict[str, list[Fit]]:
        """Each baseline, read at the path's offsets."""
        offsets = [site.offset for site in path]
        return {
            name: along(at, offsets) for name, at in self._baseline_fits.items() if set(offsets) <= set(at)
        }

    def lead_over_best_untrained(self, path: tuple[Site, ...]) -> Statistic:
        return self.scored(path).score.beyond(self.baselines["untrained"].score)

    def lead_over_untrained(self, path: tuple[Site, ...]) -> Statistic:
        untrained = self._untrained(path)
        assert untrained is not None
        return self.scored(path).score.beyond(untrained.score)

    def recorded_baselines(self) -> dict[str, Baseline]:
        recorded = {
            name: scored.baseline().model_copy(update=self.experiment.baseline_details(self._best_fits[name]))
            for name, scored in self.baselines.items()
        }
        if "lookup" in recorded and (ceiling := recorded["lookup"].control):
            recorded["ceiling"] = Baseline(score=ceiling)
        return recorded

    def _floor(self, offsets: tuple[int, ...]) -> Scored | None:
        if "random_vectors" not in self._baseline_fits:
            return None
        if offsets not in self._floors:
            self._floors[offsets] = self.experiment.scored(
                along(self._baseline_fits["random_vectors"], offsets)
            )
        return self._floors[offsets]

    def _untrained(self, path: tuple[Site, ...]) -> Scored | None:
        return (
            _as_draws([self.experiment.scored(along(twin, path)) for twin in self.twins])
            if self.twins
            else None
        )


def _as_draws(twins: Sequence[Scored]) -> Scored:
    controls = [twin.control for twin in twins if twin.control]
    return Scored(
        score=across_seeds([twin.score for twin in twins]),
        control=across_seeds([control.averaged() for control in controls] if len(controls) > 1 else controls)
        if controls
        else None,
        dev_score=float(np.mean([twin.dev_score for twin in twins])),
    )
