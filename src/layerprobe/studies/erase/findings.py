"""Judging a run's erasures together, and saying what they show."""

from dataclasses import dataclass, replace

from layerprobe.errors import listing
from layerprobe.evidence.bootstrap import SIGNIFICANT, holm
from layerprobe.evidence.verdict import interval
from layerprobe.results.interventions import Erasure
from layerprobe.results.outcome import Outcome
from layerprobe.results.result import Result

_MUCH_SURVIVES = 0.5


def with_erasures(new: list[Erasure], files: dict[str, bytes], outcome: Outcome) -> Outcome:
    """Every erasure in the run counts toward the correction, or trying layers one by one would evade it."""
    result = outcome.result
    entries = [old for old in result.erasure if old.id not in {entry.id for entry in new}] + new
    judged = []
    for entry, p in zip(entries, holm([entry.uncorrected_p for entry in entries]), strict=True):
        entry = entry.model_copy(update={"p_value": p, "beats_controls": p is not None and p < SIGNIFICANT})
        judged.append(entry.model_copy(update={"text": _describe(entry)}))
    tested = any(entry.p_value is not None for entry in judged)
    causal = "used" if any(e.beats_controls for e in judged) else "no_effect_found" if tested else "untested"
    update = {
        "erasure": judged,
        "verdict": result.verdict.model_copy(update={"causal": causal}),
        "findings": result.findings | {"erasure": _finding(result, judged, causal)},
    }
    return replace(outcome, result=result.model_copy(update=update), files={**outcome.files, **files})


def _where(entry: Erasure) -> str:
    return f"layers {listing(entry.layers)} at once" if entry.scrub else f"layer {entry.layers[0]}"


def _damage(entry: Erasure) -> str:
    return (
        f"Erasing it at {_where(entry)} changes {entry.metric.replace('_', ' ')} "
        f"by {interval(entry.increase, '+.3f')}, "
        f"against {entry.random_increase.value:+.3f} for random subspaces and {entry.control_increase.value:+.3f} "
        "for control labels at the same size."
    )


def _describe(entry: Erasure) -> str:
    outcome = "That beats both." if entry.beats_controls else "That does not reliably beat both."
    pooled = ""
    if entry.probe_after_pooled is not None:
        pooled = f" Reading words as the run's probe does, and not each piece, it gets {entry.probe_after_pooled:.3f}."
    survival = "" if entry.surviving_share is None else f": {entry.surviving_share:.0%} of its lead survives"
    return (
        f"{_damage(entry)} {'There are too few texts to compare them.' if entry.p_value is None else outcome} "
        f"A fresh probe on unseen rows goes from {entry.probe_before:.3f} to {entry.probe_after:.3f}, where "
        f"guessing gets {entry.probe_chance:.3f}{survival}.{pooled} {entry.caveat}"
    ).strip()


def _finding(result: Result, entries: list[Erasure], causal: str) -> str:
    label = result.method.label
    winners = [entry for entry in entries if entry.beats_controls]
    top = max(winners or entries, key=lambda entry: min(entry.over_random.value, entry.over_control.value))
    if causal == "used":
        places = sorted({entry.layers[0] for entry in winners if not entry.scrub})
        where = [f"at layer{'s' * (len(places) > 1)} {listing(places, 100)}"] if places else []
        where += ["when scrubbed"] * any(entry.scrub for entry in winners)
        opening = f"The model uses {label}: erasing it hurts more than both controls {' and '.join(where)}."
    elif causal == "no_effect_found":
        opening = f"No effect found: erasing {label} does not reliably hurt more than both controls."
    else:
        opening = f"Too few texts were measured to tell whether the model uses {label}."
    caveat = ""
    if causal != "used" and (top.surviving_share or 0) > _MUCH_SURVIVES:
        caveat = (
            f" The erasure was weak, though: {top.surviving_share:.0%} of a fresh probe's lead survives it."
        )
    if causal != "used" and min(top.increase.value, top.over_random.value, top.over_control.value) > 0:
        caveat += " That is above both on average: more --draws or --measure-tokens would sharpen the test."
    return f"{opening} {_damage(top)}{caveat} {top.caveat}".strip()


@dataclass(frozen=True)
class NewErasures:
    entries: list[Erasure]
    files: dict[str, bytes]

    def added_to(self, outcome: Outcome) -> Outcome:
        return with_erasures(self.entries, self.files, outcome)
