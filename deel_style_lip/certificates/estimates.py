"""Estimates of a Lipschitz constant. They can be too low, so none may enter a certificate."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.data import batches
from deel_style_lip.linalg import norms
from deel_style_lip.program import walk
from deel_style_lip.user_io import arguments

_STEP = 1e-3  # of a finite difference, as a share of the input's norm
_ROUNDING = 1e-5  # what float32 may have added to a norm


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LipschitzEstimate:
    """How steep a model is at some inputs: a lower estimate of its constant, and no bound.

    Attributes:
        norms: for each input, the norm of the Jacobian, approached from below.
    """

    norms: np.ndarray

    @property
    def value(self) -> float:
        """The largest of the `norms`."""
        return float(self.norms.max())

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return (
            f"<Lipschitz estimate (from below; proves nothing): {self.value:.6g}, with a median of "
            f"{np.median(self.norms):.6g} over {len(self.norms)} inputs>"
        )


def estimate_lipschitz(
    model: keras.Layer, x: Any, *, iterations: int = 20, batch_size: int = 64
) -> LipschitzEstimate:
    """Measures the norm of the model's Jacobian at each input, by power iteration.

    The true constant lies between this and `lipschitz_bound`, so their ratio shows how much the
    bound may be giving away. The model need not have a bound.

    Args:
        model: a built model or layer with one input. Several outputs count as one vector.
        x: an array or a batched dataset, as for `certify`. Labels in a dataset are ignored.
        iterations: the steps of power iteration, each of two forward passes and one backward.
        batch_size: how many inputs to run at once.

    >>> inputs = keras.Input((3,))
    >>> round(estimate_lipschitz(keras.Model(inputs, 2 * inputs), np.ones((1, 3))).value, 3)
    2.0
    """
    iterations = arguments.positive_integer("iterations", iterations)
    batch_size = arguments.positive_integer("batch_size", batch_size)
    source, *others = keras.tree.flatten(walk.declared_inputs(model))
    if others:
        raise ValueError(f"An estimate needs a model with one input, but {model.name!r} has more.")
    dtype = backend.at_least_float32(source.dtype)

    def outputs(inputs: Tensor) -> Tensor:
        results = keras.tree.flatten(walk.at_inference(model, inputs))
        return ops.concatenate([_rows(ops.cast(y, dtype)) for y in results], axis=1)

    step = backend.compiled(
        lambda inputs: _steepest(outputs, inputs, iterations), source.shape, dtype
    )
    found: list[np.ndarray] = []
    done = 0
    for inputs, *_ in batches.stream(x, None, source.shape, lambda _: batch_size):
        checked = batches.finite(inputs, dtype, done)
        done += len(inputs)
        with backend.full_precision():
            found.append(ops.convert_to_numpy(step(ops.convert_to_tensor(checked))))
    return LipschitzEstimate(np.concatenate(found) * (1 - _ROUNDING))


def estimate_convolution_factor(
    kernel_size: int | Sequence[int], size: Sequence[int], strides: int | Sequence[int] = 1
) -> float:
    """The hKR paper's Eq. 34 and 35: the root of how often a pixel is read *on average*.

    A zero-padded convolution can stretch by more than this times the norm of its kernel as a
    matrix: an all-equal 3×3 kernel on 28×28 does, by 1.6%. The layers use the most reads instead.

    Args:
        kernel_size: the window, as one integer or one for each axis.
        size: the input's spatial sizes.
        strides: the step between windows, which are centred on pixels 0, stride, 2·stride, ….

    >>> round(estimate_convolution_factor(3, (28, 28)), 4)
    2.9286
    """
    sizes = arguments.per_axis("size", size, np.size(size))
    windows = arguments.per_axis("kernel_size", kernel_size, len(sizes))
    steps = arguments.per_axis("strides", strides, len(sizes))
    average = 1.0
    for pixels, window, stride in zip(sizes, windows, steps, strict=True):
        starts = np.arange(0, pixels, stride) - (window - 1) // 2
        average *= np.sum(np.minimum(starts + window, pixels) - np.maximum(starts, 0)) / pixels
    return math.sqrt(average)


def _steepest(function: Callable[[Tensor], Tensor], x: Tensor, iterations: int) -> Tensor:
    """‖Jᵀu‖ for a unit u at each sample: exact, and so never above ‖J‖, whatever u is.

    A finite difference is therefore good enough to turn u towards the steepest direction.
    """
    y = function(x)
    reach = _STEP * (1 + _lengths(_rows(x)))

    def pulled_back(direction: Tensor) -> Tensor:
        return _rows(ops.grad(lambda point: function(point) * _unit(direction))(x))

    def step(count: Tensor, direction: Tensor, best: Tensor) -> tuple[Tensor, ...]:
        gradient = pulled_back(direction)
        moved = function(x + ops.reshape(reach * _unit(gradient), ops.shape(x)))
        return (
            count + 1,
            ops.reshape(moved - y, ops.shape(y)),
            ops.maximum(best, _lengths(gradient)),
        )

    start = ops.sin(ops.square(ops.cumsum(ops.ones_like(y), axis=1) % 1009))
    _, _, best = backend.loop(
        lambda count, *_: count < iterations,
        step,
        (ops.zeros((), "int32"), start, ops.zeros_like(reach)),
    )
    return best[:, 0]


def _rows(x: Tensor) -> Tensor:
    return ops.reshape(x, (ops.shape(x)[0], math.prod(ops.shape(x)[1:])))


def _lengths(rows: Tensor) -> Tensor:
    largest = norms.peak(rows, axis=1)
    return largest * ops.sqrt(ops.sum(ops.square(rows / largest), axis=1, keepdims=True))


def _unit(rows: Tensor) -> Tensor:
    return rows / norms.nonzero(_lengths(rows))
