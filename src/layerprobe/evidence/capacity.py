"""The same layer under probes from low rank to an MLP."""

from layerprobe.evidence.fitting import LayerFit
from layerprobe.evidence.measures import Scored, estimate
from layerprobe.evidence.task import Task
from layerprobe.evidence.verdict import interval
from layerprobe.results.layers import Capacity, CapacityPoint
from layerprobe.settings.sweep import ProbeSettings

LINEAR = "linear"
_RANKS = (1, 2, 4, 8, 16, 32, 64)
_NARROW_MLP = 32


def capacity_ladder(task: Task, width: int, settings: ProbeSettings) -> dict[str, ProbeSettings]:
    """In rising capacity. K classes never need a rank above K - 1, so that is the linear probe."""
    plain = settings.model_copy(update={"mdl": False})
    ranks = [rank for rank in _RANKS if rank < min(task.trained_classes - 1, width)]
    ladder = {f"rank {rank}": plain.model_copy(update={"rank": rank}) for rank in ranks} | {LINEAR: plain}
    for hidden in ([(_NARROW_MLP,)] if min(settings.hidden) > _NARROW_MLP else []) + [settings.hidden]:
        ladder["MLP " + "×".join(map(str, hidden))] = plain.model_copy(
            update={"probe": "mlp", "hidden": hidden}
        )
    return ladder


def summarise_capacity(
    layer: int, ladder: dict[str, ProbeSettings], fits: dict[str, LayerFit], scored: dict[str, Scored]
) -> Capacity:
    points = [
        CapacityPoint(
            name=name,
            parameters=_parameters(fits[name], ladder[name].rank),
            score=scored[name].score.estimate(),
            control=estimate(scored[name].control),
            selectivity=estimate(scored[name].selectivity),
            converged=fits[name].converged,
        )
        for name in ladder
    ]
    name = points[-1].name
    linear, mlp = scored[LINEAR], scored[name]
    text = (
        f"At layer {layer}, going from the linear probe to an {name} changes the score by "
        f"{interval((mlp.score - linear.score).estimate(), '+.3f')}"
    )
    if linear.selectivity and mlp.selectivity:
        text += f" and selectivity by {interval((mlp.selectivity - linear.selectivity).estimate(), '+.3f')}"
    return Capacity(layer=layer, points=points, text=f"{text}.")


def _parameters(fit: LayerFit, rank: int | None) -> int:
    return sum(
        (rank * sum(weights.shape) if rank else weights.numel()) + len(bias)
        for weights, bias in fit.probe.maps
    )
