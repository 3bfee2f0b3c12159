"""Erasure and steering in the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType

from layerprobe.report import tables, wording
from layerprobe.report.terminal.layout import only, plain, spaced, table
from layerprobe.results.interventions import Erasure, Steering

_SURVIVAL_COLUMNS = ["Edit", "Rank", "Probe before", "Probe after", "Chance", "Lead that survives"]
_SWAP_COLUMNS = ["Edit", "Swap", "Control labels", "Beats control"]
_DAMAGE_COLUMNS = ["Edit", "Increase", "Fall", "Random", "Control labels", "Beats both"]


def erasure_table(entries: Sequence[Erasure]) -> RenderableType:
    """How much of the property each eraser removes; then, for each measure, the swap and the removal."""
    parts: list[RenderableType | None] = [table(only(tables.survival(entries), _SURVIVAL_COLUMNS))]
    for yardstick in dict.fromkeys(entry.yardstick for entry in entries):
        parts += _damage([entry for entry in entries if entry.yardstick == yardstick])
    return spaced(*parts)


def _damage(group: list[Erasure]) -> list[RenderableType | None]:
    heading = wording.damage_heading(group[0])
    swaps, removals = (
        only(tables.swap_damage(group), _SWAP_COLUMNS),
        only(tables.damage(group), _DAMAGE_COLUMNS),
    )
    parts = [
        _titled(f"{heading}, when the property is swapped", swaps, {"Swap"}),
        _titled(
            f"{heading}, when it is removed, beside edits of the same size", removals, {"Increase", "Fall"}
        ),
    ]
    if group[0].pairs:
        title = (
            f"Change in the share of pairs that are right, from {wording.number(group[0].base_accuracy or 0)}"
        )
        parts.append(_titled(title, tables.pair_accuracy(group), {"Swap"}))
    for entry in group:
        for column in entry.by:
            rows = only(
                tables.slice_damage(entry, column), [column, "Rows", "Swap", "Control labels", "Removal"]
            )
            parts.append(_titled(f"{wording.erasure_name(entry)}: damage by {column}", rows, {"Swap"}))
    return parts


def _titled(title: str, rows: list[tables.Row], intervals: set[str]) -> RenderableType | None:
    return Group(plain(title, "bold"), table(rows, intervals)) if rows else None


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
