"""Image files and arrays, brought to one size and one number of channels."""

import collections
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from deel_style_lip.data.split import Dataset, Split, check_size

_EXTENSIONS = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|jpe|p[bgnp]m|png|tiff?|webp)", re.IGNORECASE)
_SPLIT_FOLDERS = {"train": ("train", "training"), "test": ("test", "testing", "val", "validation")}

Size = tuple[int, int]  # height, width


def read_folder(root: Path, size: Size | None, test_only: bool) -> Dataset:
    """Reads `root/<class>/<image>`, or such folders under `root/train` and `root/test`."""
    children = {child.name.lower(): child for child in _visible(root) if child.is_dir()}
    folders = {
        split: next(filter(None, map(children.get, spellings)), None)
        for split, spellings in _SPLIT_FOLDERS.items()
    }
    # A class may be called "train", too: a split is a folder that holds folders of images.
    listed = {
        split: found
        for split, folder in folders.items()
        if folder and not any(map(_is_image, _visible(folder))) and (found := _list(folder))
    }
    if not listed:
        folders, listed = {"train": root}, {"train": _list(root)}
    if test_only and "test" in listed:
        listed.pop("train", None)
    paths = [path for found in listed.values() for path, _ in found]
    notes = _skipped([folders[split] or root for split in listed], set(paths))
    if not paths:
        advice = f"{root}: found no images. Put them in one folder per class."
        raise ValueError(" ".join([advice, *notes]))

    sizes = collections.Counter(map(_size, paths))
    size = size or sizes.most_common(1)[0][0]
    arrays = {
        split: _stack([path for path, _ in found], size, str(root))
        for split, found in listed.items()
    }
    if all((x == x[..., :1]).all() for x in arrays.values()):
        arrays = {split: x[..., :1].copy() for split, x in arrays.items()}
    splits = {s: Split(x, np.array([name for _, name in listed[s]])) for s, x in arrays.items()}
    if changed := len(paths) - sizes[size]:
        notes += (f"Resized {changed} of {len(paths)} images to {size[0]}x{size[1]}.",)
    return Dataset(splits.get("train"), splits.get("test"), 255.0, notes=notes)


def resized(pixels: np.ndarray, size: Size) -> np.ndarray:
    """An 8-bit image of shape (height, width, channels) at another size."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    return np.atleast_3d(np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR)))


def _stack(paths: list[Path], size: Size, where: str) -> np.ndarray:
    check_size((len(paths), *size, 3), where)
    stacked = np.empty((len(paths), *size, 3), np.uint8)
    for index, path in enumerate(paths):
        stacked[index] = resized(np.asarray(_upright(path).convert("RGB")), size)
    return stacked


def _list(folder: Path) -> list[tuple[Path, str]]:
    return [
        (path, child.name)
        for child in _visible(folder)
        if child.is_dir()
        for path in _below(child)
        if _is_image(path)
    ]


def _skipped(folders: list[Path], read: set[Path]) -> tuple[str, ...]:
    """A note on the other files, since one may be a sample in a format that is not read."""
    others = [p for folder in folders for p in _below(folder) if p not in read and p.is_file()]
    if not others:
        return ()
    examples = {path.suffix.lower(): str(path) for path in reversed(others)}
    return (
        f"Skipped {len(others)} file(s) of other formats, or outside a class's folder, such as "
        f"{', '.join(sorted(examples.values())[:3])}.",
    )


def _below(folder: Path) -> list[Path]:
    paths = sorted(folder.rglob("*"))
    return [path for path in paths if not any(map(_is_hidden, path.relative_to(folder).parts))]


def _visible(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if not _is_hidden(child.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_image(path: Path) -> bool:
    return bool(_EXTENSIONS.fullmatch(path.suffix)) and path.is_file()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: cannot read the image ({error}).") from error


def _size(path: Path) -> Size:
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return image.size if turned else image.size[::-1]


def _upright(path: Path) -> Image.Image:
    with _opened(path) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):
        raise ValueError(
            f"{path}: the image has more than 8 bits, so its range is not known. "
            "Convert it, or save the data as an .npz."
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if np.min(np.asarray(image.getchannel("A"))) < 255:
            raise ValueError(
                f"{path}: the image is partly transparent, so its pixels depend on a background. "
                "Flatten it first."
            )
    return image
