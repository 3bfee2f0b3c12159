"""Where the cache lives, and writes that either finish or leave nothing behind."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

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
