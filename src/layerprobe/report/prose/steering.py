"""What a run's steering shows, in words."""

from layerprobe.report import wording
from layerprobe.report.prose.numbers import interval
from layerprobe.results.interventions import LEAST_PROMPTS, Dose, Steering
from layerprobe.results.result import Result

_CAUTION = "A push can move the output whatever the model does unaided, so this is no proof of use."


def worded(result: Result) -> Result:
    if not result.steering:
        return result
    entries = [
        entry if entry.text else entry.model_copy(update={"text": _text(entry)}) for entry in result.steering
    ]
    finding = result.findings.get("steering") or _finding(entries)
    return result.model_copy(
        update={"steering": entries, "findings": result.findings | {"steering": finding}}
    )


def _text(entry: Steering) -> str:
    dose = _nearest_to_one(entry)
    at_heads = (
        f" and {dose.random_heads_effect.value:+.2f} at random heads" if dose.random_heads_effect else ""
    )
    return (
        f"At {wording.sites_phrase(entry.places)}, dose {dose.dose:g} of the "
        f"{wording.DIRECTIONS[entry.direction]} direction from {entry.source} to {entry.target} moves "
        f"{entry.measure} by {interval(dose.effect, '+.2f')}, against {dose.random_effect.value:+.2f} for random "
        f"ones{at_heads}; {dose.wrong_way:.0%} of prompts move the wrong way. "
        f"The trend over doses {_conclusion(entry)}."
    )


def _conclusion(entry: Steering) -> str:
    if entry.uncorrected_p is None:
        return f"cannot be judged on under {LEAST_PROMPTS} prompts, or on copies of a few"
    outcomes = {"random directions": entry.beats_random, "random heads": entry.beats_random_heads}
    return ", and ".join(
        f"{'beats' if beats else 'does not reliably beat'} {control}"
        for control, beats in outcomes.items()
        if beats is not None
    )


def _finding(entries: list[Steering]) -> str:
    """The strongest of those that the last command made."""
    last = entries[-1]
    newest = [entry for entry in entries if (entry.settings, entry.base) == (last.settings, last.base)]
    top = max(newest, key=_strength)
    return f"{top.text} {_CAUTION}" if top.beats_random else top.text


def _strength(entry: Steering) -> tuple[bool, float]:
    dose = _nearest_to_one(entry)
    return entry.beats_random, dose.effect.value * dose.dose


def _nearest_to_one(entry: Steering) -> Dose:
    return min((dose for dose in entry.doses if dose.dose), key=lambda dose: abs(dose.dose - 1))
