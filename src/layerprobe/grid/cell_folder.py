"""A cell's place in a study's folder: its run, and the note that says what the run was made from."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from layerprobe.errors import LayerprobeError
from layerprobe.folders import output_file
from layerprobe.progress import log
from layerprobe.results.outcome import Addition
from layerprobe.run.folder import PREDICTIONS, has_own_predictions, read_outcome
from layerprobe.run.ownership import is_from_newer_release
from layerprobe.run.rescue import SaveError, kept_runs
from layerprobe.run.run import Run, load

_KEPT_NOTE = "cell.json"


class Note(BaseModel):
    inputs: list[Any] | None = None  # a summary of the data and checkpoint; None until the sweep is saved
    steps: list[list[Any]] = Field(default_factory=list)  # the erasures and steering that the run holds
    error: str | None = None


@dataclass(frozen=True)
class CellFolder:
    path: Path

    @property
    def note(self) -> Note:
        return _read_note(self._note_path)

    def write_note(self, note: Note) -> None:
        _write_note(self._note_path, note)

    def damage(self) -> str | None:
        """What is wrong with the run, or None if it is whole."""
        try:
            outcome = read_outcome(self.path)
        except LayerprobeError as error:
            return str(error)
        return (
            None if has_own_predictions(outcome) else f"{self.path / PREDICTIONS} was changed after the run."
        )

    def holds_sweep(self, inputs: list[Any]) -> bool:
        """Whether it has a whole run that was made from these inputs."""
        if self.note.inputs != inputs:
            return False
        damage = self.damage()
        if damage and is_from_newer_release(self.path):
            raise LayerprobeError(damage)
        if damage:
            log.info("The cell's run is damaged, and will be made again: %s", damage)
        return not damage

    def save(self, run: Run, note: Note) -> None:
        """Replace the run. The old note goes first, so that it can never vouch for the new run."""
        with suppress(OSError):  # then the save fails too, and keeps the run
            self._note_path.unlink()
        self._change(lambda: run.save(self.path, overwrite=True), note)

    def add(self, addition: Addition, note: Note) -> None:
        self._change(lambda: load(self.path).add(addition), note)

    def recover(self, inputs: list[Any]) -> None:
        """Move into place what a failed save kept elsewhere, if it was made from these inputs."""
        for kept in kept_runs(self.path):
            note = _read_note(kept / _KEPT_NOTE)
            if note.inputs != inputs or CellFolder(kept).damage():
                continue
            if self.holds_sweep(inputs) and any(step not in note.steps for step in self.note.steps):
                continue  # the cell has gone further since
            log.info("Taking the finished run from %s.", kept)
            self.save(load(kept), note)
            shutil.rmtree(kept, ignore_errors=True)

    def redraw_if_missing(self) -> None:
        if not (self.path / "report.html").exists():
            load(self.path).save(self.path)

    @property
    def _note_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.json")

    def _change(self, save: Callable[[], object], note: Note) -> None:
        try:
            save()
        except SaveError as error:
            _write_note(error.kept / _KEPT_NOTE, note)
            raise LayerprobeError(
                f"{error.cause} The finished run is kept in {error.kept}. "
                "Run the study again to move it into place."
            ) from error
        self.write_note(note)


def _read_note(path: Path) -> Note:
    try:
        return Note.model_validate(json.loads(path.read_text()))
    except (OSError, ValueError, RecursionError):
        return Note()


def _write_note(path: Path, note: Note) -> None:
    with output_file(path) as scratch:
        scratch.write_text(json.dumps(note.model_dump(exclude_none=True), indent=1))
