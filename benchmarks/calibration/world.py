"""What a planted world promises, and what one study in it showed."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from layerprobe import Run

DECODABLE, SELECTIVE, CONTEXTUAL, INVERTED = "decodable", "selective", "contextual", "inverted"
TRAINING_ADDS, ADVISES_FOLDS, PLANTED_SITE = "training adds", "advice to use folds", "the planted site"
BEYOND = "beyond"
OVER_TRAINING_SETS = "score over training sets"

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Study:
    claims: frozenset[str]
    covered: Mapping[str, bool | None] = field(default_factory=dict)  # None where no interval was given
    inconclusive: bool = False

    def claiming(self, claim: str) -> "Study":
        return replace(self, claims=self.claims | {claim})


@dataclass(frozen=True)
class World:
    name: str
    planted: str  # the truth in a few words, for the table
    simulate: Callable[[int], Study]  # from a seed
    false: tuple[str, ...] = ()  # claims that would be wrong
    clear: tuple[str, ...] = ()  # claims that must be made
    unpromised: tuple[str, ...] = ()  # false claims and coverages that the product only warns of

    def study(self, number: int) -> Study:
        """No two worlds share their random numbers."""
        return self.simulate(zlib.crc32(f"{self.name} {number}".encode()) >> 1)


def whether(claim: str, is_made: Callable[[int], bool]) -> Callable[[int], Study]:
    """A world's `simulate`, from a function that takes a seed and says whether one claim was made."""
    return lambda seed: Study(frozenset([claim] if is_made(seed) else []))


def with_signal(without: Study, given_one: Study) -> Study:
    """One study of two sweeps, the second of which had a signal to find."""
    return replace(without, claims=without.claims | {f"{claim} with a signal" for claim in given_one.claims})


def read_study(run: Run, truths: Mapping[str, float] | None = None) -> Study:
    """What a sweep claimed. `truths` holds the true values of fields of `result.judged`."""
    result = run.result
    verdict, judged = result.verdict, result.judged
    made = {
        DECODABLE: verdict.level in ("decodable", "selective"),
        SELECTIVE: verdict.level == "selective",
        BEYOND: verdict.beyond_confounds == "beyond",
        CONTEXTUAL: verdict.contextual is True,
        INVERTED: "inverted" in verdict.text.lower(),
        TRAINING_ADDS: judged.over_untrained is not None and judged.over_untrained.above_zero,
        ADVISES_FOLDS: any("folds" in warning for warning in result.warnings),
    }
    covered = {
        name: _covers(getattr(judged, "score" if name == OVER_TRAINING_SETS else name), truth)
        for name, truth in (truths or {}).items()
    }
    claims = frozenset(claim for claim, is_made in made.items() if is_made)
    return Study(claims, covered, verdict.level == "inconclusive")


def _covers(estimate, truth: float) -> bool | None:
    if estimate is None or estimate.low is None:
        return None
    return bool(estimate.low - _ROUNDING <= truth <= estimate.high + _ROUNDING)
