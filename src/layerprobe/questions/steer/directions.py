"""The directions from one class to another at each site, and the pushes that are made along them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import normalize

from layerprobe.edits.samples import Walk
from layerprobe.edits.saved import Direction, Push
from layerprobe.edits.sites import Sites
from layerprobe.errors import LayerprobeError
from layerprobe.inputs.preparation import Prepared
from layerprobe.inputs.saved_probes import probe_path, stored_probe
from layerprobe.probes.probe import AffineProbe
from layerprobe.progress import progress
from layerprobe.questions.steer.settings import SteerSettings
from layerprobe.results.interventions import DirectionKind
from layerprobe.results.result import Outcome
from layerprobe.seeds import generator
from layerprobe.site import Site


class Aim(NamedTuple):
    """The sites that are pushed at once, and along which kind of direction."""

    sites: Sites
    kind: DirectionKind


@dataclass(frozen=True, repr=False)
class Directions:
    found: Mapping[tuple[Site, DirectionKind], Direction]
    outliers: int  # the most outlying tokens that any site had

    def kinds_at(self, sites: Sites) -> list[DirectionKind]:
        """Those that every one of the sites has."""
        return [kind for kind in get_args(DirectionKind) if all((site, kind) in self.found for site in sites)]

    def pushes(self, aim: Aim, dose: float) -> list[Push]:
        return [self.found[site, aim.kind].at_dose(dose) for site in aim.sites]

    def random_pushes(self, aim: Aim, dose: float, seed: int, draw: int) -> list[Push]:
        """Of the same lengths. A band's layers share one direction, since the real ones also add up."""
        pushes = []
        for site in aim.sites:
            place = site.key if site.component in ("head", "neurons") else aim.sites[0].layer
            real = self.found[site, aim.kind]
            noise = generator(seed, "direction", place, draw).standard_normal(len(real.vector))
            vector = normalize(torch.from_numpy(noise).float(), dim=0) * real.vector.norm()
            pushes.append(replace(real, vector=vector).at_dose(dose))
        return pushes


def find_directions(
    walk: Walk, prepared: Prepared, outcome: Outcome, settings: SteerSettings, positions: str
) -> Directions:
    """At each of the walk's sites. It holds the rows of both classes."""
    found, outliers = {}, 0
    with progress("Finding directions", len(walk.sites)) as advance:
        for site in walk.sites:
            pieces = walk.usual_at(site)
            outliers = max(outliers, pieces.outliers)
            rows, pooled = pieces.by_row(prepared.encoding.rule)
            is_target = prepared.targets.labels[rows] == settings.target
            if is_target.all() or not is_target.any():
                lacking = settings.source if is_target.any() else settings.target
                raise LayerprobeError(f"The sample to fit on lacks {lacking!r}. Raise `--fit-words`.")
            gap = (pooled[is_target].mean(0) - pooled[~is_target].mean(0)).cpu()
            vectors: dict[DirectionKind, Tensor] = {"mean_difference": gap}
            if (unit := _probe_direction(outcome, site, settings)) is not None:
                vectors["probe"] = (gap @ unit) * unit
            for kind, vector in vectors.items():
                found[site, kind] = Direction(
                    layer=site.layer,
                    component=site.component,
                    index=site.index,
                    norm_limit=pieces.norm_limit,
                    method=kind,
                    source=settings.source,
                    target=settings.target,
                    vector=vector,
                    positions={"turn": "prompt", "labelled": "all"}.get(positions, positions),
                )
            advance(1)
    return Directions(found, outliers)


def _probe_direction(outcome: Outcome, site: Site, settings: SteerSettings) -> Tensor | None:
    """Of unit length; None unless the run holds a linear probe at the site."""
    if probe_path(site) not in outcome.files:
        return None
    probe, classes = stored_probe(outcome, site), outcome.result.data.classes
    if not isinstance(probe, AffineProbe) or len(probe.maps) > 1:
        return None
    weights = probe.raw_weights().float()
    return normalize(weights[classes.index(settings.target)] - weights[classes.index(settings.source)], dim=0)
