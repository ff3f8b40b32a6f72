"""`tf.data` pipelines for `fit`. TensorFlow is imported late, since the backend may be JAX."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from deel_style_lip.data.rows import Rows, chunks
from deel_style_lip.user_io import arguments


def are_arrays(x: Any) -> bool:
    return all(
        hasattr(leaf, "__array__") or isinstance(leaf, Rows) for leaf in keras.tree.flatten(x)
    )


def with_binary_labels(data: Any) -> Any:
    """Makes the ±1 or boolean labels of a `tf.data.Dataset` 0/1, which its `class_weight` needs."""
    import tensorflow as tf

    if not isinstance(data, tf.data.Dataset):
        return data

    def relabelled(x: Any, y: Any, *weights: Any) -> tuple:
        y = tf.cast(y, "float32")
        return x, tf.where(tf.equal(y, -1), 0.0, y), *weights

    return data.map(relabelled)


class Shuffled:
    """Batches of arrays, in an order that any process can work out from the seed and the epoch.

    `Rows` are read a batch at a time, and other arrays are copied whole.

    Attributes:
        size: the samples in a batch.
        steps: the batches in an epoch.
    """

    def __init__(self, parts: tuple, size: int, seed: int, drop_remainder: bool) -> None:
        self._data = keras.tree.map_structure(_floatx, keras.utils.pack_x_y_sample_weight(*parts))
        self._seed = arguments.positive_integer("seed", seed, least=0)
        self.size = arguments.positive_integer("batch_size", size)
        self._count, *others = counts = {len(array) for array in keras.tree.flatten(self._data)}
        self.steps = self._count // self.size if drop_remainder else -(-self._count // self.size)
        if others or not self.steps:
            raise ValueError(
                f"The arrays must have one length, of a batch or more, but have {sorted(counts)}."
            )

    def fingerprint(self) -> list[int]:
        """Numbers that differ, all but surely, if the batches do."""
        checksums = map(_checksum, keras.tree.flatten(self._data))
        return [self._seed, self.size, self.steps, *checksums]

    def dataset(self, first_epoch: int, epochs: int) -> Any:
        """All the batches of these epochs, as one `tf.data.Dataset`."""
        import tensorflow as tf

        def reader(array: Any) -> Callable[[Any], Any]:
            if isinstance(array, Rows):
                return lambda indices: tf.ensure_shape(
                    tf.numpy_function(array.__getitem__, [indices], tf.float32, stateful=False),
                    (None, *array.shape[1:]),
                )
            with tf.device("CPU:0"):
                return functools.partial(tf.gather, tf.constant(array))

        readers = keras.tree.map_structure(reader, self._data)

        def one_epoch(epoch: Any) -> Any:
            key = tf.stack([tf.constant(self._seed, tf.int64), epoch])
            order = tf.random.experimental.stateless_shuffle(tf.range(self._count), key)
            starts = tf.data.Dataset.range(0, self.steps * self.size, self.size)
            return starts.map(lambda start: order[start : start + self.size])

        def batch(indices: Any) -> Any:
            return keras.tree.map_structure(lambda read: read(indices), readers)

        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = (
            tf.data.experimental.AutoShardPolicy.DATA
        )
        indices = tf.data.Dataset.range(first_epoch, epochs).flat_map(one_epoch)
        return indices.map(batch).prefetch(2).with_options(options)


def _checksum(array: Any) -> int:
    return functools.reduce(lambda crc, part: zlib.crc32(part.tobytes(), crc), chunks(array), 0)


def _floatx(array: Any) -> Any:
    """As Keras's `fit` does to arrays."""
    if isinstance(array, Rows):
        return array
    array = np.asarray(array)
    return np.ascontiguousarray(array, keras.config.floatx() if array.dtype.kind == "f" else None)
