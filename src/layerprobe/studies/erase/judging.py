"""The swap test, and judging all of a run's erasures together."""

from dataclasses import dataclass, replace

from layerprobe.evidence.bootstrap import Statistic, judged, weakest_p
from layerprobe.results.interventions import Erasure
from layerprobe.results.outcome import Outcome


def swap_p(swap: Statistic, control_swaps: Statistic) -> float | None:
    """For the claim that the swap does damage, and more than a further draw of control labels would."""
    return weakest_p([swap, swap.beyond(control_swaps)])


@dataclass(frozen=True)
class NewErasures:
    entries: list[Erasure]
    files: dict[str, bytes]

    def added_to(self, outcome: Outcome) -> Outcome:
        """Every erasure in the run counts toward the correction, or trying layers one by one would evade it.

        One that was made without a swap keeps the test that it had. All are left to be worded afresh.
        """
        result, replaced = outcome.result, {entry.id for entry in self.entries}
        family = [old for old in result.erasure if old.id not in replaced] + self.entries
        entries = [
            entry.model_copy(update={"p_value": p_value, "beats_controls": passes, "text": ""})
            for entry, (p_value, passes) in zip(
                family, judged([e.uncorrected_p for e in family]), strict=True
            )
        ]
        update = {
            "erasure": entries,
            "verdict": result.verdict.model_copy(update={"causal": _causal(entries)}),
            "findings": {name: text for name, text in result.findings.items() if name != "erasure"},
        }
        return replace(
            outcome, result=result.model_copy(update=update), files={**outcome.files, **self.files}
        )


def _causal(entries: list[Erasure]) -> str:
    if any(entry.beats_controls for entry in entries):
        return "used"
    return "no_effect_found" if any(entry.p_value is not None for entry in entries) else "untested"
