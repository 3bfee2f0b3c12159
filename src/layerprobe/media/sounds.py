"""Sound files as mono samples at a model's rate."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import soundfile
import xxhash
from PIL import Image

from layerprobe.errors import LayerprobeError
from layerprobe.media.file import MediaFile

MOST_SECONDS = 60
RATES = range(1_000, 384_001)
MOST_CHANNELS = 16
STRETCHES = 8

_THUMBNAIL_SIZE = (144, 96)
# libsndfile reads a file that was cut short as far as it goes, and only its log tells.
_SHORT_CHUNK = re.compile(
    r"^\s*(?:data|SSND|Data Size|Riff size|riff)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE
)
_UNKNOWN_LENGTH = 0x7F000000  # a program that writes to a pipe states a size above this
_MP3_KILOBITS = {  # the bit rates that a frame's header chooses from, by the samples in a frame
    1152: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    576: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_LOUDEST = 100  # full scale is 1, which a mix of floats may pass by a little
_CANCELLED = 0.01  # of the channels' amplitude, left in their mean

RATE = 16_000
BANDS = 40

_WINDOW, _HOP = 400, 160  # 25 ms, every 10 ms
_DYNAMIC_RANGE = 8.0  # powers of ten below the loudest band
_SILENCE = 1e-10


def check_limits(file: MediaFile) -> None:
    """Reads the header alone."""
    with _opened(file.path):
        pass


def inspected(file: MediaFile) -> MediaFile:
    """Decode all of it, which is the only way to find damage."""
    mono, rate = _decoded(file.path)
    features = _summary(log_mel(_resampled(mono, rate, RATE)))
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
    energies = log_mel(samples(file, RATE)).T[::-1]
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
    except LayerprobeError:
        raise
    except Exception as error:
        raise LayerprobeError(f"{path} cannot be decoded ({error}). Replace or remove it.") from error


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
        channels, rate = sound.read(sound.frames, dtype="float32", always_2d=True), sound.samplerate
        if not _is_whole(sound, len(channels), Path(path)):
            raise LayerprobeError(
                f"{path} is cut short or damaged: only {len(channels) / rate:.2f} seconds of it can be read. "
                "Replace or remove it."
            )
        _check_levels(channels, sound.subtype, path)
    return channels.mean(1), rate


def _is_whole(sound: soundfile.SoundFile, decoded: int, path: Path) -> bool:
    """Whether it ends where it says that it does."""
    if sound.format == "OGG" and not _ends_its_stream(path.read_bytes()):
        return False
    if sound.format == "NIST":
        stated = re.search(rb"sample_count -i (\d+)", path.read_bytes()[:1024])
        return not stated or decoded >= int(stated[1])
    if sound.subtype == "MPEG_LAYER_III" and not _states_length(mp3 := _after_tag(path.read_bytes())):
        return _holds_no_more(mp3, decoded, sound.samplerate)
    return decoded >= sound.frames


def _ends_its_stream(ogg: bytes) -> bool:
    """Whether an Ogg file's last page is all there, and is marked as the last."""
    page = ogg[ogg.rfind(b"OggS\0") :]
    if len(page) < 27:
        return False
    flags, segments = page[5], page[26]
    return bool(flags & 4) and len(page) >= 27 + segments + sum(page[27 : 27 + segments])


def _after_tag(mp3: bytes) -> bytes:
    size = sum(byte << 7 * place for place, byte in enumerate(reversed(mp3[6:10])))
    return mp3[10 + size :] if mp3.startswith(b"ID3") else mp3


def _states_length(mp3: bytes) -> bool:
    return b"Xing" in mp3[:64] or b"Info" in mp3[:64]


def _holds_no_more(mp3: bytes, decoded: int, rate: int) -> bool:
    """Whether its frames are whole and all decoded. libsndfile stops at a length guessed from the first."""
    per_frame = 1152 if rate >= 32_000 else 576
    at = samples = 0
    while at + 2 < len(mp3) and mp3[at] == 0xFF and 0 < (choice := mp3[at + 2] >> 4) < 15:
        is_padded = mp3[at + 2] >> 1 & 1
        at += per_frame * 125 * _MP3_KILOBITS[per_frame][choice - 1] // rate + is_padded
        samples += per_frame
    return at <= len(mp3) and decoded >= samples - 2 * per_frame


def _check_levels(channels: np.ndarray, subtype: str, path: str) -> None:
    """`channels` is [samples, channels]."""
    if not len(channels):
        raise LayerprobeError(f"{path} holds no sound. Replace or remove it.")
    peak = np.abs(channels).max()
    if not np.isfinite(peak):
        raise LayerprobeError(f"{path} is damaged: some samples are not numbers. Replace or remove it.")
    if peak > _LOUDEST or (subtype == "PCM_32" and 0 < peak <= 2**-16):
        raise LayerprobeError(
            f"{path} peaks at {peak:,.6g}, where full scale is 1, so its samples seem to have been saved as "
            "another type without being scaled. Save it again, with floats from -1 to 1 or 16-bit integers."
        )
    if np.abs(channels.mean(1)).max() < _CANCELLED * peak:
        raise LayerprobeError(f"{path} has channels that cancel each other out. Save one of them alone.")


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


def log_mel(samples: np.ndarray) -> np.ndarray:
    """[frames, BANDS] for mono samples at RATE."""
    padded = np.pad(samples, (0, max(0, _WINDOW - len(samples))))
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::_HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW))) ** 2
    energies = np.log10(np.maximum(power @ _mel_filters().T, _SILENCE))
    return np.maximum(energies, energies.max() - _DYNAMIC_RANGE)


@cache
def _mel_filters() -> np.ndarray:
    """[BANDS, frequencies] triangles that are evenly spaced on the mel scale."""
    mels = np.log1p(np.fft.rfftfreq(_WINDOW, 1 / RATE) / 700)
    edges = np.linspace(0, mels[-1], BANDS + 2)
    return np.array([np.interp(mels, edges[band : band + 3], [0, 1, 0]) for band in range(BANDS)])
