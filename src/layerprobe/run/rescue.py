"""Keeping a finished run somewhere else when it cannot be saved where it was meant to go."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from layerprobe.errors import LayerprobeError
from layerprobe.folders import file_name, rescue_folder
from layerprobe.results.outcome import Outcome
from layerprobe.run import replacing
from layerprobe.run.folder import with_checksums, write_files
from layerprobe.seeds import stable_hash


class SaveError(LayerprobeError):
    """A save failed, and the finished run is in `kept` instead."""

    kept: Path
    cause: str


def keep_and_raise(outcome: Outcome, destination: Path, error: Exception) -> NoReturn:
    """Raise the save's error again, with where the run now is and how to get it back."""
    is_worded = isinstance(error, LayerprobeError)
    cause = error.args[0] if is_worded else f"Cannot save the run ({type(error).__name__}: {error})."
    kept = _keep(with_checksums(outcome), destination)
    if kept is None:
        places = ", ".join(map(str, _places(destination)))
        raise LayerprobeError(f"{cause} No copy could be kept in {places} either.") from error
    failure = SaveError(
        f"{cause} The finished run is kept in {kept}. To put it in a FOLDER of your choice, with its report, run "
        f"`layerprobe report {shlex.quote(str(kept))} --out FOLDER`, or in Python "
        f"`layerprobe.load({str(kept)!r}).save(FOLDER)`."
    )
    failure.kept, failure.cause = kept, cause
    raise failure from error


def kept_runs(destination: Path) -> Iterator[Path]:
    """The runs that were meant for this folder and are kept elsewhere."""
    for place in _places(destination):
        with suppress(OSError):
            yield from sorted(place.glob(f"{_stem(destination)}-*"))


def _keep(outcome: Outcome, destination: Path) -> Path | None:
    """Without the report, which is most of the size and may be what failed."""
    name = f"{_stem(destination)}-{stable_hash(repr(outcome.result)) % 16**12:012x}"
    for place in _places(destination):
        with suppress(OSError):
            if not (place / name).exists():  # or else the same save has failed before
                replacing.create(place / name, partial(write_files, outcome))
            return place / name
    return None


def _stem(destination: Path) -> str:
    return f"rescued-{file_name(destination.name)}"


def _places(destination: Path) -> list[Path]:
    """On as many different disks as we know of, with the one that a restart may empty last."""
    places = [rescue_folder(), destination.parent]
    for find in (Path.cwd, tempfile.gettempdir):
        with suppress(OSError):
            places.append(Path(find()))
    return list(dict.fromkeys(places))
