"""Reading a study.toml into cells, and refusing it whole if any part is wrong."""

import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any

from layerprobe.data.readers.decoding import decode, read_bytes
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.errors import LayerprobeError, suggestion
from layerprobe.folders import file_name
from layerprobe.seeds import stable_hash
from layerprobe.settings.base import Settings
from layerprobe.settings.reuse import EraseSettings, SteerSettings
from layerprobe.settings.sweep import StructureSettings, SweepSettings

_STUDIES: dict[str, type[Settings]] = {"sweep": SweepSettings, "structure": StructureSettings}
_AXES = {"models": "model", "data": "path", "labels": "label", "settings": ""}  # and what a bare string means
_OPTIONS = {name for settings in _STUDIES.values() for name in settings.options()}
_CELL_KEYS = {"name", "study", "erase", "steer", "revisions"}


@dataclass(frozen=True)
class Cell:
    number: int
    name: str
    study: str
    model: str
    data: str
    options: dict[str, Any]
    erase: tuple[dict[str, Any], ...] = ()
    steer: tuple[dict[str, Any], ...] = ()

    @property
    def folder_name(self) -> str:
        """Changes with anything that changes the sweep, so an edited study never shows a stale run."""
        options = {name: value for name, value in self.options.items() if name not in ("device", "memory")}
        identity = json.dumps([self.study, self.model, self.data, options], sort_keys=True)
        about = f"{Path(self.model).name} {Path(self.data).name} {options.get('label', self.study)}"
        return f"{file_name(about, 80)}{stable_hash(identity) % 16**6:06x}"


def read_study(path: Path) -> list[Cell]:
    """Paths in the file are relative to it."""
    try:
        study = tomllib.loads(decode(read_bytes(path), path.name, None, ReadingLog()))
        return _cells(study, path.resolve().parent)
    except (tomllib.TOMLDecodeError, LayerprobeError) as error:
        raise LayerprobeError(f"{path.name}: {error}") from None
    except RecursionError:
        raise LayerprobeError(f"{path.name}: its lists or tables are nested too deeply.") from None


def _cells(study: dict[str, Any], base: Path) -> list[Cell]:
    _check_keys(study, {*_AXES, *_CELL_KEYS, *_OPTIONS} - {"name"}, "at the top level")
    shared = {key: value for key, value in study.items() if key not in _AXES}
    axes = [_entries(study, axis, shorthand) for axis, shorthand in _AXES.items()]
    cells: list[Cell] = []
    for name, merged in _combinations(shared, axes):
        try:
            cell = _cell(len(cells), name, merged, base)
        except LayerprobeError as error:
            raise LayerprobeError(f"in the cell {name}: {error}") from None
        _check_distinct(cell, cells)
        cells.append(cell)
    _check_all_used([shared, *chain.from_iterable(axes)], cells)
    return cells


def _combinations(
    shared: dict[str, Any], axes: list[list[dict[str, Any]]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each cell's name and keys. It is named after its model, and its entry on each axis that has several."""
    for model, *others in product(*axes):
        merged = shared | {key: value for entry in (model, *others) for key, value in entry.items()}
        names = [entry["name"] for entry, axis in zip(others, axes[1:], strict=True) if len(axis) > 1]
        for revision in _as_list(merged.get("revisions") or [merged.get("revision")]):
            if revision is None:
                yield " / ".join([model["name"], *names]), merged
            else:
                yield " / ".join([f"{model['name']}@{revision}", *names]), merged | {"revision": revision}


def _check_distinct(cell: Cell, earlier: list[Cell]) -> None:
    if any(cell.name == other.name for other in earlier):
        raise LayerprobeError(f"two cells are both called {cell.name!r}. Give their entries a name each.")
    if twins := [other.name for other in earlier if other.folder_name == cell.folder_name]:
        raise LayerprobeError(f"the cells {twins[0]!r} and {cell.name!r} are the same sweep. Remove one.")


def _check_all_used(tables: list[dict[str, Any]], cells: list[Cell]) -> None:
    unused = _OPTIONS - {key for cell in cells for key in cell.options}
    unused |= {step for step in ("erase", "steer") if not any(getattr(cell, step) for cell in cells)}
    for table in tables:
        if idle := {key for key in table if key in unused and table[key] is not False}:
            raise LayerprobeError(f"{min(idle)!r} applies to none of the cells. Remove it.")


def _entries(study: dict[str, Any], axis: str, shorthand: str) -> list[dict[str, Any]]:
    given = _as_list(study.get(axis, [] if axis in ("models", "data") else [{}]))
    if not given:
        raise LayerprobeError(f'{axis} needs at least one entry, like {axis} = ["..."].')
    entries = []
    for number, entry in enumerate(given, 1):
        entry = {shorthand: entry} if isinstance(entry, str) and shorthand else entry
        if not isinstance(entry, dict):
            kinds = "a table or a string" if shorthand else "a table"
            raise LayerprobeError(f"entry {number} of {axis} must be {kinds}.")
        _check_keys(entry, {shorthand, *_CELL_KEYS, *_OPTIONS}, f"in entry {number} of {axis}")
        if axis == "models":
            entry = {"model": entry.get("name")} | entry
        if axis in ("models", "data") and not isinstance(entry.get(shorthand), str):
            raise LayerprobeError(f'entry {number} of {axis} needs {shorthand} = "...".')
        described = (
            ", ".join(f"{key}={value}" for key, value in entry.items() if key in _OPTIONS) or "default"
        )
        name = entry.get(shorthand) or entry.get("task") or entry.get("study") or described
        entries.append(
            entry
            | {"name": str(entry.get("name") or (Path(name).name if axis in ("models", "data") else name))}
        )
    return entries


def _cell(number: int, name: str, merged: dict[str, Any], base: Path) -> Cell:
    study = merged.get("study", "sweep")
    if not isinstance(study, str) or study not in _STUDIES:
        raise LayerprobeError(f'study must be "sweep" or "structure", not {study!r}.')
    # A grid may mix both studies, so each takes only the shared options that it has.
    options = {key: value for key, value in merged.items() if key in _STUDIES[study].options()}
    _STUDIES[study].of(options)
    options |= {key: _located(str(options[key]), base) for key in ("dev", "test") if key in options}
    erase, steer = (_steps(merged, key) if study == "sweep" else () for key in ("erase", "steer"))
    for step in erase:
        EraseSettings.of(step)
        if isinstance(step.get("on"), str):
            step["on"] = _located(step["on"], base)
    for step in steer:
        SteerSettings.of({key: value for key, value in step.items() if key != "prompts"})
        if isinstance(step.get("prompts"), str):
            step["prompts"] = _located(step["prompts"], base)
    folder = _located(merged["model"], base)
    model = folder if Path(folder).is_dir() or merged["model"].startswith(".") else merged["model"]
    return Cell(number, name, study, model, _located(merged["path"], base), options, erase, steer)


def _steps(merged: dict[str, Any], key: str) -> tuple[dict[str, Any], ...]:
    steps: list[Any] = [
        {} if step is True else step for step in _as_list(merged.get(key, [])) if step is not False
    ]
    if not all(isinstance(step, dict) for step in steps):
        raise LayerprobeError(f"{key} must be true, false, or a table of options.")
    return tuple(dict(step) for step in steps)


def _located(source: str, base: Path) -> str:
    return (
        source if source.startswith(("ud:", "sample:")) else str((base / Path(source).expanduser()).resolve())
    )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check_keys(table: dict[str, Any], known: set[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise LayerprobeError(f"unknown key {key!r} {where}.{suggestion(key, known)}")
