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
    MOST_NAMES,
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
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result

Entry = TypeVar("Entry", bound=Erasure | Steering)
_Series = list[tuple[str, str, Style]]  # each curve's label, the field that it shows, and its style

# Commands that differ only in these belong on one chart.
_PLACEMENT_OPTIONS = {"layers", "band", "site", "head", "heads", "device"}
_MOST_SITES_WITH_COST = 4  # beyond this only the tables give it, or the figure would be endless
_SWAPS: _Series = [
    ("Swap", "swap_increase", TASK),
    ("Swap of control labels", "swap_control_increase", CONTROL),
]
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
    entries = sorted(result.erasure, key=attrgetter("scrub", "layers", "heads"))
    return grouped(
        entries, lambda entry: (entry.method, entry.site, entry.yardstick, entry.scrub and entry.id)
    )


def steering_groups(result: Result) -> list[list[Steering]]:
    """The directions tried for each class pair and site."""
    return grouped(result.steering, lambda entry: (_trial(entry), *entry.places))


def _trial(entry: Steering) -> Hashable:
    """Prompts are not among the settings, but other prompts give another value at dose 0."""
    return entry.source, entry.target, entry.measure, entry.prompts, entry.base, entry.site


def erasure_pair(result: Result, entries: list[Erasure]) -> list[Panel]:
    """What a fresh probe still finds, and the damage that was judged."""
    return _survival(result, entries) + (_swap(result, entries) or _removal(result, entries))


def _survival(result: Result, entries: list[Erasure]) -> list[Panel]:
    metric = wording.METRICS["r2" if result.metric == "r2" else "accuracy"]
    series = [("Before erasure", "probe_before", TASK), ("After erasure", "probe_after", CONTROL)]
    panels = _over_sites(
        result, entries, f"What survives {_method(entries)}", f"{metric} of a fresh probe", series
    )
    return [replace(panel, levels=[Level("Chance", entries[0].probe_chance)]) for panel in panels]


def _swap(result: Result, entries: list[Erasure]) -> list[Panel]:
    if entries[0].swap_increase is None:
        return []
    title = f"Damage from swapping ({_method(entries)})"
    return _over_sites(result, entries, title, _harm(entries[0]), _SWAPS, zero=True)


def _removal(result: Result, entries: list[Erasure]) -> list[Panel]:
    series = [
        (wording.ERASERS[entries[0].method], "increase", TASK),
        ("Eraser of control labels", "control_increase", CONTROL),
        ("Random subspace", "random_increase", THIRD),
    ]
    title = f"Damage from removal ({_method(entries)})"
    panels = _over_sites(result, entries, title, _harm(entries[0]), series, zero=True)
    return panels if entries[0].scrub or entries[0].site == "head" else list(map(_taming_outliers, panels))


def _slices(entries: list[Erasure]) -> list[Panel]:
    """For each --by column, at the site where the swap does most damage."""
    entry = max(entries, key=lambda entry: (entry.swap_increase or entry.increase).value)
    panels = []
    for column, parts in entry.by.items():
        shown = sorted(parts, key=lambda part: -part.rows)[:MOST_NAMES]
        curves = [
            curve(label, enumerate(getattr(p, field) for p in shown), style) for label, field, style in _SWAPS
        ]
        ticks: dict[float, str] = {row: part.name for row, part in enumerate(shown)}
        title = f"Swapping at {wording.sites_phrase(entry.places)}, by {column}"
        panels.append(Panel(title, column, _harm(entry), curves, ticks=ticks, zero=True, by_name=True))
    return [panel for panel in panels if panel.ticks]


def _over_sites(
    result: Result, entries: list[Erasure], title: str, y_label: str, series: _Series, *, zero: bool = False
) -> list[Panel]:
    """Layers have an order and get a curve. Heads, and a scrub, go by name."""
    first = entries[0]
    is_layered = not first.scrub and first.site != "head"
    places = [entry.layers[0] if is_layered else row for row, entry in enumerate(entries)]
    curves = [
        curve(label, zip(places, (getattr(entry, field) for entry in entries), strict=True), style)
        for label, field, style in series
    ]
    if is_layered:
        return layer_panel(result, title, first.site, y_label, curves, zero=zero)
    if first.scrub:
        name = f"{len(first.heads)} heads" if first.heads else wording.ranges(first.layers)
        x_label = "Erased at once" if first.heads else "Layers erased at once"
        return [Panel(title, x_label, y_label, curves, ticks={0: name}, zero=zero)]
    ticks: dict[float, str] = {row: wording.capitalised(e.places[0].label) for row, e in enumerate(entries)}
    return [Panel(title, "Head", y_label, curves, ticks=ticks, zero=zero, by_name=True)]


