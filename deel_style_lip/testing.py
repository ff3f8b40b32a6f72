"""Checks a layer of your own against the guarantee, on the backend in use.

A passing check is evidence and no proof: it tries some weights and some inputs.
"""

import itertools
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.certificates import bounds
from deel_style_lip.program import lowering, stock_model
from deel_style_lip.user_io import arguments

SLACK = 1 + 1e-5  # for float32
_MOST_ENTRIES = 2048  # of one input or output, since the Jacobian is formed whole
_BATCH = 8

Shapes = Sequence[int] | Sequence[Sequence[int]]


def check_layer(
    layer: keras.Layer, input_shape: Shapes, *, constant: float | None = None, seed: int = 0
) -> None:
    """Raises `AssertionError`, with what failed, unless a copy of the layer passes these checks.

    - Its config survives JSON, and each sample's output depends on that sample alone.
    - Its Jacobian and its finite differences stay within `lipschitz_bound`: with its present
      weights, after training that pushes against them, and with large, tiny and zero ones.
    - An eager call, `predict` under XLA, a reloaded `.keras` file and `vanilla_export` agree, and
      none of them changes a weight.

    Args:
        layer: a subclass of `LipschitzLayer`, or any layer that has a rule (`register_rule`).
        input_shape: that of one small sample, or a list of them for a layer of several inputs.
        constant: what the bound must also stay within, whatever the weights.
        seed: for the inputs and the weights that are tried.

    >>> check_layer(keras.layers.ReLU(), (4,), constant=1)
    """
    if not isinstance(layer, keras.Layer):
        raise TypeError(f"`layer` must be an instance of a Keras layer, but received {layer!r}.")
    limit = math.inf if constant is None else arguments.positive_number("constant", constant)
    several = any(isinstance(size, Sequence) for size in input_shape)
    inputs = [_input(shape) for shape in (input_shape if several else [input_shape])]
    known = keras.saving.custom_object_scope({type(layer).__name__: type(layer)})
    with known, backend.full_precision():
        copy = _through_config(layer)
        outputs = keras.tree.flatten(copy(inputs if several else inputs[0]))
        if layer.built:
            copy.set_weights(layer.get_weights())
        subject = _Subject(inputs, outputs, np.random.default_rng(seed))
        for state in subject.weight_states():
            subject.check_bound(state, limit)
        subject.check_one_function()


def _input(shape: Any) -> keras.KerasTensor:
    return keras.Input(arguments.per_axis("input_shape", shape, len(shape)))


def _through_config(layer: keras.Layer) -> keras.Layer:
    stored = keras.saving.serialize_keras_object(layer)
    stored.pop("build_config", None)
    copy = keras.saving.deserialize_keras_object(json.loads(json.dumps(stored)))
    _require(copy.get_config() == layer.get_config(), "The config changes when it is reloaded.")
    return copy


