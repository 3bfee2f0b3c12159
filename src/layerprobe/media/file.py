"""An image, a clip or a plain tensor, as data hands it to a model."""

import base64
import io
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import PurePath
from types import ModuleType
from typing import Any, Literal

import numpy as np

from layerprobe.errors import LayerprobeError, listing
from layerprobe.progress import progress

Medium = Literal["image", "clip", "input"]

SUFFIXES: dict[str, Medium] = {
    **dict.fromkeys((".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"), "image"),
    **dict.fromkeys((".tif", ".tiff", ".ppm", ".pgm", ".pbm"), "image"),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au", ".sph"), "clip"),
}

_MODULES: dict[Medium, tuple[str, str]] = {"image": ("images", "images"), "clip": ("sounds", "audio")}

_THREADS = 4  # each may hold an image of the largest size
_NAMED_FILES = 10
_SMALLER_DEPTHS = (8, 10, 12, 14)  # bits that are commonly stored in 16 without being scaled
_NEARLY_ALL = 0.9  # a few files may have a stuck pixel


@dataclass(frozen=True, slots=True)
class MediaFile:
    """The fields after `white` are known once it has been decoded."""

    path: str
    medium: Medium
    white: float | None = None  # the level that is white in an image of over 8 bits, if the user gave it
    digest: str = ""  # of its pixels or samples, so that a copy in another format or with other tags is equal
    samples: int = 0  # of a clip, in each channel
    rate: int = 0  # of a clip, in samples a second
    brightest: float | None = None  # of an image whose white was assumed to be that of 16 bits
    raw_features: bytes = field(
        default=b"", repr=False
    )  # for the baseline: small pixels, or log-mel energies
    values: Any = field(default=None, repr=False, compare=False)  # the array of an input, which is no file

    @property
    def is_ids(self) -> bool:
        """Whether it is a sequence of integers, such as tokens or moves."""
        return self.medium == "input" and self.values.ndim == 1 and self.values.dtype.kind == "i"

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def samples_at(self, rate: int) -> int:
        """Its length once it is resampled."""
        return -(-self.samples * rate // self.rate)

    def require_digest(self, digest: str) -> None:
        """Stored states go by the digest, so other content must never take its place."""
        if digest != self.digest:
            raise LayerprobeError(f"{self.path} has changed since it was read. Run the command again.")


def medium_of(name: str) -> Medium | None:
    """What a file's suffix says that it holds."""
    return SUFFIXES.get(PurePath(name).suffix.lower())


def decoder_of(medium: Medium) -> ModuleType:
    """It has `check_limits`, `inspected`, `raw_features` and `thumbnail`, and is imported only when needed."""
    module, extra = _MODULES[medium]
    try:
        return import_module(f"layerprobe.media.{module}")
    except (ImportError, OSError) as error:  # the second where soundfile finds no libsndfile
        raise LayerprobeError(f"Cannot read {medium}s ({error}). Install layerprobe[{extra}].") from error


def raw_features(files: Sequence[MediaFile]) -> np.ndarray:
    """Float32 [files, features]: the pixels of a small copy, or log-mel energies."""
    decoder = decoder_of(files[0].medium)
    return np.stack([decoder.raw_features(file) for file in files], dtype=np.float32)


def thumbnail(file: MediaFile) -> str:
    """A small JPEG, in base64."""
    content = io.BytesIO()
    decoder_of(file.medium).thumbnail(file).save(content, "JPEG", quality=85)
    return base64.b64encode(content.getvalue()).decode()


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
