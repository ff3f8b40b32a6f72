"""Small models, data and subprocesses that several test files use."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import oracles
import pytest

import deel_style_lip as lip

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests" / "programs"
ON_JAX = {
    "KERAS_BACKEND": "jax",
    "DEEL_STYLE_LIP_NATIVE": "auto",
    "PYTHONPATH": str(ROOT / "tests"),
}
needs_op = pytest.mark.usefixtures("native_op")  # loading it here would start TensorFlow


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def mlp(outputs=3, **kwargs):
    body = [keras.Input((6,)), lip.layers.SpectralDense(8), lip.layers.GroupSort2()]
    return lip.Sequential([*body, lip.layers.FrobeniusDense(outputs)], **kwargs)


def cnn(shape=(8, 8, 2)):
    """A classifier that uses every layer."""
    model = lip.Sequential([keras.Input(shape)])
    for layer in [
        lip.layers.SpectralConv2D(6, 3),
        lip.layers.GroupSort(3),
        lip.layers.ScaledL2NormPooling2D(),
        lip.layers.SpectralConv2D(4, 3, eps_bjorck=None, activation=lip.layers.GroupSort2()),
        lip.layers.ScaledAveragePooling2D(),
        keras.layers.Flatten(),
        lip.layers.SpectralDense(8),
        lip.layers.FullSort(),
        lip.layers.FrobeniusDense(3),
    ]:
        model.add(layer)
    return model


def scramble(model, rng):
    model.set_weights([rng.normal(size=w.shape).astype(w.dtype) for w in model.get_weights()])
    return model


def awkward_weights(shape, rng):
    """Values that have broken other libraries' constraints."""
    rows, columns = int(np.prod(shape[:-1])), shape[-1]
    hollow = normal(rng, rows, columns)
    hollow[:, 0] = 0
    lopsided = np.eye(rows, columns)
    lopsided[min(1, rows - 1), min(1, columns - 1)] = 10
    orthogonal = oracles.polar(normal(rng, rows, columns))
    matrices = [scale * normal(rng, rows, columns) for scale in (10, 1e-21, 1e30)]
    matrices += [factor * orthogonal for factor in (1.00002, 1.01, 1.8)]
    matrices += [np.outer(normal(rng, rows), normal(rng, columns)), hollow, lopsided]
    matrices += [np.ones((rows, columns)), np.zeros((rows, columns))]
    return [matrix.reshape(shape).astype("float32") for matrix in matrices]


def functional(function, shape=(4,)):
    inputs = keras.Input(shape)
    return keras.Model(inputs, function(inputs))


def blobs(rng, count=256, shape=(6,), classes=3):
    y = np.arange(count) % classes
    return 1.5 * normal(rng, classes, *shape)[y] + 0.5 * normal(rng, count, *shape), y


class Crash(keras.callbacks.Callback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == self.step:
            raise KeyboardInterrupt


def run(*command, cwd=None, check=True, **environment):
    result = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)