def _method(entries: list[Erasure]) -> str:
    method = wording.in_sentence(wording.ERASERS[entries[0].method])
    return f"the {method} scrub" if entries[0].scrub else method


def _harm(entry: Erasure) -> str:
    harm = "Fall in the pairs' margin" if entry.pairs else f"Increase in {wording.erasure_measure(entry)}"
    if entry.pairs or entry.kl:  # a metric of the user's own has neither, and no known unit
        harm += " (nats)"
    return f"{harm}, editing {positions}" if (positions := wording.unusual_positions(entry)) else harm


def _taming_outliers(panel: Panel) -> Panel:
    """After a final norm, a random edit can do ten times the real one's damage and flatten every curve."""
    real, *controls = (max(point.value for _, point in line.points) for line in panel.curves)
    if real <= 0 or max(controls) < 4 * real:
        return panel
    limit = float(f"{1.5 * real:.1g}")
    return replace(panel, linear_up_to=limit, y_label=f"{panel.y_label} (log scale above {limit:g})")


def erasure(result: Result) -> list[Panel]:
    panels = []
    for group in erasure_groups(result):
        panels += _survival(result, group) + _swap(result, group) + _removal(result, group) + _slices(group)
    if iterated := [entry for entry in result.erasure if entry.rounds]:
        curves = [
            curve(
                wording.capitalised(wording.sites_phrase(entry.places)),
                enumerate(entry.rounds),
                nth_style(index),
            )
            for index, entry in enumerate(iterated)
        ]
        ticks: dict[float, str] = {done: str(done) for done in range(max(len(e.rounds) for e in iterated))}
        y_label = "Held-back accuracy of a fresh probe"
        chance = [Level("Chance", iterated[0].probe_chance, FLOOR)]
        panels.append(Panel("INLP, round by round", "Rounds done", y_label, curves, chance, ticks))
    return panels


def steering(result: Result) -> list[Panel]:
    """The effect across layers where several were tried; then each site's dose-response and its cost."""
    single = [entry for entry in result.steering if len(entry.layers) == 1 and not entry.heads]
    pairs = grouped(single, _trial)
    panels = [panel for entries in pairs for panel in _across_layers(result, entries)]
    sites, x_label = steering_groups(result), "Dose (gaps between the class means)"
    for group in sites:
        effects, costs = _responses((entry, dose.dose, dose) for entry in group for dose in entry.doses)
        first, where = group[0], _short_place(group[0])
        title = f"{first.source} → {first.target} at {where}"
        ticks = {dose.dose: f"{dose.dose:g}" for dose in first.doses}
        panels.append(Panel(title, x_label, f"Change in {first.measure}", effects, ticks=ticks, zero=True))
        if costs and len(sites) <= _MOST_SITES_WITH_COST:
            costs = list(map(_through_the_origin, costs))
            panels.append(Panel(f"Cost at {where}", x_label, _COST, costs, ticks=ticks, zero=True))
    return panels


def _through_the_origin(cost: Curve) -> Curve:
    """Dose 0 is no edit, so it costs nothing. A line straight from -1 to 1 would say otherwise."""
    points = {0.0: Estimate(value=0, low=0, high=0)} | dict(cost.points)
    return curve(cost.label, points.items(), cost.style)


def _short_place(entry: Steering) -> str:
    return f"{len(entry.heads)} heads" if len(entry.heads) > 1 else wording.sites_phrase(entry.places)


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
        *layer_panel(result, title, first.site, f"Change in {first.measure}", effects, zero=True),
        *layer_panel(result, f"Cost at dose {size:g}", first.site, _COST, costs, zero=True),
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
                f"Random, sized like {name.lower()}",
                ((x, dose.random_effect) for x, dose in doses),
                Style(GREY, marker, style.dashes),
            ),
        ]
        at_heads = [(x, dose.random_heads_effect) for x, dose in doses if dose.random_heads_effect]
        if at_heads:
            effects.append(
                curve(f"Random heads, {name.lower()}", at_heads, Style(THIRD.colour, marker, style.dashes))
            )
        costs.append(curve(name, ((x, dose.loss_increase) for x, dose in doses), style))
    return effects, [line for line in costs if line.points]
