"""Reads one image file whole, or refuses it by name."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

_EXTENSIONS = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|jpe|p[bgnp]m|png|tiff?|webp)", re.IGNORECASE)
_GREY_MODES = ("1", "L", "LA")

Size = tuple[int, int]  # height, width


class Header(NamedTuple):
    """An image's size when upright, and whether its format rules out colour."""

    size: Size
    grey: bool


def is_image(path: Path) -> bool:
    return bool(_EXTENSIONS.fullmatch(path.suffix)) and path.is_file()


def header(path: Path) -> Header:
    """Checks that the image can be read without loss, and decodes no pixel."""
    with _opened(path) as image:
        # The further frames of a phone's JPEG are previews and depth maps.
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        deep = _has_deep_values(image)
        tags = Image.Image.getexif(image)  # a PNG's own method would decode it
        height, width = image.height, image.width
        if image.format == "TIFF":  # Pillow may have turned its size already
            height, width = tags[ExifTags.Base.ImageLength], tags[ExifTags.Base.ImageWidth]
        turned = tags.get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
    if frames > 1:
        raise ValueError(f"{path}: it has {frames} frames or pages. Save each as an image.")
    if deep:
        raise ValueError(
            f"{path}: the image has more than 8 bits, so its range is not known. "
            "Convert it, or save the data as an .npz."
        )
    return Header((width, height) if turned else (height, width), image.mode in _GREY_MODES)


def pixels(path: Path) -> np.ndarray:
    """The upright image, of shape (height, width, 1 or 3)."""
    with _opened(path) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        raise ValueError(
            f"{path}: the image is partly transparent, so its pixels depend on a background. "
            "Flatten it first."
        )
    return np.atleast_3d(np.asarray(image.convert("L" if image.mode in _GREY_MODES else "RGB")))


def resized(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """An 8-bit image at another (height, width, channels). Only a grey one changes its channels."""
    if values.shape[:2] != shape[:2]:
        image = Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)
        values = np.atleast_3d(
            np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))
        )
    return np.broadcast_to(values[..., : shape[2]], shape)


def _has_deep_values(image: Image.Image) -> bool:
    """Pillow opens colour of 16 bits as plain RGB, and drops half of the bits as it decodes."""
    if image.mode.startswith(("I", "F")):
        return True
    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)) > 8)
    arguments = [tile[3] for tile in getattr(image, "tile", [])]
    if image.format == "PPM":  # (mode, the greatest value), unless that is 255
        return any(isinstance(a, tuple) and a[-1] > 255 for a in arguments)
    return image.format == "PNG" and ";16" in str(arguments)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except Exception as error:  # Pillow's readers share no class of errors
        raise ValueError(f"{path}: cannot read the image ({error}).") from error
