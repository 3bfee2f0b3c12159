"""Erasure and steering in the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType

from layerprobe.report import tables, wording
from layerprobe.report.terminal.layout import only, plain, spaced, table
from layerprobe.results.interventions import Erasure, Steering

_SURVIVAL_COLUMNS = ["Edit", "Rank", "Probe before", "Probe after", "Chance", "Lead that survives"]
_DAMAGE_COLUMNS = ["Edit", "Increase", "Random", "Control labels", "Beats both"]


def erasure_table(entries: Sequence[Erasure]) -> RenderableType:
    """How much of the property each edit removes, and its damage beside both controls."""
    parts = [table(only(tables.survival(entries), _SURVIVAL_COLUMNS))]
    for yardstick in dict.fromkeys(entry.yardstick for entry in entries):
        group = [entry for entry in entries if entry.yardstick == yardstick]
        measure = f"{wording.behaviour_name(group[0].metric)} from {wording.number(group[0].base)}"
        parts.append(
            Group(
                plain(f"Increase in {measure}, beside edits of the same size", "bold"),
                table(only(tables.damage(group), _DAMAGE_COLUMNS), {"Increase"}),
            )
        )
    return spaced(*parts)


def steering_table(entries: Sequence[Steering]) -> RenderableType:
    """The dose-response of each direction."""
    return spaced(*map(_steering, entries))


def _steering(entry: Steering) -> RenderableType:
    tokens = {"Rising": entry.rising, "Falling": entry.falling}
    return Group(
        plain(wording.steering_name(entry), "bold"),
        plain(f"Effect: change in {entry.measure}, from {wording.number(entry.base)} at dose 0", "dim"),
        table(tables.doses(entry), {"Effect"}),
        *(
            plain(f"{name}: " + ", ".join(f"{token!r} {change:+.2f}" for token, change in moved))
            for name, moved in tokens.items()
            if moved
        ),
        plain(entry.text),
    )
