"""What the API returns."""

import os
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerprobe.errors import LayerprobeError
from layerprobe.folders import user_path
from layerprobe.report.figures import draw
from layerprobe.report.page import notebook_html
from layerprobe.report.prose import worded
from layerprobe.results.outcome import Addition, Outcome
from layerprobe.results.result import Result
from layerprobe.results.saved_edits import saved_edit
from layerprobe.run import rescue
from layerprobe.run.folder import changing, check_writable, read_outcome, save_outcome, write_outcome
from layerprobe.site import Site

if TYPE_CHECKING:  # these need torch, which opening and reporting a run do not
    from matplotlib.figure import Figure

    from layerprobe.interventions.edits import Direction, Eraser
    from layerprobe.studies.prediction import Probe


class Run:
    """A result with its probes. Made by `sweep`, `sweep_arrays`, `structure`, `patch` and `load`."""

    def __init__(
        self, outcome: Outcome, folder: Path | None = None, *, model: Any = None, data: Any = None
    ) -> None:
        self._outcome, self._folder = _worded(outcome), folder
        self._model, self._data = model, data  # objects that the run cannot load again by name
        self._unsaved: list[Addition] = []  # those that the folder does not hold yet

    @property
    def result(self) -> Result:
        """Everything that was measured, as in results.json."""
        return self._outcome.result

    @property
    def folder(self) -> Path | None:
        """Where the run was last saved, or loaded from."""
        return self._folder

    @property
    def outcome(self) -> Outcome:
        """The result with the predictions and saved objects, which is what a further study starts from."""
        return self._outcome

    def save(self, folder: str | PathLike, *, overwrite: bool = False) -> Path:
        """Write the RUN folder. `erase`, `steer` and `evaluate` then keep it up to date.

        If that fails, work that no folder holds is kept elsewhere, and the error says where.
        """
        path = user_path(folder)
        try:
            if path == self._folder and not overwrite and os.path.exists(path):  # noqa: PTH110 - never raises
                self._update_folder(path)
            else:
                self._outcome = save_outcome(self._outcome, path, overwrite)
        except Exception as error:
            if self._folder is None or self._unsaved:
                rescue.keep_and_raise(self._outcome, path, error)
            raise
        self._folder, self._unsaved = path, []
        return path

    def plot(self, name: str = "overview", *, statistic: str | None = None) -> "Figure":
        """One of the report's figures, as a matplotlib Figure. `statistic` chooses what a heat map shows."""
        return draw(self.result, name, statistic)

    def probe(
        self,
        layer: int | str | Site | None = None,
        *,
        head: int | None = None,
        offset: int = 0,
        model: Any = None,
        data: Any = None,
    ) -> "Probe":
        """The fitted probe at a site, named as in `Result.at`; the verdict's site by default."""
        from layerprobe.studies.prediction import Probe

        self.result.require_probes()
        site = self.result.verdict.place
        if layer is not None:
            site = self.result.at(layer, head=head, offset=offset).place
        elif head is not None or offset:  # these move within the verdict's layer
            site = self.result.at(site.layer, head=site.index if head is None else head, offset=offset).place
        return Probe(self._outcome, site, *self.inputs(model, data))

    def eraser(
        self,
        layer: int | str | None = None,
        *,
        head: int | None = None,
        method: str | None = None,
        scrub: bool | None = None,
        id: str | None = None,
    ) -> "Eraser":
        """An eraser that `erase` fitted, at a layer or at a site's key, such as "layer_3.mlp".

        Of several, LEACE's comes first, and one that is no part of a scrub. An entry's `id` chooses in place of
        `method` and `scrub`.
        """
        from layerprobe.interventions.edits import Eraser

        self.result.require_probes()
        given = {"method": method, "scrub": scrub} if id is None else {"id": id}
        wanted = {name: value for name, value in given.items() if value is not None}
        return Eraser.from_bytes(saved_edit(self._outcome, "eraser", layer, head, wanted))

    def direction(
        self,
        layer: int | str | None = None,
        *,
        head: int | None = None,
        source: str | None = None,
        target: str | None = None,
        kind: str = "mean_difference",
        id: str | None = None,
    ) -> "Direction":
        """A direction that `steer` found; `kind` is "mean_difference" or "probe".

        An entry's `id` chooses in place of `source`, `target` and `kind`.
        """
        from layerprobe.interventions.edits import Direction

        self.result.require_probes()
        given = {"source": source, "target": target, "direction": kind} if id is None else {"id": id}
        wanted = {name: str(value) for name, value in given.items() if value is not None}
        return Direction.from_bytes(saved_edit(self._outcome, "direction", layer, head, wanted))

    def __repr__(self) -> str:
        result, site = self.result, self.result.verdict.place
        answer = f"patching: {result.verdict.causal}" if result.patching else result.verdict.level
        return f"<Run: {result.method.label} in {result.model.name}, {answer} at {site.label}>"

    def _repr_html_(self) -> str:
        return notebook_html(self.result)

    def inputs(self, model: Any = None, data: Any = None) -> tuple[Any, Any]:
        """The model and data for a further study: those given, or else the objects that the run was made with."""
        return self._model if model is None else model, self._data if data is None else data

    def check_can_add(self) -> None:
        """Refuse before the work if the run or its folder could not take an addition."""
        self.result.require_probes()
        if self._folder is None:
            return
        try:
            check_writable(self._folder)
        except LayerprobeError as error:
            raise LayerprobeError(f"{error} Copy the run to a place that you can write to.") from error

    def add(self, addition: Addition) -> None:
        """Apply a finished addition, here and in the folder, on top of whatever others added meanwhile."""
        self._outcome = _worded(addition.added_to(self._outcome))
        if self._folder is not None:
            self._unsaved.append(addition)
            self.save(self._folder)

    def _update_folder(self, folder: Path) -> None:
        with changing(folder):
            stored = read_outcome(folder)
            if _identity(stored.result) != _identity(self.result):
                raise LayerprobeError(
                    f"{folder} now holds a different run. Load it again, or save this one elsewhere."
                )
            for addition in self._unsaved:
                stored = addition.added_to(stored)
            self._outcome = write_outcome(_worded(stored), folder)


def _identity(result: Result) -> tuple[object, ...]:
    """What no addition changes."""
    return result.layers, result.method


def _worded(outcome: Outcome) -> Outcome:
    return replace(outcome, result=worded(outcome.result))


def load(folder: str | PathLike) -> Run:
    """Open a RUN folder. It needs neither the model, the data nor the store."""
    path = user_path(folder)
    return Run(read_outcome(path), path)
