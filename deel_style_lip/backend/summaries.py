"""Event files for TensorBoard, by TensorFlow's own ops: `tf.summary.scalar` needs TensorBoard."""

from pathlib import Path

import numpy as np


class Writer:
    def __init__(self, folder: Path) -> None:
        import tensorflow as tf  # only now, since the backend may be JAX

        self._tf = tf
        self._file = tf.summary.create_file_writer(str(folder))

    def write(self, tag: str, values: np.ndarray, step: int) -> None:
        """Writes one number as a scalar, and several as a histogram."""
        tf = self._tf
        with tf.device("CPU:0"), self._file.as_default():
            if values.ndim:
                summary = tf.raw_ops.HistogramSummary(tag=tag, values=values)
            else:
                summary = tf.raw_ops.ScalarSummary(tags=tag, values=values)
            tf.summary.experimental.write_raw_pb(summary, step)
        self._file.flush()

    def close(self) -> None:
        self._file.close()
