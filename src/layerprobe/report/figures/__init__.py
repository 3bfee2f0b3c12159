"""The figures of one run."""

from collections.abc import Callable
from dataclasses import replace

from matplotlib.figure import Figure

from layerprobe.errors import LayerprobeError, listing, suggestion
from layerprobe.report import wording
from layerprobe.report.figures import interventions, slices, sparse, sweep
from layerprobe.report.figures.drawing import compose
from layerprobe.report.figures.heat_maps import compose_maps
from layerprobe.report.figures.panels import Panel
from layerprobe.report.figures.patching import patching_figures
from layerprobe.report.heat_maps import MAPS, HeatMap, require_measured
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
    "slices": slices.slices,
    "sparse": sparse.sparse,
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
    """The charts that this run has the measurements for."""
    subject = wording.title(result)
    return {
        name: [replace(panel, subject=subject) for panel in panels]
        for name, describe in FIGURES.items()
        if (panels := describe(result))
    }


def available_maps(result: Result, statistic: str | None = None) -> dict[str, list[HeatMap]]:
    """The heat maps that this run has the sites for. They show the score unless told otherwise."""
    return {name: maps for name, describe in MAPS.items() if (maps := describe(result, statistic or "score"))}


def check_statistic(result: Result, statistic: str) -> None:
    """Refuse a statistic that none of this run's heat maps could show."""
    if result.patching:
        raise LayerprobeError(
            "`--statistic` does not apply to a patching run, whose maps all show the effect."
        )
    if not available_maps(result):
        raise LayerprobeError(
            "`--statistic` chooses what a heat map shows, and this run has none. "
            "A sweep with --site heads or --offsets has."
        )
    require_measured([result], statistic)


def draw(result: Result, name: str = "overview", statistic: str | None = None) -> Figure:
    """One figure, which belongs to no pyplot window and changes no global setting."""
    if statistic is not None:
        check_statistic(result, statistic)
    if result.patching:
        figures = patching_figures(result)
        if name not in figures:
            raise _nothing_to_draw(name, list(figures))
        return figures[name]()
    charts, maps = available(result), available_maps(result, statistic)
    if name in maps:
        return compose_maps(maps[name])
    if name not in charts:
        raise _nothing_to_draw(name, [*charts, *maps])
    if statistic is not None:
        raise LayerprobeError(
            f"`--statistic` chooses what a heat map shows, and {name!r} is not one. Choose from: {listing(maps)}."
        )
    return compose(charts[name])


def _nothing_to_draw(name: str, known: list[str]) -> LayerprobeError:
    choose = f"Choose from: {listing(known)}."
    if name in (*FIGURES, *MAPS, "patching"):
        return LayerprobeError(f"This run has nothing to draw for {name!r}. {choose}")
    return LayerprobeError(f"No figure is named {name!r}. {choose}{suggestion(name, known)}")
