"""A cell's place in a study's folder: its run, and the note that says what the run was made from."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel, Field

from layerprobe.errors import LayerprobeError
from layerprobe.folders import output_file, writing_to
from layerprobe.progress import log
from layerprobe.results.outcome import Addition, Outcome
from layerprobe.run.folder import (
    PREDICTIONS,
    draw_report,
    has_own_predictions,
    in_words,
    read_outcome,
    save_outcome,
    update_outcome,
)
from layerprobe.run.ownership import has_additions, is_from_newer_release
from layerprobe.run.replacing import RESULTS, current
from layerprobe.run.rescue import kept_runs, rescuing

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

    def save(self, outcome: Outcome, note: Note) -> None:
        """Replace the run. The old note goes first, so that it can never vouch for the new run."""
        with self._saving(outcome, note), writing_to(self.path):
            self._note_path.unlink(missing_ok=True)
            save_outcome(in_words(outcome), self.path, overwrite=True)

    def add(self, addition: Addition, note: Note) -> None:
        outcome = read_outcome(self.path)
        with self._saving(addition.added_to(outcome), note):
            update_outcome(self.path, outcome.result, [addition])

    def set_aside(self) -> None:
        """Copy a run that is about to lose its erasures, steering or evaluations. Some may be the user's own."""
        if not has_additions(self.path):
            return
        with writing_to(self.path.parent.parent):
            tag = xxhash.xxh32_hexdigest(current(self.path, RESULTS).read_bytes())
            copy = self.path.parent.with_name("replaced") / f"{self.path.name}-{tag}"
            shutil.copytree(self.path, copy, dirs_exist_ok=True)
        log.info("The cell's earlier run, with all that was added to it, is kept in %s.", copy)

    def recover(self, inputs: list[Any]) -> None:
        """Move into place what a failed save kept elsewhere, if it was made from these inputs."""
        for kept in kept_runs(self.path):
            note = _read_note(kept / _KEPT_NOTE)
            if note.inputs != inputs or CellFolder(kept).damage():
                continue
            if self.holds_sweep(inputs) and any(step not in note.steps for step in self.note.steps):
                continue  # the cell has gone further since
            log.info("Taking the finished run from %s.", kept)
            self.set_aside()
            self.save(read_outcome(kept), note)
            shutil.rmtree(kept, ignore_errors=True)

    def redraw_if_missing(self) -> None:
        if not (self.path / "report.html").exists():
            draw_report(self.path)

    @property
    def _note_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.json")

    @contextmanager
    def _saving(self, outcome: Outcome, note: Note) -> Iterator[None]:
        """The note comes before the report, so that an interruption while that is drawn repeats no work."""

        def leave_note(kept: Path) -> str:
            _write_note(kept / _KEPT_NOTE, note)
            return "Run the study again to move it into place."

        with rescuing(outcome, self.path, leave_note):
            yield
            self.write_note(note)
        draw_report(self.path)


def _read_note(path: Path) -> Note:
    try:
        return Note.model_validate(json.loads(path.read_text()))
    except (OSError, ValueError, RecursionError):
        return Note()


def _write_note(path: Path, note: Note) -> None:
    with output_file(path) as scratch:
        scratch.write_text(json.dumps(note.model_dump(exclude_none=True), indent=1))
