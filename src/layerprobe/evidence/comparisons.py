"""Setting sites beside one another and beside their baselines."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerprobe.evidence.bootstrap import Statistic
from layerprobe.results.layers import Baseline
from layerprobe.results.record import Estimate, site_fields
from layerprobe.results.result import Peak, Peaks
from layerprobe.site import Site


@dataclass(frozen=True)
class Scored:
    """A site or a baseline, with the draws that comparisons need."""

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


@dataclass(frozen=True)
class Rivals:
    """What one site is compared with."""

    trivial: Scored  # the majority class, the mean or the chain
    best_baseline: Scored
    floor: Scored | None  # random word vectors
    layer_0: Scored | None
    untrained: Scored | None  # the same site of every untrained twin, as one draw each


def estimate(statistic: Statistic | None) -> Estimate | None:
    """None also where the measure is undefined, as R² is on rows that are all alike."""
    return statistic.estimate() if statistic and np.isfinite(statistic.value) else None


def comparisons(scored: Scored, rivals: Rivals) -> dict[str, Any]:
    """The fields of a LayerResult that every kind of probe has."""
    fields = {
        "score": scored.score.estimate(),
        "dev_score": scored.dev_score,
        "control": estimate(scored.control),
        "selectivity": estimate(scored.selectivity),
        "margin": (scored.score - rivals.best_baseline.score).estimate(),
        "over_majority": estimate(scored.score - rivals.trivial.score),
    }
    if scored.selectivity and rivals.floor and rivals.floor.selectivity:
        fields["over_floor"] = estimate(scored.selectivity - rivals.floor.selectivity)
    if rivals.layer_0:
        fields["over_layer_0"] = estimate(scored.score - rivals.layer_0.score)
    if rivals.untrained:
        fields["untrained"] = rivals.untrained.score.estimate()
        fields["untrained_control"] = estimate(rivals.untrained.control)
        fields["over_untrained"] = scored.score.beyond(rivals.untrained.score).estimate()
    return fields


def find_peaks(sites: Mapping[Site, Scored], best: Site) -> Peaks:
    """`best` is the site that dev chose by its score. Dev picks the peak of selectivity too."""
    selectivities = {site: scored.selectivity for site, scored in sites.items() if scored.selectivity}
    most_selective = max(sites, key=lambda site: sites[site].dev_score - sites[site].dev_control)
    return Peaks(
        score=_peak(best, {site: scored.score for site, scored in sites.items()}),
        selectivity=_peak(most_selective, selectivities) if selectivities else None,
    )


def _peak(top: Site, on_test: Mapping[Site, Statistic]) -> Peak:
    """A site ties with the peak unless the test set shows it to be reliably lower, or reliably higher."""
    tied, higher = [], []
    for site in sorted(on_test.keys() - {top}):
        lead = (on_test[top] - on_test[site]).estimate()
        if lead.below_zero:
            higher.append(site)
        elif not lead.above_zero:
            tied.append(site)
    return Peak(
        **site_fields(top),
        ties=sorted({site.layer for site in tied}),
        tied_sites=[site.key for site in tied],
        higher_sites=[site.key for site in higher],
    )
