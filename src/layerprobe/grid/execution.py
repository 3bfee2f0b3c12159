"""Running a study's cells: each only if it is missing, and none stopped by another's failure."""

import json
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerprobe.errors import LayerprobeError
from layerprobe.folders import output_file
from layerprobe.grid.cell_settings import check_cells, data_of, forget_data, full_settings
from layerprobe.grid.cluster import executor_at
from layerprobe.grid.comparing import claim_index_folder, write_index
from layerprobe.grid.study_file import Cell
from layerprobe.interventions.steer.prompts import read_prompts
from layerprobe.progress import log
from layerprobe.results.comparison import Comparison
from layerprobe.results.interventions import Erasure, Steering
from layerprobe.results.outcome import Outcome
from layerprobe.results.saved_edits import edit_path, generations_path
from layerprobe.run.folder import folder_lock, is_run
from layerprobe.run.run import Run, load
from layerprobe.seeds import stable_hash
from layerprobe.settings.reuse import EraseSettings, ReopenSettings, SteerSettings
from layerprobe.settings.sweep import StructureSettings, SweepSettings
from layerprobe.studies.erase.erasure import erase
from layerprobe.studies.inputs.preparation import prepare
from layerprobe.studies.steer.steering import steer
from layerprobe.studies.sweep.records import data_fingerprint
from layerprobe.studies.sweep.structure import prepare_trees, structure, structure_extractions
from layerprobe.studies.sweep.sweep import sweep, sweep_extractions
from layerprobe.studies.workers import run_jobs


def run_study(
    cells: list[Cell], out: Path, *, cluster: str | None, only: int | None
) -> tuple[Comparison, bool]:
    """The index of everything finished so far, and whether any cell of this command failed."""
    if only is not None and not 0 <= only < len(cells):
        raise LayerprobeError(f"There is no cell {only}: this study has cells 0 to {len(cells) - 1}.")
    chosen = cells if only is None else [cells[only]]
    forget_data()
    check_cells(cells)
    with executor_at(cluster) as executor:
        claim_index_folder(out)
        failed = [not _attempt(cell, out, executor) for cell in chosen]
    with folder_lock(out):
        notes = {cell.name: _read_note(cell, out) for cell in cells}
        done = {
            cell.name: _folder(cell, out)
            for cell in cells
            if notes[cell.name].get("inputs")
            and is_run(_folder(cell, out))
            and not _has_stale_steps(cell, notes[cell.name])
        }
        failures = {
            name: note.get("error", "Not run yet.")
            for name, note in notes.items()
            if "error" in note or name not in done
        }
        return write_index(done, out, failures), any(failed)


def disk_costs(cells: list[Cell], out: Path) -> list[dict[str, Any]]:
    """For each cell, the bytes of states that neither the store nor an earlier cell provides."""
    counted: dict[tuple, int] = {}
    costs = []
    forget_data()
    check_cells(cells)
    for cell in cells:
        before, state = sum(counted.values()), "done"
        try:
            settings, inputs = _resolve(cell)
            if not _is_swept(cell, out, inputs):
                state = "to run"
                if isinstance(settings, StructureSettings):
                    extractions = structure_extractions(
                        prepare_trees(cell.model, data_of(cell, settings), settings)[0], settings
                    )
                else:
                    extractions = sweep_extractions(
                        prepare(cell.model, data_of(cell, settings), settings), settings
                    )
                counted |= {
                    file: size
                    for extraction in extractions
                    for file, size in extraction.missing_files.items()
                }
            elif _missing_steps(cell, note := _read_note(cell, out)) or _has_stale_steps(cell, note):
                state = "to erase or steer"
        except LayerprobeError as error:
            state = f"would fail: {error}"
        costs.append(
            {"cell": cell.number, "name": cell.name, "bytes": sum(counted.values()) - before, "state": state}
        )
    return costs


