"""The functions that work on many runs."""

from collections.abc import Iterable, Mapping
from typing import Literal, overload

from layerprobe.folders import user_path
from layerprobe.grid.comparing import compare_runs
from layerprobe.grid.execution import plan_study, run_study
from layerprobe.grid.study_file import read_study
from layerprobe.results.comparison import CellPlan, Comparison
from layerprobe.run.run import Run
from layerprobe.settings.accepted import PathArgument
from layerprobe.settings.describing import entry_point


@entry_point()
def compare(
    runs: Iterable[Run | PathArgument] | Mapping[str, Run | PathArgument],
    out: PathArgument | None = None,
    *,
    statistic: str | None = None,
) -> Comparison:
    """Put runs side by side, with paired differences between those that share their test rows.

    Args:
        runs: Runs or their folders, in a list or by the names that they should go by.
        out: A folder for the index page, figures and tables. Without one, nothing is written.
        statistic: What the heat map shows, by its name in comparison.csv.
    """
    return compare_runs(runs, None if out is None else user_path(out), statistic)


@overload
def study(
    file: PathArgument,
    out: PathArgument,
    *,
    cluster: str | None = None,
    cell: int | None = None,
    statistic: str | None = None,
    dry_run: Literal[False] = False,
) -> Comparison: ...
@overload
def study(
    file: PathArgument,
    out: PathArgument,
    *,
    cluster: str | None = None,
    cell: int | None = None,
    statistic: str | None = None,
    dry_run: Literal[True],
) -> list[CellPlan]: ...
@overload
def study(
    file: PathArgument,
    out: PathArgument,
    *,
    cluster: str | None = None,
    cell: int | None = None,
    statistic: str | None = None,
    dry_run: bool,
) -> Comparison | list[CellPlan]: ...
def study(
    file: PathArgument,
    out: PathArgument,
    *,
    cluster: str | None = None,
    cell: int | None = None,
    statistic: str | None = None,
    dry_run: bool = False,
) -> Comparison | list[CellPlan]:
    """Run whatever a study file asks for and `out` lacks, and compare the runs.

    A cell that fails raises nothing: the comparison's `failures` says why, and the others go on.

    Args:
        file: The study's TOML file.
        out: A folder for the runs and their index.
        cluster: The address of a Dask scheduler to work on.
        cell: Run only this cell, counted from 0.
        statistic: What the heat map shows, by its name in comparison.csv.
        dry_run: Run nothing, and return each cell's state and disk cost.
    """
    cells = read_study(user_path(file))
    if dry_run:
        return plan_study(cells, user_path(out))
    return run_study(cells, user_path(out), cluster=cluster, only=cell, statistic=statistic)
