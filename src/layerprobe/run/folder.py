"""Reading and writing RUN folders. A failed write leaves the folder as it was."""

import json
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import xxhash
from filelock import FileLock

from layerprobe.errors import LayerprobeError
from layerprobe.folders import PARTIAL_SUFFIX, cache_folder
from layerprobe.report.figures import FIGURES
from layerprobe.report.page import write_report
from layerprobe.report.spreadsheet import read_csv, write_csv
from layerprobe.results.outcome import Outcome, Table
from layerprobe.results.result import read_result

RESULTS = "results.json"
PREDICTIONS = "predictions.csv"
_SAVED_OBJECT = re.compile(r"(probes|erasers|directions|generations)/\w[\w.-]*")


def is_run(folder: Path) -> bool:
    """Other tools write a results.json too, so its content decides."""
    try:
        stored = json.loads((folder / RESULTS).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return False
    return isinstance(stored, dict) and {"format_version", "verdict", "layers"} <= set(stored)


def check_destination(folder: Path, overwrite: bool) -> None:
    """Called before the slow work, and again before writing."""
    if is_run(folder):
        if not overwrite:
            raise LayerprobeError(
                f"{folder} already holds a run. Add --overwrite to replace it, or choose another."
            )
    elif folder.exists() and (not folder.is_dir() or any(not _is_litter(path) for path in folder.iterdir())):
        raise LayerprobeError(
            f"{folder} exists and is not a run, so it is never replaced. Choose a new folder."
        )
    with _staging(next(parent for parent in (folder, *folder.absolute().parents) if parent.exists()), folder):
        pass


def read_outcome(folder: Path) -> Outcome:
    if not (folder / RESULTS).is_file():
        raise LayerprobeError(
            f"{folder} is not a run: it has no {RESULTS}. Give the folder that --out named."
        )
    result = read_result(folder / RESULTS)
    files = {}
    for name, checksum in result.files.items():
        if name == PREDICTIONS:  # checked only where it matters, since a spreadsheet may save it again
            continue
        path = folder / name
        if not (_SAVED_OBJECT.fullmatch(name) and path.is_file()):
            raise LayerprobeError(f"{path} is missing from the run. Copy the whole folder, or sweep again.")
        files[name] = path.read_bytes()
        if name.endswith(".safetensors") and _checksum(files[name]) != checksum:
            raise LayerprobeError(
                f"{path} is damaged, or belongs to another run. Restore it, or sweep again."
            )
    return Outcome(result, read_csv(folder / PREDICTIONS), files)


def write_outcome(outcome: Outcome, folder: Path) -> Outcome:
    """Render everything aside, then move it in with results.json last. Files of the user's own stay."""
    checksums = {name: _checksum(content) for name, content in sorted(outcome.files.items())}
    checksums[PREDICTIONS] = outcome.result.files.get(PREDICTIONS) or table_checksum(outcome.predictions)
    result = outcome.result.model_copy(update={"files": checksums})
    is_new = not folder.exists()
    with _staging(folder.parent if is_new else folder, folder) as staging:
        for name, content in outcome.files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(content)
        write_csv(staging / PREDICTIONS, *outcome.predictions)
        write_report(result, staging)
        (staging / RESULTS).write_text(result.model_dump_json(indent=1), encoding="utf-8")
        if is_new:
            staging.rename(folder)
        else:
            _move_into(staging, folder)
    return replace(outcome, result=result)


def _move_into(staging: Path, folder: Path) -> None:
    stale = _owned_files(folder)
    for path in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path.name == RESULTS):
        destination = folder / path.relative_to(staging)
        destination.parent.mkdir(exist_ok=True)
        path.replace(destination)
        stale.discard(destination)
    for path in stale:
        path.unlink(missing_ok=True)


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Lets two commands add to one run without losing either's work."""
    locks = cache_folder() / "locks"
    with ExitStack() as held:
        with suppress(OSError):  # an unwritable cache is no reason to lose a finished result
            locks.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(locks / f"{_checksum(bytes(folder.resolve()))}.lock"))
        yield


def table_checksum(table: Table) -> str:
    """Of the cells, so that other line ends or quoting do not matter."""
    return _checksum(json.dumps([list(map(str, row)) for row in table[1]]).encode())


def _checksum(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def _is_litter(path: Path) -> bool:
    return path.name == ".DS_Store" or (path.name.startswith(".run.") and path.suffix == PARTIAL_SUFFIX)


def _owned_files(folder: Path) -> set[Path]:
    if not is_run(folder):
        return set()
    listed = json.loads((folder / RESULTS).read_text(encoding="utf-8-sig")).get("files", ())
    figures = [f"figures/{name}.{kind}" for name in FIGURES for kind in ("png", "svg", "pdf")]
    return {folder / name for name in [*filter(_SAVED_OBJECT.fullmatch, listed), *figures]}


@contextmanager
def _staging(parent: Path, folder: Path) -> Iterator[Path]:
    staging = parent / f".run.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
    try:
        staging.mkdir(parents=True)
        yield staging
    except OSError as error:
        raise LayerprobeError(f"Cannot write the run to {folder}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