def _attempt(cell: Cell, out: Path, executor: Executor | None) -> bool:
    log.info("Cell %d: %s", cell.number, cell.name)
    note = {key: value for key, value in _read_note(cell, out).items() if key != "error"}
    try:
        settings, inputs = _resolve(cell)
        if not _is_swept(cell, out, inputs):
            note = {}
            study: Any = structure if cell.study == "structure" else sweep
            Run(study(cell.model, data_of(cell, settings), settings, executor)).save(
                _folder(cell, out), overwrite=True
            )
            _write_note(cell, out, note := {"inputs": inputs, "steps": []})
        elif _has_stale_steps(cell, note):
            load(_folder(cell, out)).add(_WithoutInterventions())
            _write_note(cell, out, note := {"inputs": inputs, "steps": []})
        for step in _missing_steps(cell, note):
            kind, options, _ = step
            run = load(_folder(cell, out))
            reopening = {name: getattr(settings, name) for name in ReopenSettings.model_fields} | options
            prompts = reopening.pop("prompts", None)
            if kind == "erase":
                job: tuple = (run._outcome, EraseSettings.of(reopening), cell.model, cell.data, None)
            else:
                job = (run._outcome, SteerSettings.of(reopening), prompts, cell.model, cell.data)
            work: Any = erase if kind == "erase" else steer
            run.add(run_jobs(None, work, [job], executor)[0])
            note["steps"].append(step)
            _write_note(cell, out, note)
    except Exception as error:  # whatever it was, the other cells go on
        note["error"] = (
            str(error) if isinstance(error, LayerprobeError) else f"{type(error).__name__}: {error}"
        )
        log.warning("Cell %d failed: %s", cell.number, note["error"])
    _write_note(cell, out, note)
    return "error" not in note


def _resolve(cell: Cell) -> tuple[SweepSettings | StructureSettings, list[Any]]:
    """The cell's full settings, and a summary of its inputs that changes when their files do."""
    settings, targets = full_settings(cell)
    files = (
        sorted(path for path in Path(cell.model).glob("*") if path.is_file())
        if Path(cell.model).is_dir()
        else []
    )
    checkpoint = [f"{path.name} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in files]
    columns = (targets.groups, targets.keys, *targets.breakdowns.values())
    others = stable_hash(json.dumps([column.tolist() for column in columns if column is not None]))
    return settings, [data_fingerprint(targets), others, *checkpoint]


def _wanted_steps(cell: Cell) -> list[list[Any]]:
    """Each is its kind, its options, and its prompts as they read now."""
    wanted: list[list[Any]] = [["erase", options, None] for options in cell.erase]
    for options in cell.steer:
        prompts = stable_hash(repr(read_prompts(options["prompts"]))) if "prompts" in options else None
        wanted.append(["steer", options, prompts])
    return wanted


def _missing_steps(cell: Cell, note: dict[str, Any]) -> list[list[Any]]:
    return [step for step in _wanted_steps(cell) if step not in note["steps"]]


def _has_stale_steps(cell: Cell, note: dict[str, Any]) -> bool:
    try:
        wanted = _wanted_steps(cell)
    except LayerprobeError:  # unreadable prompts fail the cell, and are no reason to discard its results
        return False
    return any(step not in wanted for step in note["steps"])


class _WithoutInterventions:
    """All of them go, since each counts toward the correction of the others."""

    def added_to(self, outcome: Outcome) -> Outcome:
        result = outcome.result
        entries: list[Erasure | Steering] = [*result.erasure, *result.steering]
        theirs = {edit_path(entry, layer) for entry in entries for layer in entry.layers}
        theirs |= set(map(generations_path, result.steering))
        update = {
            "erasure": [],
            "steering": [],
            "verdict": result.verdict.model_copy(update={"causal": "untested"}),
            "findings": {
                key: text for key, text in result.findings.items() if key not in ("erasure", "steering")
            },
        }
        files = {path: content for path, content in outcome.files.items() if path not in theirs}
        return replace(outcome, result=result.model_copy(update=update), files=files)


def _is_swept(cell: Cell, out: Path, inputs: list[Any]) -> bool:
    return _read_note(cell, out).get("inputs") == inputs and is_run(_folder(cell, out))


def _folder(cell: Cell, out: Path) -> Path:
    return out / "runs" / cell.folder_name


def _read_note(cell: Cell, out: Path) -> dict[str, Any]:
    try:
        return json.loads((out / "runs" / f"{cell.folder_name}.json").read_text())
    except (OSError, ValueError):
        return {}


def _write_note(cell: Cell, out: Path, note: dict[str, Any]) -> None:
    with output_file(out / "runs" / f"{cell.folder_name}.json") as scratch:
        scratch.write_text(json.dumps(note, indent=1))
