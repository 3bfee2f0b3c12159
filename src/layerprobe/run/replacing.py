"""Replacing a folder's files so that a kill at any moment leaves all the old ones or all the new ones.

The new files are written to a scratch folder. One rename, to `.run.incoming`, makes them the current ones, and they are
then moved into place. Readers look in `.run.incoming` first, and whoever next takes the lock finishes the move.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from layerprobe.errors import LayerprobeError
from layerprobe.folders import PARTIAL_SUFFIX, file_lock, file_name, scratch_name

RESULTS = "results.json"  # lists the other files, so it is moved last
_LOCK = ".run.lock"
_INCOMING = ".run.incoming"
_OBSOLETE = ".obsolete"  # within the incoming folder: the old files that no new one replaces
_WITHIN_FOLDER = re.compile(r"(\w+/)?\w[\w.-]*")

Fill = Callable[[Path], object]  # writes the new files into an empty folder
Content = TypeVar("Content")


def create(folder: Path, fill: Fill) -> None:
    """Make a folder that appears whole or not at all."""
    stem = f"run.{file_name(folder.name)}"
    with _scratch_folder(folder.parent, stem) as scratch:
        fill(scratch)
        _flush(scratch)
        scratch.rename(folder)
    _remove_scratch_folders(folder.parent, stem)  # their writers were killed, or have now lost the race


def replace_files(folder: Path, fill: Fill, old_files: Iterable[str]) -> None:
    """Put new files in the place of `old_files`, and touch no others. The caller holds the lock."""
    with _scratch_folder(folder, "run.next") as scratch:
        fill(scratch)
        obsolete = sorted(name for name in old_files if not (scratch / name).exists())
        (scratch / _OBSOLETE).write_text(json.dumps(obsolete))
        _flush(scratch)
        scratch.rename(folder / _INCOMING)
    _finish_move(folder)


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """The sole right to change an existing folder, with whatever a killed writer left put in order."""
    with file_lock(folder / _LOCK, wait=wait):
        _finish_move(folder)
        _remove_scratch_folders(folder, "run.next")
        yield


def current(folder: Path, name: str) -> Path:
    """Where the current version of a file is."""
    incoming = folder / _INCOMING / name
    return incoming if incoming.exists() else folder / name


def read_whole(folder: Path, read: Callable[[Path], Content]) -> Content:
    """`read(folder)`, again if a writer got in between. Works without the right to write."""
    # Someone else's folder could hold links that lead the move to files outside it.
    if (folder / _INCOMING).is_dir() and not any(path.is_symlink() for path in folder.rglob("*")):
        with suppress(OSError), locked(folder, wait=False):
            pass
    while True:
        before = _version(folder)
        try:
            content = read(folder)
        except (LayerprobeError, OSError):
            if _version(folder) == before:
                raise
        else:
            if _version(folder) == before:
                return content


def is_bookkeeping(path: Path) -> bool:
    """Whether it is our lock or scratch work, which leaves a folder as good as empty."""
    return path.name == _LOCK or (path.name.startswith(".run.") and path.suffix == PARTIAL_SUFFIX)


def _finish_move(folder: Path) -> None:
    """Each step can be done again, so a kill here only leaves the rest to the next process."""
    incoming = folder / _INCOMING
    if not incoming.is_dir():
        return
    for name in _obsolete_files(incoming):
        (folder / name).unlink(missing_ok=True)
    (incoming / _OBSOLETE).unlink(missing_ok=True)
    for path in sorted(_files_in(incoming), key=lambda path: path.name == RESULTS):
        destination = folder / path.relative_to(incoming)
        destination.parent.mkdir(exist_ok=True)
        path.replace(destination)
    shutil.rmtree(incoming)


def _obsolete_files(incoming: Path) -> list[str]:
    try:
        return list(filter(_WITHIN_FOLDER.fullmatch, json.loads((incoming / _OBSOLETE).read_text())))
    except (FileNotFoundError, ValueError, TypeError):
        return []


def _version(folder: Path) -> tuple[object, ...]:
    """Changes whenever a writer makes new files current, or moves one."""
    while True:
        with suppress(FileNotFoundError):  # moved while we looked
            results = [path for path in (folder / _INCOMING / RESULTS, folder / RESULTS) if path.is_file()]
            return [path.read_bytes() for path in results], _files_in(folder / _INCOMING)


def _files_in(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.rglob("*")))


def _flush(folder: Path) -> None:
    """Or a power cut could keep the rename and lose the content. A full network disk also shows only here."""
    for path in _files_in(folder):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def _scratch_folder(parent: Path, stem: str) -> Iterator[Path]:
    scratch = parent / scratch_name(stem)
    try:
        scratch.mkdir(parents=True)
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_scratch_folders(parent: Path, stem: str) -> None:
    for scratch in parent.glob(f".{stem}.*{PARTIAL_SUFFIX}"):
        shutil.rmtree(scratch, ignore_errors=True)
