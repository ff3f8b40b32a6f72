"""Metrics for models trained with a hinge."""

import math
from typing import Any

import keras
from keras import ops

from deel_style_lip import labels
from deel_style_lip.backend import Tensor
from deel_style_lip.contract import serializable

__all__ = ["SignAccuracy"]


@serializable
class SignAccuracy(keras.metrics.Mean):
    """The share of samples whose outputs all have the sign of their labels.

    A hinge separates classes at 0, but Keras's `"accuracy"` thresholds one output at 0.5.
    `deel_style_lip.Sequential` and `Model` put this metric in its place under a binary loss.

    >>> float(SignAccuracy()([1, -1], [[0.1], [0.1]]))
    0.5
    """

    def __init__(self, name: str = "sign_accuracy", dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self._direction = "up"  # read by EarlyStopping and ModelCheckpoint

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        logits = labels.as_logits(y_pred)
        mask, valid = labels.decode(y_true, logits.shape[1], exclusive=False)
        right = ops.cast(ops.all(ops.equal(mask, logits > 0), axis=-1), self.dtype)
        super().update_state(ops.where(valid, right, math.nan), sample_weight)
