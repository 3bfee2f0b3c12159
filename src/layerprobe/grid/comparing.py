"""Several runs side by side, and the folder for their index."""

import os
from collections.abc import Iterable, Mapping
from itertools import chain, count
from pathlib import Path

from layerprobe.errors import LayerprobeError, listing
from layerprobe.folders import try_writing, writing_to
from layerprobe.grid.comparability import comparison_warnings
from layerprobe.grid.pairing import paired_differences
from layerprobe.report.comparison import write_comparison
from layerprobe.results.comparison import Compared, Comparison
from layerprobe.run.folder import with_checksums
from layerprobe.run.run import Run, load
from layerprobe.settings.accepted import PathArgument

_MARKER = ".layerprobe-index"
_OUTPUTS = ("index.html", "comparison.csv", "peaks.tex", "figures", "runs")


def compare_runs(
    given: Iterable[Run | PathArgument] | Mapping[str, Run | PathArgument],
    out: Path | None,
    statistic: str | None,
) -> Comparison:
    if out is not None:
        check_index_folder(out)
    elif statistic is not None:
        raise LayerprobeError("--statistic chooses what the index's heat map shows. Give --out as well.")
    if isinstance(given, Mapping):
        runs = {str(name): _opened(run) for name, run in given.items()}
    else:
        runs = _named([] if isinstance(given, Run | str | os.PathLike) else list(map(_opened, given)))
    if len(runs) < 2:
        raise LayerprobeError("Give at least two different runs to compare.")
    comparison = comparison_of(runs, out)
    if out is not None:
        write_index(comparison, out, statistic)
    return comparison


def comparison_of(runs: Mapping[str, Run], out: Path | None) -> Comparison:
    """Its links lead from `out` to each run's report."""
    compared = [Compared(name=name, result=run.result, link=_link(run, out)) for name, run in runs.items()]
    return Comparison(
        runs=compared,
        differences=paired_differences({name: with_checksums(run.outcome) for name, run in runs.items()}),
        warnings=comparison_warnings(compared),
    )


def write_index(comparison: Comparison, out: Path, statistic: str | None) -> None:
    claim_index_folder(out)
    with writing_to(out):
        write_comparison(comparison, out, statistic)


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


def _opened(run: Run | PathArgument) -> Run:
    opened = run if isinstance(run, Run) else load(run)
    opened.result.require_probes()
    return opened


def _named(runs: list[Run]) -> dict[str, Run]:
    """Each run once. A saved one goes by the end of its path, and any other by what it probed."""
    parents = [run.folder.parent for run in runs if run.folder]
    named: dict[str, Run] = {}
    for run in runs:
        if any(_is_same(run, other) for other in named.values()):
            continue
        if run.folder:
            stem = str(run.folder.relative_to(os.path.commonpath(parents)))
        else:
            stem = f"{Path(run.result.model.name).name} / {run.result.method.label}"
        names = chain([stem], (f"{stem} ({number})" for number in count(2)))
        named[next(name for name in names if name not in named)] = run
    return named


def _is_same(run: Run, other: Run) -> bool:
    return run is other or (
        run.folder is not None and (run.folder, run.result) == (other.folder, other.result)
    )


def _link(run: Run, out: Path | None) -> str | None:
    if run.folder is None or out is None:
        return None
    return Path(os.path.relpath(run.folder / "report.html", out)).as_posix()
