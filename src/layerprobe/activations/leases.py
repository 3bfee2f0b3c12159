"""Files that say a store entry is in use.

On its own machine a lease is a lock, which ends with its process. Some shared file systems, such as Lustre with
`localflock`, show a lock to no other machine. So its holder also keeps touching the file, and others go by its age.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from layerprobe.folders import file_name

_SECONDS_BETWEEN_TOUCHES = 60.0
_SECONDS_UNTIL_ABANDONED = 3600.0  # room for clocks that disagree, and for a process that stalls


def take(folder: Path) -> Callable[[], None]:
    """Lease the folder, and return the function that ends the lease."""
    path = folder / f"{uuid.uuid4().hex}.{_this_machine()}.lease"
    lock = FileLock(path, thread_local=False)
    lock.acquire()
    running = threading.Lock()  # not an Event, whose `set` can deadlock when the garbage collector calls it
    running.acquire()

    def keep_fresh() -> None:
        while not running.acquire(timeout=_SECONDS_BETWEEN_TOUCHES):
            with suppress(OSError):
                os.utime(path)

    def end() -> None:
        running.release()
        lock.release()
        with suppress(OSError):
            path.unlink()

    threading.Thread(target=keep_fresh, name="layerprobe-lease", daemon=True).start()
    return end


def is_leased(folder: Path) -> bool:
    return any(map(_is_held, folder.glob("*.lease")))


def _is_held(lease: Path) -> bool:
    machine = Path(lease.stem).suffix.removeprefix(".")  # empty where an earlier release took the lease
    if machine not in ("", _this_machine()) and _is_fresh(lease):
        return True
    if not lease.exists():  # trying its lock would make it again
        return False
    try:
        with FileLock(lease, blocking=False):
            return False
    except Timeout:
        return True
    except OSError:  # a read-only store, or another user's file
        return _is_fresh(lease)


def _is_fresh(lease: Path) -> bool:
    try:
        return time.time() - lease.stat().st_mtime < _SECONDS_UNTIL_ABANDONED
    except FileNotFoundError:
        return False


def _this_machine() -> str:
    return file_name(socket.gethostname())
