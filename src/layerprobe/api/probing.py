"""The functions that make a run."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from layerprobe.errors import LayerprobeError
from layerprobe.results.outcome import Outcome
from layerprobe.results.plan import SweepPlan
from layerprobe.run.run import Run
from layerprobe.settings.accepted import ConditionsLike, IntegersLike, ModelSource, NameLike, PathArgument
from layerprobe.settings.describing import entry_point
from layerprobe.settings.keywords import StructureOptions, SweepArraysOptions, SweepOptions
from layerprobe.settings.sweep import ArraySettings, StructureSettings, SweepSettings
from layerprobe.studies.inputs import array_files
from layerprobe.studies.sweep import array_origin
from layerprobe.studies.sweep import arrays as array_study
from layerprobe.studies.sweep.journal import keeping_fits


@overload
def sweep(
    model: ModelSource,
    data: Any,
    *,
    label: NameLike | None = ...,
    layers: IntegersLike | None = ...,
    site: str = ...,
    probe: object = ...,
    group: NameLike | None = ...,
    where: ConditionsLike = ...,
    limit: int | None = ...,
    seed: int = ...,
    device: str = ...,
    dry_run: Literal[False] = ...,
    **options: Unpack[SweepOptions],
) -> Run: ...
@overload
def sweep(
    model: ModelSource,
    data: Any,
    *,
    label: NameLike | None = ...,
    layers: IntegersLike | None = ...,
    site: str = ...,
    probe: object = ...,
    group: NameLike | None = ...,
    where: ConditionsLike = ...,
    limit: int | None = ...,
    seed: int = ...,
    device: str = ...,
    dry_run: Literal[True],
    **options: Unpack[SweepOptions],
) -> SweepPlan: ...
@entry_point(SweepSettings)
def sweep(
    model: ModelSource,
    data: Any,
    *,
    label: NameLike | None = None,
    layers: IntegersLike | None = None,
    site: str = "residual",
    probe: object = "linear",
    group: NameLike | None = None,
    where: ConditionsLike = (),
    limit: int | None = None,
    seed: int = 0,
    device: str = "auto",
    dry_run: bool = False,
    **options: Unpack[SweepOptions],
) -> Run | SweepPlan:
    """Probe each layer for `label`, beside controls and baselines.

    Args:
        model: A Hugging Face name, a folder, or a loaded (model, tokenizer) pair.
        data: Anything that `read` takes.
        dry_run: Run nothing, and return the memory, disk and path that the sweep would take.
    """
    from layerprobe.studies.sweep import sweep as sweep_study  # late: arrays need no transformers

    settings = SweepSettings.of_call(
        options,
        label=label,
        layers=layers,
        site=site,
        probe=probe,
        group=group,
        where=where,
        limit=limit,
        seed=seed,
        device=device,
    )
    if dry_run:
        return sweep_study.sweep_plan(model, data, settings)
    with keeping_fits():
        return _run(sweep_study.sweep(model, data, settings), model, data)


@overload
def structure(
    model: ModelSource,
    data: Any,
    *,
    layers: IntegersLike | None = ...,
    limit: int | None = ...,
    seed: int = ...,
    device: str = ...,
    dry_run: Literal[False] = ...,
    **options: Unpack[StructureOptions],
) -> Run: ...
@overload
def structure(
    model: ModelSource,
    data: Any,
    *,
    layers: IntegersLike | None = ...,
    limit: int | None = ...,
    seed: int = ...,
    device: str = ...,
    dry_run: Literal[True],
    **options: Unpack[StructureOptions],
) -> SweepPlan: ...
@entry_point(StructureSettings)
def structure(
    model: ModelSource,
    data: Any,
    *,
    layers: IntegersLike | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str = "auto",
    dry_run: bool = False,
    **options: Unpack[StructureOptions],
) -> Run | SweepPlan:
    """Fit Hewitt and Manning's distance and depth probes to a treebank at each layer."""
    from layerprobe.studies.sweep import structure as structure_study  # late: arrays need no transformers

    settings = StructureSettings.of_call(options, layers=layers, limit=limit, seed=seed, device=device)
    if dry_run:
        return structure_study.structure_plan(model, data, settings)
    with keeping_fits():
        return _run(structure_study.structure(model, data, settings), model, data)


@entry_point(ArraySettings, label="labels", group="groups", control_key="keys")
def sweep_arrays(
    states: Mapping[Any, Any] | PathArgument,
    labels: Any,
    *,
    groups: Any = None,
    keys: Any = None,
    split: Any = None,
    table: PathArgument | None = None,
    layers: IntegersLike | None = None,
    probe: object = "linear",
    seed: int = 0,
    device: str = "auto",
    **options: Unpack[SweepArraysOptions],
) -> Run:
    """Probe any {layer: [rows, width]}. `labels`, `groups`, `keys` and `split` have one entry for each row.

    Args:
        states: Or a .safetensors or .npz file. Those four then name arrays in it, or columns of `table`.
        groups: Rows with equal values stay on one side of the split, and are resampled together.
        keys: What a probe could memorise, such as the word. Without them there is no control task.
        split: "train", "dev" or "test". By default a split is drawn.
        table: A CSV or TSV file with a header and one line for each row.
    """
    settings = ArraySettings.of_call(options, layers=layers, probe=probe, seed=seed, device=device)
    columns = {"labels": labels, "groups": groups, "keys": keys, "split": split}
    if isinstance(states, str | PathLike):
        return _sweep_file(Path(states), Path(table) if table else None, columns, settings)
    if table is not None:
        raise LayerprobeError(
            "`--table` goes with a file of states. With arrays, pass its columns themselves."
        )
    origin = array_origin.from_python(columns, settings)
    return Run(array_study.sweep_arrays(states, columns, settings, origin))


def _sweep_file(states: Path, table: Path | None, names: dict[str, Any], settings: ArraySettings) -> Run:
    if names["labels"] is None or not all(isinstance(name, str | None) for name in names.values()):
        raise LayerprobeError(
            "With a file of states, give the labels, groups, keys and split by the name of an array or a column."
        )
    arrays, columns = array_files.read_arrays(
        states, table, names, settings.regression, settings.encoding, settings.decimal
    )
    origin = array_origin.from_files(states, table, names, settings)
    return Run(array_study.sweep_arrays(arrays, columns, settings, origin))


def _run(outcome: Outcome, model: Any, data: Any) -> Run:
    """Holds on to the model and data only if it cannot load them again by name."""
    result = outcome.result
    return Run(
        outcome, model=None if result.model.reloadable else model, data=None if result.data.source else data
    )
