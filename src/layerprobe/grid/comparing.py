"""Several runs side by side: their index, and paired differences."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations, product
from pathlib import Path

import numpy as np

from layerprobe.errors import LayerprobeError, listing
from layerprobe.evidence.bootstrap import Resampler, Statistic
from layerprobe.evidence.scores import Scorer
from layerprobe.evidence.tree_task import uuas
from layerprobe.folders import try_writing, user_path, writing_to
from layerprobe.grid.comparability import comparison_warnings
from layerprobe.report.comparison import write_comparison
from layerprobe.results.comparison import Compared, Comparison, Difference
from layerprobe.results.outcome import Outcome
from layerprobe.results.record import Estimate
from layerprobe.run.folder import PREDICTIONS, has_own_predictions, read_outcome

_MARKER = ".layerprobe-index"
_OUTPUTS = ("index.html", "comparison.csv", "peaks.tex", "figures", "runs")
_MOST_RUNS_FOR_ALL_PAIRS = 8

Grouping = tuple[tuple[int, ...], ...]  # each test row's group, then each one's sentence


def compare_folders(folders: Sequence[Path], out: Path) -> Comparison:
    distinct = list(dict.fromkeys(map(user_path, folders)))
    if len(distinct) < 2:
        raise LayerprobeError("Give at least two different runs to compare.")
    check_index_folder(out)
    start = os.path.commonpath([folder.parent for folder in distinct])
    return write_index({str(folder.relative_to(start)): folder for folder in distinct}, out, {})


def check_index_folder(out: Path) -> None:
    """Refuse a folder that cannot be written, or where our files would replace someone else's."""
    with writing_to(out):
        if not (out / _MARKER).exists() and (taken := [name for name in _OUTPUTS if (out / name).exists()]):
            raise LayerprobeError(
                f"{out} already holds {listing(taken)}, which would be replaced. Choose a new folder."
            )
        try_writing(out)


def claim_index_folder(out: Path) -> None:
    check_index_folder(out)
    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        (out / _MARKER).touch()


def write_index(folders: Mapping[str, Path], out: Path, failures: dict[str, str]) -> Comparison:
    runs, scores = [], defaultdict(list)
    for name, folder in folders.items():
        outcome = read_outcome(folder)
        link = Path(os.path.relpath(folder.resolve() / "report.html", out.resolve())).as_posix()
        runs.append(Compared(name=name, result=outcome.result, link=link))
        scores[outcome.result.data.test_fingerprint, outcome.result.metric].append((name, outcome))
    comparison = Comparison(
        runs=runs,
        differences=[difference for same_rows in scores.values() for difference in _differences(same_rows)],
        warnings=comparison_warnings(runs),
        failures=failures,
    )
    claim_index_folder(out)
    with writing_to(out):
        write_comparison(comparison, out)
    return comparison


def _differences(runs: list[tuple[str, Outcome]]) -> list[Difference]:
    """Every pair of a few runs; with many, each against the first."""
    if len(runs) < 2:
        return []
    for name, outcome in runs:
        if not has_own_predictions(outcome):
            raise LayerprobeError(
                f"The {PREDICTIONS} of {name} was changed after the run, so its rows cannot be paired. "
                "Restore it, or sweep again."
            )
    outcomes = dict(runs)
    groupings = {name: _grouping(outcome) for name, outcome in runs}
    # As each run did, and warned if it had to.
    resamplers = {
        grouping: Resampler.over(np.array(grouping[0]), np.array(grouping[1]), "group", 0)
        for grouping in set(groupings.values())
    }

    @cache
    def score(name: str, grouped_like: Grouping) -> Statistic:
        return _best_score(outcomes[name], resamplers[grouped_like])

    first, *rest = outcomes
    few = len(runs) <= _MOST_RUNS_FOR_ALL_PAIRS
    return [
        Difference(
            first=a,
            second=b,
            first_layer=outcomes[a].result.verdict.layer,
            second_layer=outcomes[b].result.verdict.layer,
            score=_covering(
                [(score(a, own) - score(b, own)).estimate() for own in {groupings[a], groupings[b]}]
            ),
        )
        for a, b in (combinations(outcomes, 2) if few else product([first], rest))
    ]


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


def _best_score(outcome: Outcome, resampler: Resampler) -> Statistic:
    result, (header, rows) = outcome.result, outcome.predictions
    suffixes = [f"_{output}" for output in result.data.outputs] or [""]
    gold, predicted = (
        np.array([[row[header.index(name + suffix)] for suffix in suffixes] for row in rows], dtype=object)
        for name in ("gold", f"layer_{result.verdict.layer}")
    )
    if result.metric == "uuas":
        return uuas(resampler, predicted[:, 0].astype(float), gold[:, 0].astype(float))
    if result.metric == "r2":
        return Scorer("r2", resampler).score(gold.astype(float), predicted.astype(float))
    numbers = np.unique(np.concatenate([gold[:, 0], predicted[:, 0]]), return_inverse=True)[1]
    return Scorer(result.metric, resampler).score(numbers[: len(gold)], numbers[len(gold) :])
