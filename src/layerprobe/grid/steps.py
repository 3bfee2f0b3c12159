"""The erasures and steering that follow a cell's sweep."""

from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from layerprobe.data.readers.decoding import read_bytes
from layerprobe.grid.study_file import Cell
from layerprobe.interventions.steer.prompts import read_prompts
from layerprobe.results.interventions import Erasure, Steering
from layerprobe.results.outcome import Addition, Outcome
from layerprobe.results.saved_edits import paths_of
from layerprobe.seeds import stable_hash
from layerprobe.settings.base import Settings
from layerprobe.settings.reuse import EraseSettings, ReopenSettings, SteerSettings
from layerprobe.studies.erase.erasure import erase
from layerprobe.studies.steer.steering import steer
from layerprobe.studies.workers import run_jobs

Step = list[Any]  # its kind, its options, and a hash of the file that it reads


def missing_steps(cell: Cell, done: list[Step]) -> list[Step]:
    return [step for step in _wanted_steps(cell) if step not in done]


def has_stale_steps(cell: Cell, done: list[Step]) -> bool:
    wanted = _wanted_steps(cell) if done else []
    return any(step not in wanted for step in done)


def run_step(
    step: Step, cell: Cell, swept: Settings, outcome: Outcome, executor: Executor | None
) -> Addition:
    kind, own_options, _ = step
    options = {name: getattr(swept, name) for name in ReopenSettings.model_fields} | own_options
    if kind == "erase":
        job: tuple = (outcome, EraseSettings.of(options), cell.model, cell.data, None)
        return run_jobs(None, erase, [job], executor)[0]
    prompts = options.pop("prompts", None)
    job = (outcome, SteerSettings.of(options), prompts, cell.model, cell.data)
    return run_jobs(None, steer, [job], executor)[0]


def _wanted_steps(cell: Cell) -> list[Step]:
    wanted: list[Step] = []
    for options in cell.erase:
        pairs = options.get("on")  # or the rows themselves, which the options hold
        wanted.append(["erase", options, _content_hash(Path(pairs)) if isinstance(pairs, str) else None])
    for options in cell.steer:
        prompts = stable_hash(repr(read_prompts(options["prompts"]))) if "prompts" in options else None
        wanted.append(["steer", options, prompts])
    return wanted


def _content_hash(path: Path) -> int:
    """Of a file, or of the files in a folder."""
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return stable_hash(*(xxhash.xxh3_64_hexdigest(read_bytes(file)) for file in files))


class WithoutInterventions:
    """All of them go, since each counts toward the correction of the others."""

    def added_to(self, outcome: Outcome) -> Outcome:
        result = outcome.result
        entries: list[Erasure | Steering] = [*result.erasure, *result.steering]
        theirs = {path for entry in entries for path in paths_of(entry)}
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
