"""The same site under probes from low rank to an MLP."""

from collections.abc import Mapping, Sequence

from layerprobe.evidence.comparisons import estimate
from layerprobe.evidence.measures import Measurer
from layerprobe.evidence.task import Task
from layerprobe.probes.kind import ProbeKind
from layerprobe.probes.low_rank import LowRankProbe
from layerprobe.probes.probe import AffineProbe
from layerprobe.probes.registry import probe_kind
from layerprobe.results.layers import Capacity, CapacityPoint
from layerprobe.results.record import site_fields
from layerprobe.settings.sweep import ProbeSettings
from layerprobe.site import Site
from layerprobe.studies.sweep.labels.fitting import ProbeFit

LINEAR = "linear"
_RANKS = (1, 2, 4, 8, 16, 32, 64)
_NARROW_MLP = 32


def capacity_ladder(
    task: Task, width: int, settings: ProbeSettings, l2: float | None
) -> dict[str, ProbeKind]:
    """In rising capacity. K classes never need a rank above K - 1, so that is the linear probe."""

    def kind(**changes: object) -> ProbeKind:
        return probe_kind(settings.model_copy(update=changes))

    ranks = [rank for rank in _RANKS if rank < min(task.trained_classes - 1, width)]
    ladder = {f"rank {rank}": kind(rank=rank, l2=l2) for rank in ranks} | {LINEAR: kind(l2=l2)}
    shapes = [(_NARROW_MLP,), settings.hidden] if min(settings.hidden) > _NARROW_MLP else [settings.hidden]
    for hidden in shapes:
        ladder["MLP " + "×".join(map(str, hidden))] = kind(probe="mlp", hidden=hidden, l2="auto")
    return ladder


def summarise_capacity(
    site: Site, ladder: Mapping[str, ProbeKind], fits: Mapping[str, Sequence[ProbeFit]], measurer: Measurer
) -> Capacity:
    scored = {name: measurer.scored(fits[name]) for name in ladder}
    points = [
        CapacityPoint(
            name=name,
            parameters=_parameters(kind, fits[name][0]),
            score=scored[name].score.estimate(),
            control=estimate(scored[name].control),
            selectivity=estimate(scored[name].selectivity),
            converged=all(fit.converged for fit in fits[name]),
        )
        for name, kind in ladder.items()
    ]
    linear, mlp = scored[LINEAR], scored[points[-1].name]
    return Capacity(
        **site_fields(site),
        points=points,
        score_change=(mlp.score - linear.score).estimate(),
        selectivity_change=estimate(mlp.selectivity - linear.selectivity)
        if mlp.selectivity and linear.selectivity
        else None,
    )


def _parameters(kind: ProbeKind, fit: ProbeFit) -> int:
    assert isinstance(fit.probe, AffineProbe)
    if isinstance(kind, LowRankProbe):
        return kind.rank * (fit.probe.width + fit.probe.outputs) + fit.probe.outputs
    return sum(weights.numel() + len(bias) for weights, bias in fit.probe.maps)
