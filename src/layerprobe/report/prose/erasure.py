"""What a run's erasures show, in words. A sentence speaks of one measure, and names it."""

from layerprobe.report import wording
from layerprobe.report.prose.numbers import interval
from layerprobe.results.interventions import Erasure
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result

_MUCH_SURVIVES = 0.5


def worded(result: Result) -> Result:
    if not result.erasure:
        return result
    entries = [
        entry if entry.text else entry.model_copy(update={"text": _text(result, entry)})
        for entry in result.erasure
    ]
    finding = result.findings.get("erasure") or _findings(result)
    return result.model_copy(update={"erasure": entries, "findings": result.findings | {"erasure": finding}})


def _text(result: Result, entry: Erasure) -> str:
    if entry.swap_increase is None:
        tests = [_removal(entry), _judgement(entry, "both")]
    else:
        tests = [_swap(result, entry), _judgement(entry, "the control"), _removal(entry)]
    return _joined(*tests, _survival(entry), entry.caveat)


def _judgement(entry: Erasure, controls: str) -> str:
    if entry.p_value is None:
        return f"That cannot be judged: {_obstacle(entry)}."
    return f"That beats {controls}." if entry.beats_controls else f"That does not reliably beat {controls}."


def _obstacle(entry: Erasure) -> str:
    if entry.fills_site:
        return "its eraser takes every direction in which the states vary there, and so does each control's"
    margin = entry.base_margin
    if margin is not None and margin.low is not None:
        return (
            f"unedited, the model does not reliably prefer the good side (its margin is {interval(margin)})"
        )
    return f"too few independent {'pairs' if entry.pairs else 'texts'} were measured"


def _swap(result: Result, entry: Erasure) -> str:
    assert entry.swap_increase and entry.swap_control_increase
    accuracy = ""
    if entry.pairs and entry.base_accuracy is not None and entry.swap_accuracy_change:
        after = entry.base_accuracy + entry.swap_accuracy_change.value
        accuracy = (
            f"; the share of pairs that it gets right goes from {entry.base_accuracy:.1%} to {after:.1%}"
        )
    return (
        f"Swapping it between {wording.swapped_noun(result)}s at {_where(entry)} changes "
        f"{wording.erasure_measure(entry)} by {interval(_change(entry, entry.swap_increase), '+.3f')}, against "
        f"{_change(entry, entry.swap_control_increase).value:+.3f} for control labels{accuracy}."
    )


def _removal(entry: Erasure) -> str:
    random, control = (
        _change(entry, damage).value for damage in (entry.random_increase, entry.control_increase)
    )
    return (
        f"Erasing it at {_where(entry)} changes {wording.erasure_measure(entry)} by "
        f"{interval(_change(entry, entry.increase), '+.3f')}, against {random:+.3f} for random subspaces and "
        f"{control:+.3f} for control labels at the same size."
    )


def _survival(entry: Erasure) -> str:
    share = "" if entry.surviving_share is None else f": {entry.surviving_share:.0%} of its lead survives"
    text = (
        f"A fresh probe on unseen rows goes from {entry.probe_before:.3f} to {entry.probe_after:.3f}, where "
        f"guessing gets {entry.probe_chance:.3f}{share}."
    )
    if not entry.checks_pieces:
        return text
    return f"{text} Reading words as the run's probe does, and not each piece, it gets {entry.probe_after_pooled:.3f}."


def _findings(result: Result) -> str:
    """One for each measure and test, those that found an effect first."""
    alike: dict[object, list[Erasure]] = {}
    for entry in sorted(result.erasure, key=lambda entry: not entry.beats_controls):
        positions = wording.unusual_positions(entry)
        alike.setdefault((entry.yardstick, positions, entry.swap_increase is None), []).append(entry)
    return " ".join(_finding(result, entries) for entries in alike.values())


def _finding(result: Result, entries: list[Erasure]) -> str:
    label = wording.property_phrase(result)
    winners = [entry for entry in entries if entry.beats_controls]
    top = max(winners or entries, key=_lead)
    measure, has_swap = wording.erasure_measure(top), top.swap_increase is not None
    act, controls = ("swapping", "the control does") if has_swap else ("erasing", "both controls do")
    figures = _swap(result, top) if has_swap else _removal(top)
    if winners:
        opening = (
            f"The model uses {label}, or something that goes with it in this data: {_places_of(winners)}, "
            f"{act} it harms {measure} more than {controls}."
        )
        return _joined(opening, figures, top.caveat)
    if all(entry.p_value is None for entry in entries):
        opening = f"Whether {measure} depends on {label} cannot be tested: {_obstacle(top)}."
        return _joined(opening, figures, top.caveat)
    opening = f"No effect found on {measure}: {act} {label} does not reliably harm it more than {controls}."
    return _joined(opening, figures, *_doubts(result, top), top.caveat)


def _doubts(result: Result, entry: Erasure) -> list[str]:
    """Why an effect may have been missed."""
    doubts = []
    if (entry.surviving_share or 0) > _MUCH_SURVIVES:
        doubts.append(
            f"The eraser was weak, though: {entry.surviving_share:.0%} of a fresh probe's lead survives it."
        )
    if result.method.unit == "sentence" and result.method.rule in ("first", "last"):
        doubts.append(
            f"The probe read only each text's {result.method.rule} token, and other tokens may hold the property "
            "in other directions. To test those, sweep with --pool mean."
        )
    if min((entry.swap_increase or entry.increase).value, _lead(entry)) > 0:
        more = "pairs" if entry.pairs else "--measure-tokens"
        doubts.append(f"The harm is greater on average, so more --draws or {more} may show an effect.")
    return doubts


def _lead(entry: Erasure) -> float:
    if entry.swap_over_control is not None:
        return entry.swap_over_control.value
    return min(entry.over_random.value, entry.over_control.value)


def _places_of(entries: list[Erasure]) -> str:
    alone = sorted({entry.places[0] for entry in entries if not entry.scrub})
    components = dict.fromkeys(place.component for place in alone)
    phrases = [f"at {wording.sites_phrase([p for p in alone if p.component == kind])}" for kind in components]
    phrases += dict.fromkeys(f"at {wording.sites_phrase(e.places)} at once" for e in entries if e.scrub)
    return " and ".join(phrases)


def _where(entry: Erasure) -> str:
    where = wording.sites_phrase(entry.places) + (" at once" if entry.scrub else "")
    positions = wording.unusual_positions(entry)
    return f"{where}, on {positions}," if positions else where


def _change(entry: Erasure, damage: Estimate) -> Estimate:
    """In the measure as people speak of it: damage is a rise in a loss, and a fall in a margin."""
    if entry.pairs is None:
        return damage
    if damage.low is None or damage.high is None:
        return Estimate(value=-damage.value)
    return Estimate(value=-damage.value, low=-damage.high, high=-damage.low)


def _joined(*sentences: str) -> str:
    return " ".join(sentence for sentence in sentences if sentence)
