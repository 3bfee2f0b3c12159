"""Judging a run's steering together, and saying what it shows."""

from dataclasses import dataclass, replace

from layerprobe.errors import listing
from layerprobe.evidence.bootstrap import SIGNIFICANT, holm
from layerprobe.evidence.verdict import interval
from layerprobe.results.interventions import Dose, Steering
from layerprobe.results.outcome import Outcome
from layerprobe.results.saved_edits import generations_path

LEAST_PROMPTS = 8  # effects are continuous and prompts independent, so a t interval holds this low


def _near_one(entry: Steering) -> Dose:
    return min((dose for dose in entry.doses if dose.dose), key=lambda dose: abs(dose.dose - 1))


def _judged(entry: Steering, p: float | None) -> Steering:
    beats, dose = p is not None and p < SIGNIFICANT, _near_one(entry)
    where = f"layer{'s' * (len(entry.layers) > 1)} {listing(entry.layers)}"
    conclusion = "beats random directions" if beats else "does not reliably beat random directions"
    if p is None:
        conclusion = f"cannot be judged on under {LEAST_PROMPTS} prompts"
    text = (
        f"At {where}, dose {dose.dose:g} of the {entry.direction.replace('_', ' ')} direction from {entry.source} to "
        f"{entry.target} moves {entry.measure} by {interval(dose.effect, '+.2f')}, against "
        f"{dose.random_effect.value:+.2f} for random ones; {dose.wrong_way:.0%} of prompts move the wrong way. "
        f"The trend over doses {conclusion}."
    )
    return entry.model_copy(update={"beats_random": beats, "text": text})


def with_steering(new: list[Steering], files: dict[str, bytes], outcome: Outcome) -> Outcome:
    result = outcome.result
    entries = [old for old in result.steering if old.id not in {entry.id for entry in new}] + new
    entries = list(map(_judged, entries, holm([entry.uncorrected_p for entry in entries])))
    top = max(
        entries[-len(new) :],
        key=lambda entry: (entry.beats_random, _near_one(entry).effect.value * _near_one(entry).dose),
    )
    caution = " A push can move the output whatever the model does unaided, so this is no proof of use."
    update = {
        "steering": entries,
        "findings": result.findings | {"steering": top.text + caution * top.beats_random},
    }
    replaced = set(map(generations_path, new))  # a repeat may generate nothing
    kept = {path: content for path, content in outcome.files.items() if path not in replaced}
    return replace(outcome, result=result.model_copy(update=update), files=kept | files)


@dataclass(frozen=True)
class NewSteering:
    entries: list[Steering]
    files: dict[str, bytes]

    def added_to(self, outcome: Outcome) -> Outcome:
        return with_steering(self.entries, self.files, outcome)
