"""Paired differences between runs that were tested on the same rows."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import combinations, product

import numpy as np

from layerprobe.errors import LayerprobeError
from layerprobe.evidence.bootstrap import Resampler, Statistic
from layerprobe.evidence.scores import Scorer
from layerprobe.evidence.tree_task import uuas
from layerprobe.results.comparison import Difference
from layerprobe.results.outcome import Outcome
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result
from layerprobe.run.folder import PREDICTIONS, has_own_predictions

_MOST_RUNS_FOR_ALL_PAIRS = 8
_CHOSEN = "chosen"  # the column of a cross-validation's predictions, each fold's at its own site

Grouping = tuple[tuple[int, ...], ...]  # each test row's group, then each one's sentence


def paired_differences(outcomes: Mapping[str, Outcome]) -> list[Difference]:
    alike: dict[object, dict[str, Outcome]] = defaultdict(dict)
    for name, outcome in outcomes.items():
        alike[tested_rows(outcome.result), outcome.result.metric][name] = outcome
    return [difference for runs in alike.values() if len(runs) > 1 for difference in _differences(runs)]


def tested_rows(result: Result) -> tuple[str, bool]:
    """Equal for two runs exactly when their predictions are for the same rows."""
    return result.data.test_fingerprint, result.cross_validation is not None


def _differences(outcomes: Mapping[str, Outcome]) -> list[Difference]:
    """Every pair of a few runs; with many, each against the first."""
    for name, outcome in outcomes.items():
        if not has_own_predictions(outcome):
            raise LayerprobeError(
                f"The {PREDICTIONS} of {name} was changed after the run, so its rows cannot be paired. "
                "Restore it, or sweep again."
            )
    groupings = {name: _grouping(outcome) for name, outcome in outcomes.items()}
    # As each run did, and warned if it had to.
    resamplers = {
        grouping: Resampler(np.array(grouping[0]), 0, "group") for grouping in set(groupings.values())
    }

    @cache
    def score(name: str, grouped_like: Grouping) -> Statistic:
        return _judged_score(outcomes[name], resamplers[grouped_like])

    def difference(a: str, b: str) -> Difference:
        first, second = outcomes[a].result, outcomes[b].result
        leads = [score(a, own) - score(b, own) for own in {groupings[a], groupings[b]}]
        estimates = [(lead.across_folds() if first.cross_validation else lead).estimate() for lead in leads]
        return Difference(
            first=a,
            second=b,
            first_layer=first.verdict.layer,
            second_layer=second.verdict.layer,
            first_site=_judged_site(first),
            second_site=_judged_site(second),
            score=_covering(estimates),
        )

    leader, *rest = outcomes
    are_few = len(outcomes) <= _MOST_RUNS_FOR_ALL_PAIRS
    pairs = combinations(outcomes, 2) if are_few else product([leader], rest)
    return [difference(a, b) for a, b in pairs]


def _judged_site(result: Result) -> str:
    return _CHOSEN if result.cross_validation else result.judged.name or result.judged.place.key


def _grouping(outcome: Outcome) -> Grouping:
    header, rows = outcome.predictions
    return tuple(tuple(int(row[header.index(name)]) for row in rows) for name in ("group", "sentence"))


def _covering(estimates: list[Estimate]) -> Estimate:
    """Runs may group the same rows differently. The interval must hold whichever of them is right."""
    bounds = [bound for found in estimates for bound in (found.low, found.high) if bound is not None]
    value = min(found.value for found in estimates)  # equal, but for rounding
    if len(bounds) < 2 * len(estimates):
        return Estimate(value=value)
    return Estimate(value=value, low=min(bounds), high=max(bounds))


def _judged_score(outcome: Outcome, resampler: Resampler) -> Statistic:
    result, (header, rows) = outcome.result, outcome.predictions
    judged = _CHOSEN if result.cross_validation else result.verdict.place.key
    suffixes = [f"_{output}" for output in result.data.outputs] or [""]
    gold, predicted = (
        np.array([[row[header.index(name + suffix)] for suffix in suffixes] for row in rows], dtype=object)
        for name in ("gold", judged)
    )
    if result.metric == "uuas":
        return uuas(resampler, predicted[:, 0].astype(float), gold[:, 0].astype(float))
    if result.metric == "r2":
        return Scorer("r2", resampler).score(gold.astype(float), predicted.astype(float))
    numbers = np.unique(np.concatenate([gold[:, 0], predicted[:, 0]]), return_inverse=True)[1]
    return Scorer(result.metric, resampler).score(numbers[: len(gold)], numbers[len(gold) :])