class _Subject:
    """A model around the layer, with batches of samples as the rows of a matrix."""

    def __init__(self, inputs: list[Any], outputs: list[Any], rng: np.random.Generator) -> None:
        self.model, self.rng = keras.Model(inputs, outputs), rng
        self.shapes = [x.shape[1:] for x in inputs]
        self.widths = [math.prod(shape) for shape in self.shapes]
        self.outputs = sum(math.prod(y.shape[1:]) for y in outputs)
        if max(sum(self.widths), self.outputs) > _MOST_ENTRIES:
            raise ValueError(
                f"A sample may have {_MOST_ENTRIES} values on each side of the layer, but has "
                f"{sum(self.widths)} and {self.outputs}. Pass a smaller `input_shape`."
            )
        lowering.lower(self.model)  # refuses a layer with no rule

    def weight_states(self) -> Iterator[str]:
        """Moves the weights through several states, and ends on large random ones."""
        yield "its own weights"
        if not self.model.trainable_weights:
            return
        x = self._split(self._samples())
        self.model.compile(keras.optimizers.Adam(0.05), "mse")
        targets = keras.tree.map_structure(lambda y: 20 * np.array(y) + 1, self.model(x))
        for _ in range(10):
            self.model.train_on_batch(x, targets)
        yield "trained weights"
        for name, scale in {"zero": 0, "tiny": 1e-10, "large": 10}.items():
            for weight in self.model.trainable_weights:
                weight.assign(scale * self.rng.normal(size=weight.shape))
            yield f"{name} weights"

    def check_bound(self, state: str, limit: float) -> None:
        program = lowering.lower(self.model)  # `check_one_function` compares it with the layer
        bound = bounds.Constants(program).bound(program).value
        _require(bound <= limit * SLACK, f"With {state}, the bound is {bound}, above {limit}.")
        x, other = self._samples(), self._samples()
        y, other_y = self._rows(x), self._rows(other)
        _require(np.isfinite(y).all(), f"With {state}, an output is not finite.")
        mixed = self._rows(np.concatenate([x[:1], other[1:]]))
        _require(
            _close(mixed[0], y[0]), "The output for a sample depends on the rest of its batch."
        )
        rounding = (SLACK - 1) * np.linalg.norm(y, axis=1)
        slopes = (np.linalg.norm(y - other_y, axis=1) - rounding) / np.linalg.norm(
            x - other, axis=1
        )
        for sample in (x[0], 0.01 * x[1], 10 * x[2], 0 * x[0]):
            jacobian = self._jacobian(sample)
            _require(np.isfinite(jacobian).all(), f"With {state}, a gradient is not finite.")
            slopes = np.append(slopes, np.linalg.norm(jacobian, 2))
        _require(
            slopes.max() <= bound * SLACK,
            f"With {state}, the layer stretches by {slopes.max()}, above its bound of {bound}.",
        )

    def check_one_function(self) -> None:
        x, weights = self._split(self._samples()), self.model.get_weights()
        expected = _joined(self.model(x, training=False))
        with tempfile.TemporaryDirectory() as folder:
            self.model.save(Path(folder, "model.keras"))
            reloaded = keras.saving.load_model(Path(folder, "model.keras"), compile=False)
        self.model.compile(jit_compile=True)
        for name, outputs in {
            "`predict` under XLA": self.model.predict_on_batch(x),
            "The reloaded model": reloaded(x, training=False),
            "`vanilla_export`": stock_model.vanilla_export(self.model)(x, training=False),
        }.items():
            _require(_close(_joined(outputs), expected), f"{name} differs from an eager call.")
        unchanged = all(map(np.array_equal, weights, self.model.get_weights()))
        _require(unchanged, "Inference changes a weight.")

    def _samples(self) -> np.ndarray:
        return self.rng.normal(size=(_BATCH, sum(self.widths))).astype("float32")

    def _split(self, rows: Any) -> list[Any]:
        parts = [rows[:, a:b] for a, b in itertools.pairwise(np.cumsum([0, *self.widths]))]
        return [ops.reshape(p, (-1, *shape)) for p, shape in zip(parts, self.shapes, strict=True)]

    def _rows(self, rows: np.ndarray) -> np.ndarray:
        return _joined(self.model(self._split(rows), training=False))

    def _jacobian(self, sample: np.ndarray) -> np.ndarray:
        """Each copy of the sample gives the gradient of one output."""

        def diagonal(copies: Any) -> Any:
            outputs = keras.tree.flatten(self.model(self._split(copies), training=False))
            rows = ops.concatenate([ops.reshape(y, (self.outputs, -1)) for y in outputs], axis=1)
            return rows * ops.eye(self.outputs, dtype=rows.dtype)

        copies = ops.convert_to_tensor(np.tile(sample, (self.outputs, 1)))
        return np.asarray(ops.grad(diagonal)(copies), np.float64)


def _joined(outputs: Any) -> np.ndarray:
    arrays = [np.asarray(y, np.float64) for y in keras.tree.flatten(outputs)]
    return np.concatenate([y.reshape(len(y), -1) for y in arrays], axis=1)


def _close(actual: np.ndarray, expected: np.ndarray) -> bool:
    tolerance = (SLACK - 1) * max(1, np.abs(expected).max())
    return actual.shape == expected.shape and bool(np.abs(actual - expected).max() <= tolerance)


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)
