"""Disks that refuse writes, even from root, and the states that a kill would leave on one."""

import errno
import os
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.utime", "shutil.rmtree"}
_OPERATIONS = {
    "open",
    "write",
    "close",
    "__exit__",
    "mkdir",
    "rename",
    "replace",
    "unlink",
    "remove",
    "rmdir",
}
_refused: dict[str, int] = {}


def _refuse(event, arguments):
    if not _refused or not (
        event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    ):
        return
    for path in arguments[: 2 if event == "os.rename" else 1]:
        for folder, code in _refused.items():
            if not isinstance(path, int) and os.fsdecode(path).startswith(folder):
                raise OSError(code, os.strerror(code), path)


@cache
def _install():
    sys.addaudithook(_refuse)  # for good: Python cannot remove one


@contextmanager
def unwritable(folder, code=errno.EROFS):
    """Every change below `folder` fails with this error number."""
    _install()
    _refused[f"{folder}{os.sep}"] = code
    try:
        yield
    finally:
        del _refused[f"{folder}{os.sep}"]


def contents(folder):
    """Each file's bytes, and None for each folder."""
    paths = sorted(Path(folder).rglob("*"))
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None for path in paths
    }


def restore(state, folder):
    folder.mkdir()
    for name, content in state.items():
        (folder / name).mkdir() if content is None else (folder / name).write_bytes(content)
    return folder


def states_during(work, folder):
    """What `folder` holds after each file operation of `work`, which is what a kill there would leave."""
    states = [contents(folder)]

    def look(_, event, function):
        is_on_files = event == "c_return" and not isinstance(getattr(function, "__self__", None), str)
        if is_on_files and function.__name__ in _OPERATIONS and (now := contents(folder)) != states[-1]:
            states.append(now)

    sys.setprofile(look)
    try:
        work()
    finally:
        sys.setprofile(None)
    return states
