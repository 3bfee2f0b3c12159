"""What the API returns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerprobe.errors import LayerprobeError, listing
from layerprobe.report.figures import draw
from layerprobe.report.page import notebook_html
from layerprobe.report.prose import worded
from layerprobe.results.interventions import Erasure, Steering
from layerprobe.results.outcome import Addition, Outcome
from layerprobe.results.result import Result
from layerprobe.results.saved_edits import edit_path
from layerprobe.run.folder import check_destination, folder_lock, read_outcome, write_outcome

if TYPE_CHECKING:  # these need torch, which opening and reporting a run do not
    from matplotlib.figure import Figure

    from layerprobe.interventions.edits import Direction, Eraser
    from layerprobe.studies.prediction import Probe


class Run:
    """A result with its probes. Made by `sweep`, `sweep_arrays`, `structure` and `load`."""

    def __init__(
        self, outcome: Outcome, folder: Path | None = None, *, model: Any = None, data: Any = None
    ) -> None:
        self._outcome, self._folder = _worded(outcome), folder
        self._model, self._data = model, data  # objects that the run cannot load again by name

    @property
    def result(self) -> Result:
        """Everything that was measured, as in results.json."""
        return self._outcome.result

    @property
    def folder(self) -> Path | None:
        """Where the run was last saved, or loaded from."""
        return self._folder

    def save(self, folder: str | PathLike, *, overwrite: bool = False) -> Path:
        """Write the RUN folder. `erase`, `steer` and `evaluate` then keep it up to date."""
        path = Path(folder).expanduser().resolve()
        with folder_lock(path):
            if path == self._folder and path.exists() and not overwrite:
                self._refresh()
                overwrite = True
            check_destination(path, overwrite)
            self._outcome = write_outcome(self._outcome, path)
        self._folder = path
        return path

    def plot(self, name: str = "overview") -> "Figure":
        """One of the report's figures, as a matplotlib Figure."""
        return draw(self.result, name)

    def probe(
        self, layer: int | str | None = None, *, head: int | None = None, offset: int = 0, model: Any = None
    ) -> "Probe":
        """The fitted probe at a site, named as in `Result.at`; the verdict's site by default."""
        from layerprobe.studies.prediction import Probe

        chosen = self.result.verdict if layer is None else self.result.at(layer, head=head, offset=offset)
        return Probe(self._outcome, chosen.place, self._model if model is None else model)

    def eraser(
        self, layer: int | None = None, *, method: str = "leace", scrub: bool = False, id: str | None = None
    ) -> "Eraser":
        """An eraser that `erase` fitted. An entry's `id` chooses in place of `method` and `scrub`."""
        from layerprobe.interventions.edits import Eraser

        wanted = {"method": method, "scrub": scrub} if id is None else {"id": id}
        return Eraser.from_bytes(self._saved("eraser", self.result.erasure, layer, wanted))

    def direction(
        self,
        layer: int | None = None,
        *,
        source: str | None = None,
        target: str | None = None,
        kind: str = "mean_difference",
        id: str | None = None,
    ) -> "Direction":
        """A direction that `steer` found; `kind` is "mean_difference" or "probe".

        An entry's `id` chooses in place of `source`, `target` and `kind`.
        """
        from layerprobe.interventions.edits import Direction

        given = {"source": source, "target": target, "direction": kind} if id is None else {"id": id}
        wanted = {name: str(value) for name, value in given.items() if value is not None}
        return Direction.from_bytes(self._saved("direction", self.result.steering, layer, wanted))

    def __repr__(self) -> str:
        result, verdict = self.result, self.result.verdict
        return (
            f"<Run: {result.method.label} in {result.model.name}, {verdict.level} at layer {verdict.layer}>"
        )

    def _repr_html_(self) -> str:
        return notebook_html(self.result)

    def add(self, addition: Addition) -> None:
        """Apply a finished addition, here and in the folder, on top of whatever others added meanwhile."""
        if self._folder is None:
            self._outcome = _worded(addition.added_to(self._outcome))
            return
        with folder_lock(self._folder):
            self._refresh()
            self._outcome = write_outcome(_worded(addition.added_to(self._outcome)), self._folder)

    def _refresh(self) -> None:
        if self._folder is None or not self._folder.exists():
            return
        stored = read_outcome(self._folder)
        if (stored.result.layers, stored.result.method) != (self.result.layers, self.result.method):
            raise LayerprobeError(
                f"{self._folder} now holds a different run. Load it again, or save this one elsewhere."
            )
        self._outcome = stored

    def _layer(self, layer: int | None) -> int:
        return self.result.verdict.layer if layer is None else layer

    def _saved(
        self,
        noun: str,
        entries: Sequence[Erasure | Steering],
        layer: int | None,
        wanted: Mapping[str, object],
    ) -> bytes:
        """The one edit that fits. Where several differ, any default could be the wrong one."""
        matching = [e for e in entries if all(getattr(e, name) == value for name, value in wanted.items())]
        if layer is None and "id" in wanted and matching and len(matching[0].layers) == 1:
            layer = matching[0].layers[0]
        layer = self._layer(layer)
        found = {e.id: self._outcome.files[edit_path(e, layer)] for e in matching if layer in e.layers}
        asked = f"at layer {layer} with {listing(f'{name} {value!r}' for name, value in wanted.items())}"
        if not found:
            command = "erase" if noun == "eraser" else "steer"
            hint = f"It has {listing(e.id for e in entries)}." if entries else f"Run {command} first."
            raise LayerprobeError(f"This run has no {noun} {asked}. {hint}")
        if len(set(found.values())) > 1:
            raise LayerprobeError(f"This run has several {noun}s {asked}. Choose with id=: {listing(found)}.")
        return next(iter(found.values()))


def _worded(outcome: Outcome) -> Outcome:
    return replace(outcome, result=worded(outcome.result))


def load(folder: str | PathLike) -> Run:
    """Open a RUN folder. It needs neither the model, the data nor the store."""
    path = Path(folder).expanduser()
    return Run(read_outcome(path), path.resolve())
