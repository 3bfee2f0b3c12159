"""The on-disk store: one folder for each entry, shared safely between processes. Needs no torch."""

import json
import os
import shutil
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from layerprobe.errors import LayerprobeError
from layerprobe.folders import atomic_file, cache_folder, size_text
from layerprobe.progress import log
from layerprobe.settings.base import parse_size

_DEFAULT_LIMIT = "50GB"
_ABOUT = "about.json"


@dataclass(frozen=True)
class EntryInfo:
    key: str
    model: str
    data: str
    bytes: int
    last_used: float
    in_use: bool


class Lease:
    """Keeps an entry from being evicted until it is garbage, or its process dies by any means."""

    def __init__(self, key: str, model: str, data: str) -> None:
        self.folder = store_folder() / key
        try:
            with _store_lock():
                self.folder.mkdir(exist_ok=True)
                lock = FileLock(self.folder / f"{uuid.uuid4().hex}.lease", thread_local=False)
                lock.acquire()
                with atomic_file(self.folder / _ABOUT) as scratch:  # its time is the time of last use
                    scratch.write_text(json.dumps({"model": model, "data": data}))
        except OSError as error:
            raise write_failure(error) from error
        weakref.finalize(self, _release, lock)


def store_folder() -> Path:
    return cache_folder() / "states"


def size_limit() -> int:
    try:
        return parse_size(os.environ.get("LAYERPROBE_CACHE_LIMIT") or _DEFAULT_LIMIT)
    except ValueError as error:
        raise LayerprobeError(f"LAYERPROBE_CACHE_LIMIT is not a size: {error}.") from None


def list_entries() -> list[EntryInfo]:
    """Least recently used first."""
    with _store_lock():
        return [entry for entry in _entries() if entry.in_use or entry.bytes]


def clear() -> tuple[list[EntryInfo], list[EntryInfo]]:
    """Remove every entry that is not in use. Returns those removed and those kept."""
    with _store_lock():
        entries = _entries()
        idle = [entry for entry in entries if not entry.in_use]
        for entry in idle:
            shutil.rmtree(store_folder() / entry.key)
    return idle, [entry for entry in entries if entry.in_use]


def make_room(needed: int) -> None:
    """Evict idle entries, oldest first, until `needed` more bytes fit; refuse first if they never could."""
    limit = size_limit()
    with _store_lock():
        entries = _entries()
        idle = [entry for entry in entries if not entry.in_use]
        reclaimable = sum(entry.bytes for entry in idle)
        under_limit = limit - sum(entry.bytes for entry in entries)
        on_disk = shutil.disk_usage(store_folder()).free
        room = min(under_limit, on_disk)
        if needed > room + reclaimable:
            cause = (
                f"the store's limit of {size_text(limit)} (LAYERPROBE_CACHE_LIMIT) leaves"
                if under_limit < on_disk
                else f"the disk that holds {store_folder()} has room for"
            )
            raise LayerprobeError(
                f"The states need {size_text(needed)}, but {cause} {size_text(max(0, room + reclaimable))}. "
                "Use fewer --layers, --limit or --store-dtype float16, or move the store with LAYERPROBE_CACHE."
            )
        for entry in idle:
            if needed <= room:
                break
            log.info(
                "Evicting %s of stored states: %s on %s.", size_text(entry.bytes), entry.model, entry.data
            )
            shutil.rmtree(store_folder() / entry.key)
            room += entry.bytes


def write_failure(error: OSError) -> LayerprobeError:
    return LayerprobeError(
        f"Cannot write to the store at {store_folder()}: {error.strerror or error}. Free some space or set "
        "LAYERPROBE_CACHE, then run the same command: it resumes from what is finished."
    )


def _store_lock() -> FileLock:
    try:
        store_folder().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_failure(error) from error
    return FileLock(store_folder() / "store.lock")


def _release(lock: FileLock) -> None:
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)


def _entries() -> list[EntryInfo]:
    # Only folders named like our keys are ever listed, and so ever removed.
    folders = [folder for folder in store_folder().glob("[0-9a-f]" * 32) if folder.is_dir()]
    return sorted(map(_describe, folders), key=lambda entry: entry.last_used)


def _describe(folder: Path) -> EntryInfo:
    try:
        about = json.loads((folder / _ABOUT).read_text())
        model, data, last_used = about["model"], about["data"], (folder / _ABOUT).stat().st_mtime
    except (OSError, ValueError, KeyError, TypeError):
        model, data, last_used = "unknown", "unknown", 0.0
    size = sum(_size_if_still_there(path) for path in folder.iterdir() if path.name != _ABOUT)
    return EntryInfo(folder.name, model, data, size, last_used, any(map(_is_held, folder.glob("*.lease"))))


def _size_if_still_there(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _is_held(lease: Path) -> bool:
    try:
        FileLock(lease).acquire(blocking=False).lock.release()
    except Timeout:
        return True
    lease.unlink(missing_ok=True)
    return False
