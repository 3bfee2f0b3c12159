"""Keeping a finished run in the cache when it cannot be saved where it was meant to go."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from layerprobe.errors import LayerprobeError
from layerprobe.folders import file_name, rescue_folder
from layerprobe.results.outcome import Outcome
from layerprobe.run import replacing
from layerprobe.run.folder import raise_with, with_checksums, write_files
from layerprobe.seeds import stable_hash


def _how_to_restore(kept: Path) -> str:
    return (
        "To put it in a FOLDER of your choice, with its report, run "
        f"`layerprobe report {shlex.quote(str(kept))} --out FOLDER`, or in Python "
        f"`layerprobe.load({str(kept)!r}).save(FOLDER)`."
    )


@contextmanager
def rescuing(
    outcome: Outcome, destination: Path, advise: Callable[[Path], str] = _how_to_restore
) -> Iterator[None]:
    """If the block fails or is interrupted, keep the run in the cache, and say where and how to get it back."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        kept = rescue_folder() / f"{_stem(destination)}-{stable_hash(repr(outcome.result)) % 16**12:012x}"
        try:
            if not kept.exists():  # or else the same save has failed before
                replacing.create(kept, partial(write_files, with_checksums(outcome)))
            outlook = f"The finished run is kept in {kept}. {advise(kept)}"
        except (OSError, LayerprobeError):
            outlook = f"No copy could be kept in {rescue_folder()} either."
        raise_with(outlook, error, "Cannot save the run")


def kept_runs(destination: Path) -> list[Path]:
    """The runs that were meant for this folder and are kept in the cache."""
    return sorted(rescue_folder().glob(f"{_stem(destination)}-*"))


def _stem(destination: Path) -> str:
    return f"rescued-{file_name(destination.name)}"
