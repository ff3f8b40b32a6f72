"""Streams a data set of TensorFlow Datasets."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from deel_style_lip.data import images, rows
from deel_style_lip.data.images import Size
from deel_style_lip.data.split import Source, Split


def source(name: str, image_size: Size | None, model_size: Size | None) -> Source:
    """Downloads and prepares the data, if that is not done yet. See `sources.find`."""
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
    shape, dtype = features[keys[0]].shape, np.dtype(features[keys[0]].np_dtype)
    pixels = isinstance(features[keys[0]], tfds.features.Image) and dtype == np.uint8
    size = image_size or (model_size if None in shape else None)
    if None in shape and not (pixels and size):
        raise ValueError(f"{name}: its samples differ in size. For images, pass --image-size.")
    if size and not pixels:
        raise ValueError(f"{name}: --image-size resizes 8-bit images, but this holds arrays.")
    builder.download_and_prepare()

    # Only now: some data sets, such as CIFAR-10, name their classes while they are prepared.
    classes = np.array(builder.info.features[keys[1]].names)
    splits = {
        str(split): builder.as_dataset(split=split, as_supervised=True)
        for split in builder.info.splits or ("train", "test")
    }
    labelled = [split for split, data in splits.items() if any(y >= 0 for _, y in data.take(1))]
    if not labelled:
        raise ValueError(f"{name}: has no labelled split.")
    sample = (*size, shape[-1] or 3) if size else tuple(shape)
    return Source(
        name,
        tuple(labelled),
        lambda names: [_split(name, n, splits[n], sample, dtype, size, classes) for n in names],
        unlabelled=tuple(split for split in splits if split not in labelled),
        full_scale=255.0 if pixels and size else None,
        classes=tuple(classes.tolist()),
    )


def _split(
    source: str,
    name: str,
    data: Any,
    sample: tuple[int, ...],
    dtype: np.dtype,
    size: Size | None,
    classes: np.ndarray,
) -> Split:
    import tensorflow as tf

    def resized(image: Any, label: Any) -> tuple[Any, Any]:
        pixels = tf.numpy_function(lambda x: images.resized(x, sample), [image], tf.uint8)
        return tf.ensure_shape(pixels, sample), label

    def read() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        samples = data.map(resized) if size else data
        for x, y in samples.batch(rows.chunk_size(sample)).prefetch(1).as_numpy_iterator():
            if y.min() < 0:
                raise ValueError(f"{source} ({name}): some of its samples have no label.")
            yield x, classes[y]

    notes = (f"Resized the images of {name} to {size[0]}x{size[1]}.",) if size else ()
    return Split(name, f"{source} ({name})", (int(data.cardinality()), *sample), dtype, read, notes)
