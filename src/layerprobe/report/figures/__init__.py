"""The figures of one run."""

from collections.abc import Callable

from matplotlib.figure import Figure

from layerprobe.errors import LayerprobeError, listing, suggestion
from layerprobe.report.figures import interventions, sweep
from layerprobe.report.figures.drawing import compose
from layerprobe.report.figures.panels import Panel
from layerprobe.results.result import Result


def _overview(result: Result) -> list[Panel]:
    """Scores and selectivity; beneath them the fullest erasure, so that damage lies under selectivity."""
    panels = sweep.scores(result) + sweep.selectivity(result)
    if groups := interventions.erasure_groups(result):
        panels += interventions.erasure_pair(result, max(groups, key=len))
    return panels


FIGURES: dict[str, Callable[[Result], list[Panel]]] = {
    "overview": _overview,
    "selectivity": sweep.selectivity,
    "scores": sweep.scores,
    "untrained": sweep.untrained,
    "capacity": sweep.capacity,
    "code_length": sweep.code_length,
    "learning_curve": sweep.learning_curve,
    "conditional": sweep.conditional,
    "structure": sweep.structure,
    "evaluations": sweep.evaluations,
    "detection": sweep.detection,
    "erasure": interventions.erasure,
    "steering": interventions.steering,
}


def available(result: Result) -> dict[str, list[Panel]]:
    """The figures that this run has the measurements for."""
    return {name: panels for name, describe in FIGURES.items() if (panels := describe(result))}


def draw(result: Result, name: str = "overview") -> Figure:
    """One figure, which belongs to no pyplot window and changes no global setting."""
    figures = available(result)
    if name not in figures:
        cause = (
            f"This run has nothing to draw for {name!r}"
            if name in FIGURES
            else f"No figure is named {name!r}"
        )
        hint = "" if name in FIGURES else suggestion(name, figures)
        raise LayerprobeError(f"{cause}. Choose from: {listing(figures)}.{hint}")
    return compose(figures[name])
