"""Panels for erasure and steering."""

import json
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from layerprobe.report import wording
from layerprobe.report.figures.panels import (
    CONTROL,
    FLOOR,
    GREY,
    TASK,
    THIRD,
    Level,
    Panel,
    Style,
    curve,
    layer_panel,
    nth_style,
)
from layerprobe.results.interventions import Erasure, Steering
from layerprobe.results.result import Result

Entry = TypeVar("Entry", Erasure, Steering)


def grouped(entries: Iterable[Entry], *keys: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    """Entries that agree in every key and were measured the same way, in order of first appearance."""
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        # Commands that differ only in where they edit, or along which direction, belong on one chart.
        options = {key: value for key, value in entry.settings.items() if key not in _PLACEMENT_OPTIONS}
        identity = (json.dumps(options, sort_keys=True, default=str), *(key(entry) for key in keys))
        groups.setdefault(identity, []).append(entry)
    return list(groups.values())


_PLACEMENT_OPTIONS = {"layers", "band", "direction", "directions", "device"}


def erasure_groups(result: Result) -> list[list[Erasure]]:
    """Each damage curve, and then each scrub."""
    entries = sorted(result.erasure, key=lambda entry: entry.scrub)
    groups = grouped(entries, lambda entry: (entry.method, entry.metric, entry.scrub and entry.id))
    return [sorted(group, key=lambda entry: entry.layers) for group in groups]


def steering_groups(result: Result) -> list[list[Steering]]:
    """The directions tried for each class pair and site."""
    return grouped(result.steering, lambda entry: (entry.source, entry.target, entry.measure, *entry.layers))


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
    metric, harm = wording.METRICS[result.metric], f"Increase in {wording.behaviour_name(first.metric)}"
    if first.scrub:
        ticks: dict[float, str] = {0: wording.ranges(first.layers)}
        name, x_label = f"{method} scrub", "Layers erased at once"
        return [
            Panel(f"What survives the {name}", x_label, f"{metric} of a fresh probe", found, chance, ticks),
            Panel(f"Damage from the {name}", x_label, harm, damage, ticks=ticks, zero=True),
        ]
    return [
        *layer_panel(result, f"What survives {method}", f"{metric} of a fresh probe", found, chance),
        *layer_panel(result, f"Damage from erasure ({method})", harm, damage, zero=True),
    ]


def erasure(result: Result) -> list[Panel]:
    panels = [panel for group in erasure_groups(result) for panel in erasure_pair(result, group)]
    if iterated := [entry for entry in result.erasure if entry.rounds]:
        curves = [
            curve(wording.site(entry.layers).capitalize(), enumerate(entry.rounds), nth_style(index))
            for index, entry in enumerate(iterated)
        ]
        ticks: dict[float, str] = {done: str(done) for done in range(max(len(e.rounds) for e in iterated))}
        y_label = f"Dev {wording.in_sentence(wording.METRICS[result.metric])} of a fresh probe"
        chance = [Level("Chance", iterated[0].probe_chance, FLOOR)]
        panels.append(Panel("INLP, round by round", "Rounds done", y_label, curves, chance, ticks))
    return panels


def steering(result: Result) -> list[Panel]:
    """For each site, the dose-response and its cost in loss."""
    panels = []
    for group in steering_groups(result):
        effects, costs = [], []
        for entry in group:
            name, by_probe = wording.DIRECTIONS[entry.direction], entry.direction == "probe"
            style = CONTROL if by_probe else TASK
            muted = Style(GREY, "x" if by_probe else "+", style.dashes)
            effects += [
                curve(name.capitalize(), ((dose.dose, dose.effect) for dose in entry.doses), style),
                curve(f"Random, as {name}", ((dose.dose, dose.random_effect) for dose in entry.doses), muted),
            ]
            costs.append(curve(name.capitalize(), ((d.dose, d.loss_increase) for d in entry.doses), style))
        first, x_label = group[0], "Dose (gaps between the class means)"
        where = wording.site(first.layers)
        title = f"{first.source} → {first.target} at {where}"
        panels.append(Panel(title, x_label, f"Change in {first.measure}", effects, zero=True))
        if any(line.points for line in costs):
            panels.append(Panel(f"Cost at {where}", x_label, "Increase in loss (nats)", costs, zero=True))
    return panels
