"""The on-disk store: one folder for each entry, shared safely between processes. Needs no torch."""

import json
import os
import shutil
import socket
import sys
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import SoftFileLease, Timeout

from layerprobe.errors import LayerprobeError
from layerprobe.folders import atomic_file, cache_folder, file_lock, proof_folder, size_text, writing_to
from layerprobe.progress import log
from layerprobe.settings.base import parse_size

_DEFAULT_LIMIT = "50GB"
_ABOUT = "about.json"
_SCRATCH = "0" * 12  # how the key of a scratch entry begins
_LEASE = ".lease"
_SECONDS_BETWEEN_TOUCHES = 60.0
_SECONDS_UNTIL_ABANDONED = 3600.0  # room for clocks that disagree, and for a process that stalls


@dataclass(frozen=True)
class EntryInfo:
    key: str
    model: str
    data: str
    bytes: int
    last_used: float
    in_use: bool


class Lease:
    """Keeps an entry from being evicted until it is ended or garbage, or its process dies by any means."""

    def __init__(self, key: str, model: str, data: str) -> None:
        self.folder = store_folder() / key
        with _changing_store():
            self.folder.mkdir(exist_ok=True)
            marker = _marker(self.folder / f"{uuid.uuid4().hex}{_LEASE}")
            marker.acquire()
            self.end = weakref.finalize(self, _release, marker)
            with atomic_file(self.folder / _ABOUT) as scratch:  # its time is the time of last use
                scratch.write_text(json.dumps({"model": model, "data": data}))

    def discard(self) -> None:
        """End the lease, and remove the entry unless another process is using it."""
        self.end()
        with suppress(OSError), _store_lock():
            _remove_if_idle(self.folder.name)


def scratch_entry(model: str, data: str) -> Lease:
    """An entry that only this process will ever read. Those that killed processes left behind are removed."""
    with _changing_store():
        for entry in _entries():
            if entry.key.startswith(_SCRATCH):
                _remove_if_idle(entry.key)
    return Lease(_SCRATCH + uuid.uuid4().hex[len(_SCRATCH) :], model, data)


def store_folder() -> Path:
    return cache_folder() / "states"


def size_limit() -> int:
    try:
        return parse_size(os.environ.get("LAYERPROBE_CACHE_LIMIT") or _DEFAULT_LIMIT)
    except ValueError as error:
        raise LayerprobeError(f"LAYERPROBE_CACHE_LIMIT is not a size: {error}.") from None


def list_entries() -> list[EntryInfo]:
    """Least recently used first. Changes nothing, so it works on a read-only store."""
    return [entry for entry in _entries() if entry.in_use or entry.bytes]


def clear() -> tuple[list[EntryInfo], list[EntryInfo]]:
    """Remove every entry that is not in use, and every proof. Returns the entries removed and those kept."""
    for proof in proof_folder().glob("[0-9a-f]" * 32):
        with suppress(OSError):
            proof.unlink()
    with writing_to(store_folder()), _store_lock():
        entries = _entries()
        removed = [entry for entry in entries if _remove_if_idle(entry.key)]
    return removed, [entry for entry in entries if entry not in removed]


def possible_room() -> int:
    """The bytes that one job's states could take, were everything else evicted. Changes nothing."""
    try:
        return min(size_limit(), _free_disk() + sum(entry.bytes for entry in _entries()))
    except OSError as error:
        raise write_failure(error) from error


def make_room(needed: int, *, is_scratch: bool = False) -> None:
    """Evict idle entries, oldest first, until `needed` more bytes fit; refuse first if they never could.

    Scratch files are not kept, so only the disk limits them.
    """
    limit = sys.maxsize if is_scratch else size_limit()
    with _changing_store():
        entries = _entries()
        idle = [entry for entry in entries if not entry.in_use]
        reclaimable = sum(entry.bytes for entry in idle)
        under_limit = limit - sum(entry.bytes for entry in entries)
        on_disk = _free_disk()
        room = min(under_limit, on_disk)
        if needed > room + reclaimable:
            cause = (
                f"the store's limit of {size_text(limit)} (LAYERPROBE_CACHE_LIMIT) leaves"
                if under_limit < on_disk
                else f"the disk that holds {store_folder()} has room for"
            )
            fewer = "" if is_scratch else " Or ask for fewer `--layers`."
            raise LayerprobeError(
                f"The states need {size_text(needed)}, but {cause} {size_text(max(0, room + reclaimable))}. "
                "Give less data, or move the store with LAYERPROBE_CACHE. "
                f"Or use `--limit`. Or halve them with `--store-dtype float16`.{fewer}"
            )
        for entry in idle:
            if needed <= room:
                break
            if _remove_if_idle(entry.key):
                size = size_text(entry.bytes)
                log.info("Evicting %s of stored states: %s on %s.", size, entry.model, entry.data)
                room += entry.bytes


def write_failure(error: OSError) -> LayerprobeError:
    return LayerprobeError(
        f"Cannot write to the store at {store_folder()}: {error.strerror or error}. Free some space or set "
        "LAYERPROBE_CACHE, then run the same command: it resumes from what is finished."
    )


def _free_disk() -> int:
    nearest = next(folder for folder in (store_folder(), *store_folder().parents) if folder.is_dir())
    return shutil.disk_usage(nearest).free


def _store_lock() -> AbstractContextManager[None]:
    store_folder().mkdir(parents=True, exist_ok=True)
    return file_lock(store_folder() / "store.lock")


@contextmanager
def _changing_store() -> Iterator[None]:
    try:
        with _store_lock():
            yield
    except OSError as error:
        raise write_failure(error) from error


def _remove_if_idle(key: str) -> bool:
    """Asks again, since a machine that does not see our lock may have taken a lease meanwhile."""
    folder = store_folder() / key
    if _is_leased(folder):
        return False
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)
    return True


def _marker(path: Path) -> SoftFileLease:
    """A file that names its process and is kept fresh, so it needs no lock that reaches other machines."""
    return SoftFileLease(
        path,
        lease_duration=_SECONDS_UNTIL_ABANDONED,
        heartbeat_interval=_SECONDS_BETWEEN_TOUCHES,
        thread_local=False,
        blocking=False,
    )


def _release(marker: SoftFileLease) -> None:
    with suppress(OSError):
        marker.release()


def _is_leased(folder: Path) -> bool:
    return any(map(_is_held, folder.glob(f"*{_LEASE}")))


def _is_held(path: Path) -> bool:
    marker = _marker(path)
    with suppress(Timeout, OSError), marker:  # it can be taken only from a process that died on this machine
        return False
    if (owner := marker.owner) and owner.hostname == socket.gethostname():
        return True
    try:  # filelock would have us watch another machine's marker for the whole hour
        return time.time() - path.stat().st_mtime < _SECONDS_UNTIL_ABANDONED
    except FileNotFoundError:
        return False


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
    files = [path for path in folder.glob("*") if path.name != _ABOUT and path.suffix != _LEASE]
    size = sum(map(_size_if_still_there, files))
    return EntryInfo(folder.name, model, data, size, last_used, _is_leased(folder))


def _size_if_still_there(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
