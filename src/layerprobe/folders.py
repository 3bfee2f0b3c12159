"""Where the cache lives, and writes that either finish or leave nothing behind."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from layerprobe.errors import LayerprobeError

PARTIAL_SUFFIX = ".partial"


def cache_folder() -> Path:
    """The root of stored states and downloads."""
    chosen = os.environ.get("LAYERPROBE_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("layerprobe")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block finishes."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def size_text(size: float) -> str:
    """Bytes in the decimal units that sizes are given in."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"


def check_new_file(path: Path, overwrite: bool) -> None:
    """Refuse an output file that would replace something, before the work that fills it."""
    if path.is_dir():
        raise LayerprobeError(f"{path} is a folder. Name a file.")
    if path.exists() and not overwrite:
        raise LayerprobeError(
            f"{path} already exists. Add --overwrite to replace it, or choose another name."
        )


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """`atomic_file` for a place that the user named: makes its folder, and words any failure."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as scratch:
            yield scratch
    except OSError as error:
        raise LayerprobeError(f"Cannot write {path}: {error.strerror or error}.") from error


def file_name(label: str, longest: int = 30) -> str:
    """Safe on every file system. The hash keeps apart labels that differ in case or punctuation."""
    tag = hashlib.blake2b(label.encode(errors="replace"), digest_size=2).hexdigest()
    return f"{re.sub('[^0-9A-Za-z]+', '_', label)[:longest]}_{tag}"
