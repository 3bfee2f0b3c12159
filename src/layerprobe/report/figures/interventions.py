"""Panels for erasure and steering."""

import json
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from operator import attrgetter
from typing import TypeVar

from layerprobe.report import wording
from layerprobe.report.figures.panels import (
    CONTROL,
    FLOOR,
    GREY,
    TASK,
    THIRD,
    Curve,
    Level,
    Panel,
    Style,
    curve,
    layer_panel,
    nth_style,
)
from layerprobe.results.interventions import Dose, Erasure, Steering
from layerprobe.results.result import Result

Entry = TypeVar("Entry", bound=Erasure | Steering)

# Commands that differ only in these belong on one chart.
_PLACEMENT_OPTIONS = {"layers", "band", "device"}
_MOST_SITES_WITH_COST = (
    4  # beyond this the tables alone give each site's cost, or the figure would be endless
)
_COST = "Increase in loss (nats)"


def grouped(entries: Iterable[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    """Entries that agree in `key` and were measured the same way, in order of first appearance."""
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        options = {name: value for name, value in entry.settings.items() if name not in _PLACEMENT_OPTIONS}
        identity = (json.dumps(options, sort_keys=True, default=str), key(entry))
        groups.setdefault(identity, []).append(entry)
    return list(groups.values())


def erasure_groups(result: Result) -> list[list[Erasure]]:
    """Each damage curve, and then each scrub."""
    entries = sorted(result.erasure, key=attrgetter("scrub", "layers"))
    return grouped(entries, lambda entry: (entry.method, entry.yardstick, entry.scrub and entry.id))


def steering_groups(result: Result) -> list[list[Steering]]:
    """The directions tried for each class pair and site."""
    return grouped(result.steering, lambda entry: (_trial(entry), *entry.layers))


def _trial(entry: Steering) -> Hashable:
    """Prompts are not among the settings, but other prompts give another value at dose 0."""
    return entry.source, entry.target, entry.measure, entry.prompts, entry.base


def erasure_pair(result: Result, entries: list[Erasure]) -> list[Panel]:
    """What a fresh probe still finds, and the damage beside both controls."""
    first = entries[0]
    method = wording.ERASERS[first.method]

    def points(measure: str) -> list[tuple[float, float]]:
        return [(0 if entry.scrub else entry.layers[0], getattr(entry, measure)) for entry in entries]

    found = [
        curve("Before erasure", points("probe_before")),
        curve("After erasure", points("probe_after"), CONTROL),
    ]
    damage = [
        curve(method, points("increase"), TASK),
        curve("Eraser of control labels", points("control_increase"), CONTROL),
        curve("Random subspace", points("random_increase"), THIRD),
    ]
    chance = [Level("Chance", first.probe_chance)]
    metric = wording.METRICS["r2" if result.metric == "r2" else "accuracy"]
    harm = f"Increase in {wording.behaviour_name(first.metric)}"
    if first.scrub:
        ticks: dict[float, str] = {0: wording.ranges(first.layers)}
        name, x_label = f"{method} scrub", "Layers erased at once"
        return [
            Panel(f"What survives the {name}", x_label, f"{metric} of a fresh probe", found, chance, ticks),
            Panel(f"Damage from the {name}", x_label, harm, damage, ticks=ticks, zero=True),
        ]
    return [
        *layer_panel(result, f"What survives {method}", f"{metric} of a fresh probe", found, chance),
        *map(
            _taming_outliers, layer_panel(result, f"Damage from erasure ({method})", harm, damage, zero=True)
        ),
    ]


def _taming_outliers(panel: Panel) -> Panel:
    """After a final norm, a random edit can do ten times the real one's damage and flatten every curve."""
    real, *controls = (max(point.value for _, point in line.points) for line in panel.curves)
    if real <= 0 or max(controls) < 4 * real:
        return panel
    limit = float(f"{1.5 * real:.1g}")
    return replace(panel, linear_up_to=limit, y_label=f"{panel.y_label} (log scale above {limit:g})")


def erasure(result: Result) -> list[Panel]:
    panels = [panel for group in erasure_groups(result) for panel in erasure_pair(result, group)]
    if iterated := [entry for entry in result.erasure if entry.rounds]:
        curves = [
            curve(wording.site(entry.layers).capitalize(), enumerate(entry.rounds), nth_style(index))
            for index, entry in enumerate(iterated)
        ]
        ticks: dict[float, str] = {done: str(done) for done in range(max(len(e.rounds) for e in iterated))}
        y_label = "Held-back accuracy of a fresh probe"
        chance = [Level("Chance", iterated[0].probe_chance, FLOOR)]
        panels.append(Panel("INLP, round by round", "Rounds done", y_label, curves, chance, ticks))
    return panels


def steering(result: Result) -> list[Panel]:
    """The effect across layers where several were tried; then each site's dose-response and its cost."""
    single = [entry for entry in result.steering if len(entry.layers) == 1]
    pairs = grouped(single, _trial)
    panels = [panel for entries in pairs for panel in _across_layers(result, entries)]
    sites, x_label = steering_groups(result), "Dose (gaps between the class means)"
    for group in sites:
        effects, costs = _responses((entry, dose.dose, dose) for entry in group for dose in entry.doses)
        first, where = group[0], wording.site(group[0].layers)
        title = f"{first.source} → {first.target} at {where}"
        panels.append(Panel(title, x_label, f"Change in {first.measure}", effects, zero=True))
        if costs and len(sites) <= _MOST_SITES_WITH_COST:
            panels.append(Panel(f"Cost at {where}", x_label, _COST, costs, zero=True))
    return panels


def _across_layers(result: Result, entries: list[Steering]) -> list[Panel]:
    first = entries[0]
    pushes = [dose.dose for dose in first.doses if dose.dose]
    if not pushes or len({entry.layers[0] for entry in entries}) < 3:
        return []
    size = min(pushes, key=lambda dose: abs(dose - 1))
    effects, costs = _responses(
        (entry, entry.layers[0], dose) for entry in entries for dose in entry.doses if dose.dose == size
    )
    title = f"{first.source} → {first.target} at dose {size:g}"
    return [
        *layer_panel(result, title, f"Change in {first.measure}", effects, zero=True),
        *layer_panel(result, f"Cost at dose {size:g}", _COST, costs, zero=True),
    ]


def _responses(points: Iterable[tuple[Steering, float, Dose]]) -> tuple[list[Curve], list[Curve]]:
    """For each kind of direction: its effect beside that of random ones, and its cost if measured."""
    by_direction: dict[str, list[tuple[float, Dose]]] = {}
    for entry, x, dose in points:
        by_direction.setdefault(entry.direction, []).append((x, dose))
    effects, costs = [], []
    for direction, doses in by_direction.items():
        name = wording.DIRECTIONS[direction].capitalize()
        style, marker = (CONTROL, "x") if direction == "probe" else (TASK, "+")
        effects += [
            curve(name, ((x, dose.effect) for x, dose in doses), style),
            curve(
                f"Random, {name.lower()} norm",
                ((x, dose.random_effect) for x, dose in doses),
                Style(GREY, marker, style.dashes),
            ),
        ]
        costs.append(curve(name, ((x, dose.loss_increase) for x, dose in doses), style))
    return effects, [line for line in costs if line.points]
