"""Tables of erasure and steering."""

from collections.abc import Sequence

from layerprobe.report import wording
from layerprobe.report.tables.cells import Row, filled
from layerprobe.results.interventions import Erasure, Steering


def swap_damage(entries: Sequence[Erasure]) -> list[Row]:
    return filled(
        {
            "Edit": wording.erasure_name(entry),
            "Swap": entry.swap_increase,
            "Control labels": entry.swap_control_increase,
            "p (Holm)": _p_value(entry),
            "Beats control": entry.beats_controls,
            "Top-1 change": None if entry.pairs else entry.swap_accuracy_change,
            "KL (nats)": entry.swap_kl,
        }
        for entry in entries
        if entry.swap_increase
    )


def damage(entries: Sequence[Erasure]) -> list[Row]:
    """The removal's, which is judged only where there is no swap."""
    return filled(
        {
            "Edit": wording.erasure_name(entry),
            "Fall" if entry.pairs else "Increase": entry.increase,
            "Random": entry.random_increase,
            "Control labels": entry.control_increase,
            "p (Holm)": None if entry.swap_increase else _p_value(entry),
            "Beats both": None if entry.swap_increase else entry.beats_controls,
        }
        for entry in entries
    )


def _p_value(entry: Erasure) -> str | float | None:
    return "< 0.001" if entry.p_value is not None and entry.p_value < 0.001 else entry.p_value


def pair_accuracy(entries: Sequence[Erasure]) -> list[Row]:
    return filled(
        {
            "Edit": wording.erasure_name(entry),
            "Swap": entry.swap_accuracy_change,
            "Control swap": entry.swap_control_accuracy_change,
            "Removal": entry.accuracy_change,
            "Control removal": entry.control_accuracy_change,
        }
        for entry in entries
    )


def slice_damage(entry: Erasure, column: str) -> list[Row]:
    return filled(
        {
            column: part.name,
            "Rows": part.rows,
            "Unedited": -part.base if entry.pairs and part.base else part.base,
            "Swap": part.swap_increase,
            "Control labels": part.swap_control_increase,
            "Removal": part.increase,
            "Control removal": part.control_increase,
            "Accuracy": part.base_accuracy,
            "Accuracy change, swap": part.swap_accuracy_change,
        }
        for part in entry.by[column]
    )


def survival(entries: Sequence[Erasure]) -> list[Row]:
    return filled(
        {
            "Edit": wording.erasure_name(entry),
            "Rank": entry.rank,
            "Probe before": entry.probe_before,
            "Probe after": entry.probe_after,
            "Pooled, after": entry.probe_after_pooled if entry.checks_pieces else None,
            "Chance": entry.probe_chance,
            "Lead that survives": None if entry.surviving_share is None else f"{entry.surviving_share:.0%}",
        }
        for entry in entries
    )


def other_damage(entries: Sequence[Erasure]) -> list[Row]:
    return filled(
        {
            "Edit": wording.erasure_name(entry),
            "Top-1 change": entry.accuracy_change,
            "Top-1, random": entry.random_accuracy_change,
            "Top-1, control labels": entry.control_accuracy_change,
            "KL (nats)": entry.kl,
            "KL, random": entry.random_kl,
            "KL, control labels": entry.control_kl,
        }
        for entry in entries
        if entry.kl
    )


def class_damage(entry: Erasure) -> list[Row]:
    return filled(
        {
            "Class": group.name,
            "Rows": group.rows,
            "Swap": group.swap_increase,
            "Control swap": group.swap_control_increase,
            "Removal": group.increase,
            "Random": group.random_increase,
            "Control labels": group.control_increase,
            "Top-1 change": group.accuracy_change,
            "KL (nats)": group.kl,
        }
        for group in sorted(entry.by_class, key=lambda group: -(group.swap_increase or group.increase).value)
    )


def doses(entry: Steering) -> list[Row]:
    return filled(
        {
            "Dose": f"{dose.dose:g}",
            "Effect": dose.effect,
            "Random": dose.random_effect,
            "Random heads": dose.random_heads_effect,
            "Wrong way": f"{dose.wrong_way:.0%}" if dose.dose else None,
            "Loss cost": dose.loss_increase,
        }
        for dose in sorted(entry.doses, key=lambda dose: dose.dose)
    )
