"""A patching run's maps as plain data, and the names that its page, figures and sentences share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from layerprobe.report import wording
from layerprobe.report.heat_maps import HeatMap, Scale
from layerprobe.results.patching import Patch, PatchSummary, SwapEffect
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result

METHODS = {"whole": "Whole state", "mean": "Mean difference", "probe": "Probe direction", "das": "DAS"}
METHOD_PHRASES = {
    "whole": "the whole state",
    "mean": "the mean difference",
    "probe": "the probe's direction",
    "das": "the DAS direction",
}
UNIT = "Change in log odds"

_CONTROLS = {"random_effect": "random", "control_effect": "control task"}
_NARROWEST_SCALE = 0.01
_LONGEST_REGION = 40


@dataclass(frozen=True)
class PatchMap(HeatMap):
    """The maps of one run share their scale, so that a control's map looks as faint as it is."""

    unit: str = UNIT
    reach: float = 1.0
    flagged: frozenset[tuple[str, str]] = frozenset()  # where a direction outdoes the whole state

    @cached_property
    def scale(self) -> Scale:
        return Scale("RdBu", -self.reach, self.reach)


def summary_of(result: Result) -> PatchSummary:
    assert result.patch_summary is not None  # `read_result` refuses a patching run without one
    return result.patch_summary


def has_heads(result: Result) -> bool:
    return result.patching[0].site == "head"


def positions(result: Result) -> list[int]:
    return sorted({cell.position for cell in result.patching})


def layers(result: Result) -> list[int]:
    return sorted({cell.layer for cell in result.patching})


def region_words(result: Result, position: int) -> list[str]:
    """The example's words there: the base's, and then the source's if they differ."""
    example = summary_of(result).example
    both = dict.fromkeys(side[position] or "–" for side in (example.base, example.source))
    return [text if len(text) <= _LONGEST_REGION else f"…{text[-_LONGEST_REGION:]}" for text in both]


def region_name(result: Result, position: int) -> str:
    """For a sentence: position 1 (“dog” / “dogs”)."""
    words = " / ".join(f"“{text}”" for text in region_words(result, position))
    is_last = position == len(summary_of(result).example.base) - 1
    return f"{'the last position' if is_last else f'position {position}'} ({words})"


def cell_name(result: Result, cell: SwapEffect) -> str:
    return f"{cell.place.label} at {region_name(result, cell.position)}"


def cells_of(result: Result, method: str) -> list[Patch]:
    return [cell for cell in result.patching if cell.method == method]


def strongest_by_layer(cells: Sequence[Patch]) -> dict[tuple[int, int], Patch]:
    """By layer and position. Of a layer's heads, the one with the largest effect, either way, stands for it."""
    return {(cell.layer, cell.position): cell for cell in sorted(cells, key=lambda c: abs(c.effect.value))}


def sentence_maps(result: Result, *, with_controls: bool) -> list[PatchMap]:
    """Layer by position, with the top layer first: one for each method, then its controls."""
    maps = []
    for chosen in summary_of(result).chosen:
        cells = strongest_by_layer(cells_of(result, chosen.method))
        squares = {(str(layer), str(position)): cell for (layer, position), cell in cells.items()}
        axes = {
            "x_label": "Position",
            "y_label": "Layer" if has_heads(result) else wording.layer_axis(chosen.site),
            "rows": [str(layer) for layer in reversed(layers(result))],
            "columns": [str(position) for position in positions(result)],
        }
        name = METHODS[chosen.method]
        title = f"{name}, strongest head" if has_heads(result) else name
        maps.append(_effect_map(result, title, squares, chosen, axes))
        for field, control in _CONTROLS.items():
            if with_controls and getattr(chosen, field):
                values = {square: getattr(cell, field) for square, cell in squares.items()}
                maps.append(_map(result, f"{name}: {control}", values, outlined=frozenset(), **axes))
    return maps


def head_maps(result: Result, method: str) -> list[PatchMap]:
    """Layer by head, for each position at which a swap did anything."""
    if not has_heads(result):
        return []
    chosen = next(chosen for chosen in summary_of(result).chosen if chosen.method == method)
    maps = []
    for position in positions(result):
        cells = [cell for cell in cells_of(result, method) if cell.position == position]
        if any(cell.effect.value for cell in cells):
            axes = {
                "x_label": "Layer",
                "y_label": "Head",
                "rows": [str(index) for index in sorted({cell.index or 0 for cell in cells})],
                "columns": [str(layer) for layer in layers(result)],
            }
            squares = {(str(cell.index), str(cell.layer)): cell for cell in cells}
            title = f"{METHODS[method]} at {region_name(result, position)}"
            maps.append(_effect_map(result, title, squares, chosen, axes))
    return maps


def _effect_map(
    result: Result,
    title: str,
    squares: dict[tuple[str, str], Patch],
    chosen: SwapEffect,
    axes: dict[str, Any],
) -> PatchMap:
    best = (chosen.place, chosen.position)
    return _map(
        result,
        title,
        {square: cell.effect for square, cell in squares.items()},
        outlined=frozenset(square for square, cell in squares.items() if (cell.place, cell.position) == best),
        flagged=frozenset(square for square, cell in squares.items() if cell.outdoes_whole),
        **axes,
    )


def _map(result: Result, title: str, values: dict[tuple[str, str], Estimate], **fields: Any) -> PatchMap:
    reach = max(_NARROWEST_SCALE, *(abs(cell.effect.value) for cell in result.patching))
    return PatchMap(title=title, subject=wording.title(result), values=values, reach=reach, **fields)
