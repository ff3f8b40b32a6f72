"""MNIST from an .npz, with pixels in [0, 1], and the training that the benchmarks share."""

import argparse
import math
from typing import Any

import keras
import numpy as np

Split = tuple[np.ndarray, np.ndarray]


def load(path: str, validate: bool) -> tuple[Split, Split]:
    """With `validate`, the last 10,000 training images stand in for the test set."""
    with np.load(path) as mnist:
        x, x_test = (mnist[k][..., None].astype("float32") / 255 for k in ("x_train", "x_test"))
        y, y_test = mnist["y_train"], mnist["y_test"]
    if validate:
        return (x[:-10_000], y[:-10_000]), (x[-10_000:], y[-10_000:])
    return (x, y), (x_test, y_test)


def parser(description: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description.splitlines()[0])
    options.add_argument(
        "--data", required=True, help="MNIST as an .npz with train and test arrays"
    )
    options.add_argument("--validate", action="store_true", help="score on held-out training data")
    options.add_argument("--seed", type=int, default=0)
    return options


def train(
    model: keras.Model, loss: Any, data: Split, epochs: int, rate: float, batch_size: int = 256
) -> None:
    """Adam, on a cosine decay from `rate`."""
    steps = epochs * math.ceil(len(data[0]) / batch_size)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)), loss)
    model.fit(*data, batch_size=batch_size, epochs=epochs, verbose=0)
