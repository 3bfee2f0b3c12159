"""Finding every file that is missing, too large or damaged, before any model runs."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from layerprobe.errors import LayerprobeError, listing
from layerprobe.media.decoders import decoder_of
from layerprobe.media.file import MediaFile
from layerprobe.progress import progress

_THREADS = 4  # each may hold an image of the largest size
_NAMED_FILES = 10


def inspected_files(files: Sequence[MediaFile]) -> list[MediaFile]:
    """The cheapest check runs over all the files first, so that most refusals come at once."""
    decoder_of(files[0].medium)  # a missing package is no fault of any file
    _refuse_faults(files, map(_header_fault, files))
    found = []
    with ThreadPoolExecutor(_THREADS) as threads, progress("Checking files", len(files)) as advance:
        for outcome in threads.map(_inspected_or_fault, files):
            found.append(outcome)
            advance(1)
    _refuse_faults(files, found)
    return [file for file in found if isinstance(file, MediaFile)]


def _header_fault(file: MediaFile) -> LayerprobeError | None:
    if not os.path.isfile(file.path):  # noqa: PTH113 - Path's raises on a name that is too long
        return LayerprobeError(f"{file.path} is missing. Restore it, or correct or remove its row.")
    try:
        decoder_of(file.medium).check_limits(file)
    except LayerprobeError as fault:
        return fault
    return None


def _inspected_or_fault(file: MediaFile) -> MediaFile | LayerprobeError:
    try:
        return decoder_of(file.medium).inspected(file)
    except LayerprobeError as fault:
        return fault


def _refuse_faults(files: Sequence[MediaFile], outcomes: Iterable[object]) -> None:
    pairs = zip(files, outcomes, strict=True)
    faults = {file.path: outcome for file, outcome in pairs if isinstance(outcome, LayerprobeError)}
    if not faults:
        return
    first, *others = faults
    more = f" These cannot be read either: {listing(others, _NAMED_FILES)}." if others else ""
    raise LayerprobeError(faults[first].args[0] + more)
