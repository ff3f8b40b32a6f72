"""The network and the training that the command uses."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from deel_style_lip import layers, losses
from deel_style_lip.containers import Sequential

_WIDTH = 256
_MOST_FEATURES = 4096  # larger images are pooled inside the model
_BATCH_SIZE = 256
_STEPS = 2400
_MOST_EPOCHS = 200
_LEARNING_RATE = 3e-3
_ALPHA = 200.0
_MARGIN_PER_RADIUS = 3.0


def spread(x: np.ndarray) -> float:
    """The root-mean-square distance of the samples from their mean."""
    sample = x[:: max(1, len(x) // 2000)].astype(np.float64)
    distance = math.sqrt(sample.var(axis=0).sum()) or math.sqrt(x.var(axis=0, dtype=float).sum())
    if distance == 0:
        raise ValueError(
            "All the training samples are equal, so no class can be told from another."
        )
    return distance


def default_epsilon(x: np.ndarray) -> float:
    """A tenth of the data's spread, to one digit."""
    return float(f"{spread(x) / 10:.1g}")


def default_epochs(samples: int) -> int:
    return min(_MOST_EPOCHS, max(3, round(_STEPS / math.ceil(samples / _BATCH_SIZE))))


def build(x: np.ndarray, classes: int, metadata: dict[str, Any]) -> Sequential:
    """A GroupSort MLP that takes `x` as it is.

    It centres and scales its input and scales its output back, so that the same learning rate
    suits data in any units, and the radii stay in those units.
    """
    front: list[Any] = [keras.Input(x.shape[1:])]
    if x.ndim in (3, 4) and (side := math.ceil(math.sqrt(x[0].size / _MOST_FEATURES))) > 1:
        channels_first = x.ndim == 4 and x.shape[1] <= 4 < x.shape[3]
        if x.ndim == 3:
            front.append(keras.layers.Reshape((*x.shape[1:], 1)))
        window = [min(side, size) for size in (x.shape[2:] if channels_first else x.shape[1:3])]
        layout = "channels_first" if channels_first else "channels_last"
        front.append(layers.ScaledAveragePooling2D(window, data_format=layout))
    front.append(keras.layers.Flatten(data_format="channels_last"))

    scale = spread(x) / 4
    model = Sequential(front, name="lipschitz_mlp", k_coef_lip=scale, metadata=metadata)
    mean = keras.ops.convert_to_numpy(model(x.mean(axis=0, keepdims=True, dtype=float)))[0] / scale
    model.add(keras.layers.Normalization(mean=mean, variance=np.full_like(mean, scale**2)))
    for _ in range(2):
        model.add(layers.SpectralDense(_WIDTH))
        model.add(layers.GroupSort2())
    model.add(layers.FrobeniusDense(classes))
    return model


def train(
    model: Sequential,
    x: np.ndarray,
    y: np.ndarray,
    *,
    epsilon: float,
    epochs: int,
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> None:
    """Fits with multiclass hKR, at a margin that suits the radius `epsilon`."""
    steps = epochs * math.ceil(len(x) / _BATCH_SIZE)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(_LEARNING_RATE, steps)),
        losses.MulticlassHKR(alpha=_ALPHA, min_margin=_MARGIN_PER_RADIUS * epsilon),
    )
    model.fit(x, y, batch_size=_BATCH_SIZE, epochs=epochs, callbacks=list(callbacks), verbose=0)
