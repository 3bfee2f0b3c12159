"""Running a study's cells: each only if it is missing, and none stopped by another's failure."""

import json
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import Any

from layerprobe.errors import LayerprobeError
from layerprobe.grid.cell_folder import CellFolder, Note
from layerprobe.grid.cell_settings import check_cells, data_of, forget_data, full_settings
from layerprobe.grid.cluster import executor_at
from layerprobe.grid.comparing import claim_index_folder, comparison_of, write_index
from layerprobe.grid.steps import WithoutInterventions, has_stale_steps, missing_steps, run_step
from layerprobe.grid.study_file import Cell
from layerprobe.progress import log
from layerprobe.results.comparison import CellPlan, Comparison
from layerprobe.run.folder import changing, check_destination, check_writable, read_outcome
from layerprobe.run.run import load
from layerprobe.seeds import stable_hash
from layerprobe.settings.sweep import StructureSettings, SweepSettings
from layerprobe.studies.inputs.preparation import prepare
from layerprobe.studies.sweep.journal import keeping_fits
from layerprobe.studies.sweep.records import data_fingerprint
from layerprobe.studies.sweep.structure import prepare_trees, structure, structure_extractions, structure_plan
from layerprobe.studies.sweep.sweep import sweep, sweep_extractions, sweep_plan


def run_study(
    cells: list[Cell], out: Path, *, cluster: str | None, only: int | None, statistic: str | None
) -> Comparison:
    """Returns the index of everything finished so far."""
    if only is not None and not 0 <= only < len(cells):
        raise LayerprobeError(f"There is no cell {only}: this study has cells 0 to {len(cells) - 1}.")
    chosen = cells if only is None else [cells[only]]
    forget_data()
    check_cells(cells)
    with executor_at(cluster) as executor:
        claim_index_folder(out)
        errors = {cell.name: _attempt(cell, _folder(cell, out), executor) for cell in chosen}
    with changing(out):
        done, failures = {}, {}
        for cell in cells:
            folder = _folder(cell, out)
            shortfall = _why_unfinished(cell, folder)
            if shortfall is None:
                done[cell.name] = load(folder.path)
            if cause := errors.get(cell.name) or folder.note.error or shortfall:
                failures[cell.name] = cause
        just_failed = [name for name, cause in errors.items() if cause]
        comparison = comparison_of(done, out).model_copy(
            update={"failures": failures, "just_failed": just_failed}
        )
        write_index(comparison, out, statistic)
    return comparison


def plan_study(cells: list[Cell], out: Path) -> list[CellPlan]:
    """For each cell, the bytes of states that neither the store nor an earlier cell provides."""
    counted: dict[Any, int] = {}
    plans = []
    forget_data()
    check_cells(cells)
    for cell in cells:
        before, state, folder = sum(counted.values()), "done", _folder(cell, out)
        try:
            settings, inputs = _resolve(cell)
            if not folder.holds_sweep(inputs):
                state = "to run"
                counted |= _missing_files(cell, settings)
            elif missing_steps(cell, folder.note.steps) or has_stale_steps(cell, folder.note.steps):
                state = "to erase or steer"
        except LayerprobeError as error:
            state = f"would fail: {error}"
        new_bytes = sum(counted.values()) - before
        plans.append(CellPlan(cell=cell.number, name=cell.name, bytes=new_bytes, state=state))
    return plans


def _missing_files(cell: Cell, settings: SweepSettings | StructureSettings) -> dict[Any, int]:
    corpus = data_of(cell, settings)
    planner: Any = structure_plan if isinstance(settings, StructureSettings) else sweep_plan
    if planner(cell.model, corpus, settings).path == "streamed":
        return {}
    if isinstance(settings, StructureSettings):
        extractions = structure_extractions(prepare_trees(cell.model, corpus, settings)[0], settings)
    else:
        extractions = sweep_extractions(prepare(cell.model, corpus, settings), settings)
    return {file: size for extraction in extractions for file, size in extraction.missing_files.items()}


def _attempt(cell: Cell, folder: CellFolder, executor: Executor | None) -> str | None:
    """Finish the cell, or return why it failed."""
    log.info("Cell %d: %s", cell.number, cell.name)
    cause = None
    try:
        _finish(cell, folder, executor)
    except Exception as error:  # whatever it was, the other cells go on
        cause = _cause(error)
        log.warning("Cell %d failed: %s", cell.number, cause)
    with suppress(LayerprobeError):  # the disk may be why it failed
        folder.write_note(folder.note.model_copy(update={"error": cause}))
    return cause


def _finish(cell: Cell, folder: CellFolder, executor: Executor | None) -> None:
    settings, inputs = _resolve(cell)
    folder.recover(inputs)
    if not folder.holds_sweep(inputs):
        check_destination(folder.path, overwrite=True)
        study: Any = structure if cell.study == "structure" else sweep
        folder.set_aside()
        with keeping_fits():
            folder.save(study(cell.model, data_of(cell, settings), settings, executor), Note(inputs=inputs))
    elif has_stale_steps(cell, folder.note.steps):
        folder.set_aside()
        folder.add(WithoutInterventions(), Note(inputs=inputs))
    else:
        folder.redraw_if_missing()
    for step in missing_steps(cell, folder.note.steps):
        check_writable(folder.path)
        addition = run_step(step, cell, settings, read_outcome(folder.path), executor)
        folder.add(addition, Note(inputs=inputs, steps=[*folder.note.steps, step]))


def _why_unfinished(cell: Cell, folder: CellFolder) -> str | None:
    """None for a cell whose run belongs in the index: one that is whole, and made from today's inputs."""
    note = folder.note
    if not note.inputs:
        return "Not run yet."
    try:
        if _resolve(cell)[1] != note.inputs or has_stale_steps(cell, note.steps):
            return "Not run since its inputs changed."
    except Exception as error:  # nothing shows that the run still holds
        return _cause(error)
    return folder.damage()


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, LayerprobeError) else f"{type(error).__name__}: {error}"


def _resolve(cell: Cell) -> tuple[SweepSettings | StructureSettings, list[Any]]:
    """The cell's full settings, and a summary of its inputs that changes when their files do."""
    settings, targets = full_settings(cell)
    checkpoint = [
        f"{path.name} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in _files_of(cell.model)
    ]
    columns = (targets.groups, targets.keys, *targets.breakdowns.values())
    others = stable_hash(json.dumps([column.tolist() for column in columns if column is not None]))
    return settings, [data_fingerprint(targets), others, *checkpoint]


def _files_of(model: str) -> list[Path]:
    """Those of a local checkpoint, and of an adapter's local base. A model that goes by name has none."""
    folders = [Path(model)]
    with suppress(OSError, ValueError, LookupError, TypeError):
        adapter = json.loads(Path(model, "adapter_config.json").read_bytes())
        if base := adapter["base_model_name_or_path"]:
            folders.append(Path(base))
    return [path for folder in folders for path in sorted(folder.glob("*")) if path.is_file()]


def _folder(cell: Cell, out: Path) -> CellFolder:
    return CellFolder(out / "runs" / cell.folder_name)
