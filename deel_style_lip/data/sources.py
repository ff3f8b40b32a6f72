"""Finds and reads what `--data` names."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from deel_style_lip.data import images
from deel_style_lip.data.images import Size
from deel_style_lip.data.split import Dataset, Split, check_size, split_of

DIGITS = "digits"
_NPZ_KEYS = {
    "train": [("x_train", "y_train"), ("x", "y")],
    "test": [("x_test", "y_test"), ("x_val", "y_val")],
}


def load(source: str, *, image_size: Size | None = None, test_only: bool = False) -> Dataset:
    """Reads a labelled data set into memory, unscaled.

    Args:
        source: an `.npz` file, a folder of images by class, `"digits"` for scikit-learn's bundled
            digits, or a TensorFlow Datasets name, which may download the data.
        image_size: the height and width for image files and for TensorFlow Datasets images of
            mixed sizes. For files, the default is their most common size.
        test_only: whether to skip the training split if there is a test split.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        return images.read_folder(path, image_size, test_only)
    if path.is_file():
        return _read_npz(path, test_only)
    if source == DIGITS:
        return _read_digits()
    if not re.fullmatch(r"[A-Za-z]\w*(/[\w.-]+)?(:[\d.*]+)?", source) or source.endswith(".npz"):
        raise FileNotFoundError(f"{source}: no such file or folder.")
    return _read_tfds(source, image_size, test_only)


def _read_digits() -> Dataset:
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    return Dataset(*split_of(digits.images, digits.target, DIGITS).hold_out(0.2), full_scale=16.0)


def _read_npz(path: Path, test_only: bool) -> Dataset:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path}: not an .npz file, or a damaged one.")
    with np.load(path, allow_pickle=False) as archive:
        keys = {key.lower(): key for key in archive.files}
        found = {
            split: [keys[key] for key in pair]
            for split, pairs in _NPZ_KEYS.items()
            for pair in reversed(pairs)
            if set(pair) <= keys.keys()
        }
        if not found:
            raise ValueError(
                f"{path}: expected the arrays x and y, or x_train and y_train, but found "
                f"{', '.join(archive.files) or 'none'}."
            )
        read = {key for pair in found.values() for key in pair}
        others = ", ".join(key for key in archive.files if key not in read)
        if test_only and "test" in found:
            found.pop("train", None)
        splits = {
            split: split_of(_array(archive, x, path), _array(archive, y, path), f"{path} ({x})")
            for split, (x, y) in found.items()
        }
    notes = (f"Skipped the arrays {others}.",) if others else ()
    return Dataset(splits.get("train"), splits.get("test"), notes=notes)


def _array(archive: Any, key: str, path: Path) -> np.ndarray:
    where = f"{path} ({key})"
    try:
        with archive.zip.open(f"{key}.npy") as member:
            npy = np.lib.format
            first = npy.read_magic(member) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
                member
            )
        check_size(shape, where)
        if dtype.hasobject:
            raise ValueError(
                f"{where}: holds pickled Python objects, which are not safe to load. "
                "Save it with `.astype(str)` or a numeric type."
            )
        return archive[key]
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise ValueError(f"{where}: the file is damaged ({error}).") from error


def _read_tfds(name: str, image_size: Size | None, test_only: bool) -> Dataset:
    import tensorflow_datasets as tfds  # slow to import

    try:
        builder = tfds.builder(name)
    except tfds.core.DatasetNotFoundError:
        raise FileNotFoundError(
            f"{name}: no such file or folder, and no such name in TensorFlow Datasets."
        ) from None
    keys, features = builder.info.supervised_keys, builder.info.features
    if not (
        keys
        and all(isinstance(key, str) for key in keys)
        and isinstance(features[keys[0]], tfds.features.Image | tfds.features.Tensor)
        and isinstance(features[keys[1]], tfds.features.ClassLabel)
        and np.dtype(features[keys[0]].np_dtype).kind in "biuf"
    ):
        raise ValueError(f"{name}: not a data set of (image or array, class) pairs.")
    shape, classes = features[keys[0]].shape, np.array(features[keys[1]].names)
    is_image = isinstance(features[keys[0]], tfds.features.Image)
    if None in shape and not (is_image and image_size):
        raise ValueError(f"{name}: its samples differ in size. For images, pass --image-size.")
    builder.download_and_prepare()

    def read(split: str) -> Split | None:
        """The split, or `None` if it is missing or its labels are withheld."""
        if builder.info.splits and split not in builder.info.splits:
            return None
        data = builder.as_dataset(split=split, as_supervised=True)
        count = int(data.cardinality())
        if next(data.as_numpy_iterator())[1] < 0:
            return None
        if None in shape and image_size:
            check_size((count, *image_size, shape[-1] or 3), name)
            pairs = [(images.resized(x, image_size), y) for x, y in tfds.as_numpy(data)]
            x, y = map(np.stack, zip(*pairs, strict=True))
        else:
            check_size((count, *shape), name)
            x, y = map(np.concatenate, zip(*tfds.as_numpy(data.batch(1024)), strict=True))
        return split_of(x, classes[y], f"{name} ({split})")

    test = read("test") or read("validation")
    train = None if test_only and test else read("train")
    if not (train or test):
        raise ValueError(f"{name}: has no labelled split called train, test or validation.")
    return Dataset(train, test, classes=tuple(classes.tolist()))
