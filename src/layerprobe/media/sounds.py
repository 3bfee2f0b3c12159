"""Sound files as mono samples at a model's rate."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import soundfile
import xxhash
from PIL import Image

from layerprobe.errors import LayerprobeError
from layerprobe.media import spectrum
from layerprobe.media.file import MediaFile

MOST_SECONDS = 60
RATES = range(1_000, 384_001)
MOST_CHANNELS = 16
STRETCHES = 8

_THUMBNAIL_SIZE = (144, 96)
# libsndfile reads a file that was cut short as far as it goes, and only its log tells.
_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNKNOWN_LENGTH = 0x7F000000  # a program that writes to a pipe states a size above this


def check_limits(file: MediaFile) -> None:
    """Reads the header alone."""
    with _opened(file.path):
        pass


def inspected(file: MediaFile) -> MediaFile:
    """Decode all of it, which is the only way to find damage."""
    mono, rate = _decoded(file.path)
    features = _summary(spectrum.log_mel(_resampled(mono, rate, spectrum.RATE)))
    return replace(
        file, digest=_digest(mono, rate), samples=len(mono), rate=rate, raw_features=features.tobytes()
    )


def raw_features(file: MediaFile) -> np.ndarray:
    """[(STRETCHES + 1) * bands] each log-mel band's mean in equal stretches of the clip, and its spread."""
    return np.frombuffer(file.raw_features, dtype=np.float32)


def samples(file: MediaFile, rate: int) -> np.ndarray:
    """Float32 [file.samples_at(rate)], the mean of its channels."""
    mono, own_rate = _decoded(file.path)
    file.require_digest(_digest(mono, own_rate))
    return _resampled(mono, own_rate, rate)


def thumbnail(file: MediaFile) -> Image.Image:
    """A spectrogram: time runs to the right, pitch upward, and darker is louder."""
    energies = spectrum.log_mel(samples(file, spectrum.RATE)).T[::-1]
    shades = 255 * (1 - ((energies - energies.min()) / (np.ptp(energies) or 1)) ** 2)
    return Image.fromarray(shades.astype(np.uint8)).resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR)


@contextmanager
def _opened(path: str) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(path if os.name == "nt" else os.fsencode(path)) as sound:
            _check_header(sound, path)
            yield sound
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise LayerprobeError(
            f"{path} is damaged, or is not a sound file ({cause}). Replace or remove it."
        ) from None


def _check_header(sound: soundfile.SoundFile, path: str) -> None:
    if sound.samplerate not in RATES or sound.channels > MOST_CHANNELS:
        raise LayerprobeError(
            f"{path} has {sound.channels:,} channels at {sound.samplerate:,} Hz, and the limits are "
            f"{MOST_CHANNELS} channels and {RATES[0]:,} to {RATES[-1]:,} Hz. Convert it."
        )
    if (seconds := sound.frames / sound.samplerate) > MOST_SECONDS:
        raise LayerprobeError(
            f"{path} lasts {seconds:,.1f} seconds, and the limit is {MOST_SECONDS}. Cut it into clips."
        )
    chunk = _SHORT_CHUNK.search(sound.extra_info)
    if chunk and int(chunk[2]) < int(chunk[1]) < _UNKNOWN_LENGTH:
        raise LayerprobeError(
            f"{path} is cut short: it holds {int(chunk[2]):,} of its {int(chunk[1]):,} bytes of sound. "
            "Replace or remove it."
        )


def _decoded(path: str) -> tuple[np.ndarray, int]:
    with _opened(path) as sound:
        mono, rate = sound.read(sound.frames, dtype="float32", always_2d=True).mean(1), sound.samplerate
    if not len(mono):
        raise LayerprobeError(f"{path} holds no sound. Replace or remove it.")
    if not np.isfinite(mono).all():
        raise LayerprobeError(f"{path} is damaged: some samples are not numbers. Replace or remove it.")
    return mono, rate


def _resampled(mono: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    if rate == wanted:
        return mono
    from scipy.signal import resample_poly  # slow to import

    return resample_poly(mono, wanted, rate).astype(np.float32)


def _summary(energies: np.ndarray) -> np.ndarray:
    stretches = np.array_split(np.repeat(energies, STRETCHES, axis=0), STRETCHES)  # none is ever empty
    return np.concatenate([*(stretch.mean(0) for stretch in stretches), energies.std(0)], dtype=np.float32)


def _digest(mono: np.ndarray, rate: int) -> str:
    return xxhash.xxh3_128_hexdigest(mono.tobytes(), seed=rate)
