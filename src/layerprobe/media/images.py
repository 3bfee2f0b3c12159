"""Image files as upright RGB pictures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import xxhash
from PIL import Image, ImageOps

from layerprobe.errors import LayerprobeError
from layerprobe.media.file import MediaFile

MOST_PIXELS = 64_000_000
MOST_ELONGATION = 50  # a model scales the short side up to its own size, and the long side with it
RAW_SIDE = 32

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")  # some others run a program
_THUMBNAIL_SIDE = 144
_SIXTEEN_BITS = 65_535


def check_limits(file: MediaFile) -> None:
    """Reads the header alone."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
        with _opened(file.path):
            pass


def inspected(file: MediaFile) -> MediaFile:
    """Decode all of it, which is the only way to find damage."""
    image = _decoded(file.path)
    small = image.resize((RAW_SIDE, RAW_SIDE), Image.Resampling.BILINEAR)
    return replace(file, digest=_digest(image), raw_features=small.tobytes())


def raw_features(file: MediaFile) -> np.ndarray:
    """[RAW_SIDE * RAW_SIDE * 3] the pixels of the whole image, resized."""
    return np.frombuffer(file.raw_features, dtype=np.uint8)


def pixels(file: MediaFile) -> Image.Image:
    image = _decoded(file.path)
    file.require_digest(_digest(image))
    return image


def thumbnail(file: MediaFile) -> Image.Image:
    return ImageOps.contain(pixels(file), (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    limit = f"the limit is {MOST_PIXELS:,} pixels. Scale it down"
    try:
        with Image.open(path, formats=_FORMATS) as image:
            short, long = sorted(image.size)
            size = f"{path} is {image.width:,} by {image.height:,} pixels"
            if short * long > MOST_PIXELS:
                raise LayerprobeError(f"{size}, and {limit}.")
            if long > MOST_ELONGATION * short:
                raise LayerprobeError(
                    f"{size}, and a side may be {MOST_ELONGATION} times the other. Crop it."
                )
            yield image
    except LayerprobeError:
        raise
    except Image.DecompressionBombError:
        raise LayerprobeError(f"{path} is too large: {limit}.") from None
    except Image.UnidentifiedImageError:
        raise LayerprobeError(f"{path} is damaged, or is not an image. Replace or remove it.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # each of Pillow's decoders has its own
        raise LayerprobeError(f"{path} cannot be decoded ({error}). Replace or remove it.") from error


def _decoded(path: str) -> Image.Image:
    """What a viewer shows: the first frame, turned as its EXIF tag says, on white where it is transparent."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            image = _in_eight_bits(image, path)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _in_eight_bits(image: Image.Image, path: str) -> Image.Image:
    """Pillow's own conversion would turn every level above 255 white."""
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > _SIXTEEN_BITS:
        raise LayerprobeError(
            f"{path} has 32-bit pixels, with no fixed black and white. Save it in 8 or 16 bits."
        )
    return Image.fromarray(((levels.astype(np.uint32) + 128) // 257).astype(np.uint8))


def _digest(image: Image.Image) -> str:
    digest = xxhash.xxh3_128(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()
