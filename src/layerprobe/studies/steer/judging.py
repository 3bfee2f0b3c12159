"""Judging all of a run's steering together."""

from dataclasses import dataclass, replace

from layerprobe.evidence.bootstrap import judged
from layerprobe.results.interventions import Steering
from layerprobe.results.outcome import Outcome
from layerprobe.results.saved_edits import generations_path


@dataclass(frozen=True)
class NewSteering:
    entries: list[Steering]
    files: dict[str, bytes]

    def added_to(self, outcome: Outcome) -> Outcome:
        """The correction changes with each addition, so every entry is left to be worded afresh."""
        result, replaced = outcome.result, {entry.id for entry in self.entries}
        family = [old for old in result.steering if old.id not in replaced] + self.entries
        against_directions = judged([entry.uncorrected_p for entry in family])
        against_heads = judged([entry.random_heads_p for entry in family])
        entries = [
            entry.model_copy(
                update={
                    "beats_random": beats_directions,
                    "beats_random_heads": None if heads_p is None else beats_heads,
                    "text": "",
                }
            )
            for entry, (_, beats_directions), (heads_p, beats_heads) in zip(
                family, against_directions, against_heads, strict=True
            )
        ]
        findings = {name: text for name, text in result.findings.items() if name != "steering"}
        stale = set(map(generations_path, self.entries))  # a repeat may generate nothing
        kept = {path: content for path, content in outcome.files.items() if path not in stale}
        updated = result.model_copy(update={"steering": entries, "findings": findings})
        return replace(outcome, result=updated, files=kept | self.files)
