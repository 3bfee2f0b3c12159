"""An image or a clip, as data hands it to a model."""

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal

from layerprobe.errors import LayerprobeError

Medium = Literal["image", "clip"]

SUFFIXES: dict[str, Medium] = {
    **dict.fromkeys((".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"), "image"),
    **dict.fromkeys((".tif", ".tiff", ".ppm", ".pgm", ".pbm"), "image"),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au", ".sph"), "clip"),
}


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
