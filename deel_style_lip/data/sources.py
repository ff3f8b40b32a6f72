"""Finds what `--data` names."""

import re
from pathlib import Path

from deel_style_lip.data import folders, npz, split, tfds
from deel_style_lip.data.images import Size
from deel_style_lip.data.split import Source, Split

DIGITS = "digits"
_DATA_SET = re.compile(r"[A-Za-z]\w*(/[\w.-]+)?(:[\d.*]+)?")


def find(name: str, *, image_size: Size | None = None, model_size: Size | None = None) -> Source:
    """Lists the splits of a labelled data set, without reading its samples.

    Args:
        name: an `.npz` file, a folder of images by class, `"digits"` for scikit-learn's bundled
            digits, or a TensorFlow Datasets name, which may download the data.
        image_size: the height and width to resize images to. Arrays are then refused.
        model_size: the same for image files, and for a data set's images of mixed sizes.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return folders.source(path, image_size or model_size)
    if path.is_file() or name == DIGITS:
        if image_size:
            raise ValueError(f"{name}: --image-size resizes images, but this holds arrays.")
        return npz.source(path) if path.is_file() else _digits()
    like_a_path = path.suffix[1:].isalpha() or Path(name.split("/")[0]).exists()
    if like_a_path or not _DATA_SET.fullmatch(name):
        raise FileNotFoundError(f"{name}: no such file or folder.")
    return tfds.source(name, image_size, model_size)


def _digits() -> Source:
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    held = split.held_out(digits.target, 0.2)

    def opened(name: str) -> Split:
        x, y = (array[held == (name == "test")] for array in (digits.images, digits.target))
        return Split(name, DIGITS, x.shape, x.dtype, lambda: [(x, y)])

    return Source(DIGITS, ("train", "test"), lambda names: [*map(opened, names)], full_scale=16.0)
