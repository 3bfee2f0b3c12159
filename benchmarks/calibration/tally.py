"""Counting a world's studies, and the table of all the counts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.calibration.world import Study, World

MOST_FALSE, MOST_MISSED, LEAST_COVERED = 0.05, 0.10, 0.90

_COLUMNS = ("World", "What is planted", "False claims", "Missed", "Coverage", "Inconclusive")
_MEASURE_NAMES = {"balanced_accuracy": "balanced accuracy", "auroc": "AUROC"}


@dataclass(frozen=True)
class Rate:
    name: str
    count: int
    total: int
    holds: bool


@dataclass(frozen=True)
class Tally:
    world: World
    studies: Sequence[Study]

    @property
    def false_claims(self) -> list[Rate]:
        total, made = len(self.studies), self._claims()
        rates = []
        for claim in self.world.false:
            holds = claim in self.world.unpromised or made[claim] / total <= MOST_FALSE
            rates.append(Rate(claim, made[claim], total, holds))
        return rates

    @property
    def misses(self) -> list[Rate]:
        total, made = len(self.studies), self._claims()
        missed = {claim: total - made[claim] for claim in self.world.clear}
        return [Rate(claim, count, total, count / total <= MOST_MISSED) for claim, count in missed.items()]

    @property
    def coverage(self) -> list[Rate]:
        """Among the studies that gave an interval."""
        rates = []
        for name in dict.fromkeys(name for study in self.studies for name in study.covered):
            given = [study.covered[name] for study in self.studies if study.covered.get(name) is not None]
            holds = not given or name in self.world.unpromised or sum(given) / len(given) >= LEAST_COVERED
            rates.append(Rate(name, sum(given), len(given), holds))
        return rates

    @property
    def holds(self) -> bool:
        return all(rate.holds for rate in (*self.false_claims, *self.misses, *self.coverage))

    def cells(self) -> list[str]:
        rates = [self._cell(rates) for rates in (self.false_claims, self.misses, self.coverage)]
        inconclusive = sum(study.inconclusive for study in self.studies)
        return [f"`{self.world.name}`", self.world.planted, *rates, _percent(inconclusive, len(self.studies))]

    def _claims(self) -> Counter[str]:
        return Counter(claim for study in self.studies for claim in study.claims)

    def _cell(self, rates: Iterable[Rate]) -> str:
        return ", ".join(map(self._phrase, rates)) or "–"

    def _phrase(self, rate: Rate) -> str:
        name = _MEASURE_NAMES.get(rate.name, rate.name)
        if not rate.total:
            return f"{name} has no interval"
        phrase = f"{name} {_percent(rate.count, rate.total)}"
        if rate.total < len(self.studies):
            phrase += f" of {rate.total}"
        if rate.name in self.world.unpromised:
            phrase += " (not promised)"
        return phrase if rate.holds else f"**{phrase}**"


def table(tallies: Iterable[Tally]) -> str:
    """Markdown. A rate that breaks its promise is bold."""
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *(tally.cells() for tally in tallies)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _percent(count: int, total: int) -> str:
    return f"{round(100 * count / total, 1):g}%"
