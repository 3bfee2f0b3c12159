"""The further tests that the verdict needs of the site that dev chose."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerprobe.activations.sources import StateSource
from layerprobe.evidence.bootstrap import Statistic
from layerprobe.evidence.comparisons import Scored
from layerprobe.evidence.measures import Measurer
from layerprobe.evidence.verdict import chance_ranking, is_at_ceiling
from layerprobe.site import Site
from layerprobe.studies.sweep.experiment import Choice, Examination, along
from layerprobe.studies.sweep.labels.fitting import Fitter
from layerprobe.studies.sweep.labels.held_out_types import held_out_types
from layerprobe.studies.sweep.labels.site_fits import SiteFit
from layerprobe.studies.sweep.labels.spelling import Spelling


@dataclass(frozen=True)
class Examiner:
    measurer: Measurer
    fitter: Fitter  # of the saved fold
    spelling: Callable[[int], Spelling]  # by offset
    seed: int

    def examine(
        self,
        states: StateSource,
        fits: Mapping[Site, Sequence[SiteFit]],
        baselines: Mapping[str, Sequence[SiteFit]],
        choice: Choice,
    ) -> Examination:
        chosen = along(fits, choice.sites)
        answers, scored = [fit.answers for fit in chosen], self._scored(chosen)
        task = answers[choice.saved_fold].task
        measures = {"ranking": self.measurer.ranking(answers)}
        if task.keys is not None and (within_words := self.measurer.ranking_within_words(answers)):
            measures["within_words"] = within_words
        for name in ("spelling", "test_majority", "test_mean"):
            if name in baselines:
                measures[f"over_{name}"] = (scored.score - self._scored(baselines[name]).score).estimate()
        found = Examination(
            measures,
            converged=all(fit.probe_fit.converged for fit in chosen),
            ranks_across_folds=self.measurer.ranks_across_folds,
        )
        if scored.control is None:
            return found
        control = scored.control
        if choice.site.component == "head":
            control = self._best_control(fits)
            measures["over_best_control"] = (scored.score - control).estimate()
        at_ceiling = self._is_at_ceiling(max(control.value, scored.control.value), baselines)
        is_in_doubt = at_ceiling or ("over_spelling" in measures and not measures["over_spelling"].above_zero)
        if is_in_doubt and measures["ranking"].is_above(chance_ranking(task.metric)):
            features = states.features(choice.site)
            measures |= held_out_types(features, task, self.fitter, self.spelling(task.offset), self.seed)
        return replace(found, measures=measures, control_at_ceiling=at_ceiling)

    def _scored(self, fits: Sequence[SiteFit]) -> Scored:
        return self.measurer.scored([fit.answers for fit in fits])

    def _best_control(self, fits: Mapping[Site, Sequence[SiteFit]]) -> Statistic:
        """Of many heads, one suits any labelling by luck. So the control chooses its own on dev too."""
        folds = range(len(next(iter(fits.values()))))
        path = [
            max(fits, key=lambda site: np.mean(fits[site][fold].answers.dev_scores[1:])) for fold in folds
        ]
        control = self._scored(along(fits, path)).control
        assert control is not None
        return control

    def _is_at_ceiling(self, control: float, baselines: Mapping[str, Sequence[SiteFit]]) -> bool:
        guessing = self._scored(next(iter(baselines.values()))).control
        ceiling = self._scored(baselines["lookup"]).control
        assert guessing is not None and ceiling is not None
        return is_at_ceiling(control, guessing.value, ceiling.value)
