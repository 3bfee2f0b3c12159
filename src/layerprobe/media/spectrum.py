"""Log-mel energies: what can be had of a sound with no model."""

from functools import cache

import numpy as np

RATE = 16_000
BANDS = 40

_WINDOW, _HOP = 400, 160  # 25 ms, every 10 ms
_DYNAMIC_RANGE = 8.0  # powers of ten below the loudest band
_SILENCE = 1e-10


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
