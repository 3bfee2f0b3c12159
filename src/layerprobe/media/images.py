"""Image files as upright RGB pictures."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import xxhash
from PIL import ExifTags, Image, ImageFile, ImageOps

from layerprobe.errors import LayerprobeError
from layerprobe.media.file import MediaFile

MOST_PIXELS = 64_000_000
MOST_ELONGATION = 50  # a model scales the short side up to its own size, and the long side with it
RAW_SIDE = 32

Image.init()
# Some other formats run a program, and an older Pillow has no AVIF.
_FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM") if name in Image.OPEN
]
_THUMBNAIL_SIDE = 144
_SIXTEEN_BITS = 65_535
_SIXTEEN_BIT_LAYOUT = re.compile(r";16[BLN]|'RGB', 65535")  # as Pillow tells it to its decoders
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_limits(file: MediaFile) -> None:
    """Reads the header alone."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
        with _opened(file.path):
            pass


def inspected(file: MediaFile) -> MediaFile:
    """Decode all of it, which is the only way to find damage."""
    image, brightest = _decoded(file)
    small = image.resize((RAW_SIDE, RAW_SIDE), Image.Resampling.BILINEAR)
    return replace(file, digest=_digest(image), brightest=brightest, raw_features=small.tobytes())


def raw_features(file: MediaFile) -> np.ndarray:
    """[RAW_SIDE * RAW_SIDE * 3] the pixels of the whole image, resized."""
    return np.frombuffer(file.raw_features, dtype=np.uint8)


def pixels(file: MediaFile) -> Image.Image:
    image, _ = _decoded(file)
    file.require_digest(_digest(image))
    return image


def thumbnail(file: MediaFile) -> Image.Image:
    return ImageOps.contain(pixels(file), (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))


@contextmanager
def _opened(path: str) -> Iterator[ImageFile.ImageFile]:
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
    except Exception as error:  # a damaged file can make Pillow raise nearly anything
        raise LayerprobeError(f"{path} cannot be decoded ({error}). Replace or remove it.") from error


def _decoded(file: MediaFile) -> tuple[Image.Image, float | None]:
    """What a viewer shows: the first frame, upright, and on white where it is transparent.

    With it comes its brightest level, if its white had to be assumed.
    """
    with _opened(file.path) as stored:
        is_deep = bool(_SIXTEEN_BIT_LAYOUT.search(str(stored.tile)))  # loading clears the tiles
        image, brightest = _upright(stored), None
        if image.mode.startswith(("I", "F")):
            image, brightest = _grey_in_eight_bits(np.asarray(image), getattr(stored, "tag_v2", {}), file)
        elif is_deep:
            brightest = _brightest_colour(image, file)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB"), brightest if file.white is None else None


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` writes all the other tags back, and fails if one has the wrong type."""
    image.load()  # which turns a TIFF, and clears its tag
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if isinstance(orientation, str) and orientation.isdecimal():
        orientation = int(orientation)
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _grey_in_eight_bits(
    levels: np.ndarray, tiff_tags: Mapping[int, object], file: MediaFile
) -> tuple[Image.Image, float | None]:
    """Pillow's own conversion would turn every level above 255 white."""
    darkest, brightest = float(levels.min()), float(levels.max())
    found = f"{file.path} has levels from {darkest:,.6g} to {brightest:,.6g}"
    if darkest < 0 or not np.isfinite(brightest):
        raise LayerprobeError(f"{found}, so it has no fixed black and white. Save it in 8 bits.")
    stated = 4095 if tiff_tags.get(ExifTags.Base.BitsPerSample) == (12,) else None
    if file.white is None and (levels.dtype.kind == "f" or brightest > _SIXTEEN_BITS):
        raise LayerprobeError(f"{found} in 32-bit pixels. Say which level is white with `--white-level`.")
    white = file.white or stated or _SIXTEEN_BITS
    if brightest > white:
        raise LayerprobeError(f"{found}, and white is {white:,.6g}. Give a higher `--white-level`.")
    grey = np.rint(levels * (255 / white)).astype(np.uint8)
    is_negative = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0  # 0 is white
    return Image.fromarray(255 - grey if is_negative else grey), None if stated else brightest


def _brightest_colour(image: Image.Image, file: MediaFile) -> float:
    """Of 16-bit colour, Pillow keeps only the upper 8 bits, so it cannot be scaled."""
    if file.white not in (None, _SIXTEEN_BITS):
        raise LayerprobeError(
            f"{file.path} has several 16-bit channels, and `--white-level` scales only grey. Save it in 8 bits."
        )
    return float(np.asarray(image)[..., :3].max()) * 256 + 255


def _digest(image: Image.Image) -> str:
    digest = xxhash.xxh3_128(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()
