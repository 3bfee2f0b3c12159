"""What is asked of a file, whichever medium it holds."""

import base64
import io
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

import numpy as np

from layerprobe.errors import LayerprobeError
from layerprobe.media.file import MediaFile, Medium

_MODULES: dict[Medium, tuple[str, str]] = {"image": ("images", "images"), "clip": ("sounds", "audio")}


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
