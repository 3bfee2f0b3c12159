"""Tables of erasure and steering."""

from collections.abc import Sequence

from layerprobe.report import wording
from layerprobe.report.tables.cells import Row, filled
from layerprobe.results.interventions import Erasure, Steering


def damage(entries: Sequence[Erasure]) -> list[Row]:
    return filled(
        {
            "Edit": wording.erasure_name(entry),
            "Increase": entry.increase,
            "Random": entry.random_increase,
            "Control labels": entry.control_increase,
            "p (Holm)": "< 0.001" if entry.p_value is not None and entry.p_value < 0.001 else entry.p_value,
            "Beats both": entry.beats_controls,
        }
        for entry in entries
    )


def survival(entries: Sequence[Erasure]) -> list[Row]:
    return filled(
        {
            "Edit": wording.erasure_name(entry),
            "Rank": entry.rank,
            "Probe before": entry.probe_before,
            "Probe after": entry.probe_after,
            "Pooled, after": entry.probe_after_pooled,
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
            "Increase": group.increase,
            "Random": group.random_increase,
            "Control labels": group.control_increase,
            "Top-1 change": group.accuracy_change,
            "KL (nats)": group.kl,
        }
        for group in sorted(entry.by_class, key=lambda group: -group.increase.value)
    )


def doses(entry: Steering) -> list[Row]:
    return filled(
        {
            "Dose": f"{dose.dose:g}",
            "Effect": dose.effect,
            "Random": dose.random_effect,
            "Wrong way": f"{dose.wrong_way:.0%}" if dose.dose else None,
            "Loss cost": dose.loss_increase,
        }
        for dose in sorted(entry.doses, key=lambda dose: dose.dose)
    )
