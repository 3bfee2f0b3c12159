"""Finding every file that is missing, too large or damaged, before any model runs."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from layerprobe.errors import LayerprobeError, listing
from layerprobe.media.decoders import decoder_of
from layerprobe.media.file import MediaFile
from layerprobe.progress import progress

_THREADS = 4  # each may hold an image of the largest size
_NAMED_FILES = 10
_SMALLER_DEPTHS = (8, 10, 12, 14)  # bits that are commonly stored in 16 without being scaled
_NEARLY_ALL = 0.9  # a few files may have a stuck pixel


def inspected_files(files: Sequence[MediaFile], white: float | None = None) -> list[MediaFile]:
    """The cheapest check runs over all the files first, so that most refusals come at once."""
    decoder_of(files[0].medium)  # a missing package is no fault of any file
    _refuse_faults(files, map(_header_fault, files))
    files = [replace(file, white=white) for file in files]
    found = []
    with ThreadPoolExecutor(_THREADS) as threads, progress("Checking files", len(files)) as advance:
        for outcome in threads.map(_inspected_or_fault, files):
            found.append(outcome)
            advance(1)
    _refuse_faults(files, found)
    inspected = [file for file in found if isinstance(file, MediaFile)]
    _refuse_unknown_depth(inspected)
    return inspected


def _refuse_unknown_depth(files: Sequence[MediaFile]) -> None:
    """Dark images cannot be told from those of fewer bits.

    Nor can they be scaled by their own brightest level: new images would then be scaled differently.
    """
    lit = sorted((file.brightest, file.path) for file in files if file.brightest)
    if not lit:
        return
    brightest, path = lit[int(_NEARLY_ALL * len(lit))]
    if bits := next((bits for bits in _SMALLER_DEPTHS if brightest < 2**bits), None):
        raise LayerprobeError(
            f"{path} has room for 65,535 levels, but its brightest is {brightest:,.0f}, so it would be nearly "
            f"black. Say which level is white: `--white-level {2**bits - 1}` if the images have {bits} bits, or "
            "`--white-level 65535` if they are dark."
        )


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
