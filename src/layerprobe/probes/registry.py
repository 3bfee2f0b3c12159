"""The kinds of probe that `probe=` can name."""

from collections.abc import Callable

from layerprobe.errors import LayerprobeError, listing, suggestion
from layerprobe.probes.closed_form import MeanProbe, RidgeProbe
from layerprobe.probes.linear import LinearProbe, LowRankProbe
from layerprobe.probes.mlp import MlpProbe
from layerprobe.probes.probe import ProbeKind
from layerprobe.probes.sequence.fitting import AttentionProbe, RollingProbe
from layerprobe.seeds import stable_hash
from layerprobe.settings.sweep import ProbeSettings

Maker = Callable[[ProbeSettings], ProbeKind]


def _linear(settings: ProbeSettings) -> ProbeKind:
    if settings.rank:
        return LowRankProbe(settings.rank, max_steps=settings.max_steps)
    return LinearProbe(max_steps=settings.max_steps)


def _mlp(settings: ProbeSettings) -> ProbeKind:
    seed = stable_hash(settings.seed, "mlp")
    return MlpProbe(settings.hidden, settings.dropout, max_epochs=settings.max_steps, seed=seed)


_MAKERS: dict[str, Maker] = {
    "linear": _linear,
    "mlp": _mlp,
    "mean": lambda settings: MeanProbe(settings.covariance),
    "attention": lambda settings: AttentionProbe(max_steps=settings.max_steps),
    "rolling": lambda settings: RollingProbe(max_steps=settings.max_steps, window=settings.window),
}
_BUILT_IN = frozenset(_MAKERS)


def register_probe(name: str, make: Maker) -> None:
    """Add a kind of probe of your own.

    Args:
        name: What `probe=` then chooses it by.
        make: Builds the ProbeKind from a sweep's settings.
    """
    if name in _BUILT_IN:
        raise LayerprobeError(f"{name!r} is a built-in probe. Choose another name.")
    _MAKERS[name] = make


def is_registered(name: object) -> bool:
    """Whether `register_probe` gave this name its meaning, which only this process then knows."""
    return isinstance(name, str) and name in _MAKERS.keys() - _BUILT_IN


def probe_kind(settings: ProbeSettings, *, for_numbers: bool = False) -> ProbeKind:
    """The probe that the settings ask for, with their penalty if they give one."""
    kind = RidgeProbe() if for_numbers and settings.probe == "linear" else _chosen(settings)
    if settings.l2 == "auto":
        return kind
    if kind.l2 is None:
        raise LayerprobeError(
            f"`--l2` has no effect on the probe {kind.name}. Set its penalty on the probe itself."
        )
    return kind.with_penalty(settings.l2)


def _chosen(settings: ProbeSettings) -> ProbeKind:
    probe = settings.probe
    if isinstance(probe, ProbeKind):
        return probe
    if isinstance(probe, str) and probe in _MAKERS:
        return _MAKERS[probe](settings)
    if isinstance(probe, str) and not probe.startswith("sklearn."):
        raise LayerprobeError(
            f"Bad value {probe!r} for `--probe`.{suggestion(probe, _MAKERS)} There are {listing(_MAKERS)}, "
            "and any scikit-learn estimator, like sklearn.svm.LinearSVC."
        )
    from layerprobe.probes.estimator import EstimatorProbe, estimator_named  # scikit-learn is slow to import

    return EstimatorProbe(estimator_named(probe) if isinstance(probe, str) else probe, settings.seed)
