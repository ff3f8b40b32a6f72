"""Piecewise linear primitives: moves, maxima, leaky units, sorting and reflections."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor, fused, tracing
from deel_style_lip.core import operators
from deel_style_lip.core.layer import Gain, rounded_up
from deel_style_lip.core.operators import layout
from deel_style_lip.linalg import convolution_norm
from deel_style_lip.program.primitives import base
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.primitives.base import Primitive, Rounding

_WIDEST_PRODUCT = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Select(Primitive):
    """Each output entry is a constant, or plus or minus an input entry, as in ReLU or a maximum.

    Attributes:
        copies: how many output entries can follow one input entry.
    """

    function: Callable[..., Any]
    copies: float = 1
    broadcasts: bool = False

    def apply(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)

    def gain(self, shape: Shape) -> Gain:
        return Gain(copying(self.copies), stacks=True)

    def rounding(self, shape: Shape) -> None:
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class Move(Select):
    """A `Select` whose choices do not depend on the values, as in a reshape, a slice or a padding.

    Attributes:
        permutes: whether it keeps each entry exactly once, and adds none.
    """

    permutes: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Clip(Select):
    """A `Select` that holds each entry between `low` and `high`, which may be infinite."""

    low: Any = -math.inf
    high: Any = math.inf


@dataclasses.dataclass(frozen=True, eq=False)
class Extreme(Select):
    """A `Select` of the greatest or the least: along `axes`, in `windows`, or among its inputs.

    Attributes:
        windows: the size, the strides and the padding of a pooling, with the channels last.
    """

    greatest: bool = True
    axes: tuple[int, ...] = ()
    windows: tuple[Any, ...] = ()


IDENTITY = Move(lambda x: x, permutes=True)
ABS, NEGATIVE = Select(ops.abs), Select(ops.negative)


def copying(copies: float) -> float:
    """The constant of an operation that repeats a value this often at most."""
    return 1.0 if copies == 1 else rounded_up(math.sqrt(copies))


def in_layout(data_format: str, shape: Shape, primitives: list[Primitive]) -> list[Primitive]:
    """Adapts primitives that take the channels last to a data format."""
    if data_format == "channels_last" or len(shape) == 2:
        return primitives
    there, back = (Move(f, permutes=True) for f in (layout.channels_last, layout.channels_first))
    return [there, *primitives, back]


@dataclasses.dataclass(frozen=True, eq=False)
class Halves(Primitive):
    """The positive and the negative part of each channel, side by side."""

    def apply(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        negative = ops.where(x < 0, x, 0)  # at 0 the gradient passes through the first half
        return ops.concatenate([x - negative, -negative], axis=-1)

    def gain(self, shape: Shape) -> Gain:
        return Gain(1.0)

    def rounding(self, shape: Shape) -> None:
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class Leaky(Primitive):
    """x where it is positive, and elsewhere x times `slope`."""

    slope: Any

    broadcasts = True

    def apply(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        # LiteRT miscompiles a choice between x and x·slope where the slope is all 0.
        slope = self.slope if ops.is_tensor(self.slope) else base.like(np.array(self.slope), x)
        return x * ops.where(x < 0, slope, 1)

    def gain(self, shape: Shape) -> Gain:
        return Gain(float(np.maximum(1.0, rounded_up(base.largest(self.slope)))))

    def rounding(self, shape: Shape) -> Rounding:
        # TensorFlow's op keeps its slope in float32.
        return Rounding(4, self.gain(shape).constant, single=np.ndim(self.slope) == 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Sort(Primitive):
    """Sorts each group of `size` adjacent channels, in rising order."""

    size: int

    def apply(self, *inputs: Tensor) -> Tensor:
        """An export sorts pairs as (a, b) − relu(a − b)·(1, −1), which is exact to rounding.

        Stock ops are slow on every second value. Two thin matrix products are several times faster.
        """
        (x,) = inputs
        if self.size != 2 or tracing.custom_ops_allowed():
            return self.exactly(x)
        known = x.shape[-1] if None in tuple(x.shape[1:]) else math.prod(x.shape[1:])
        size = max(n for n in range(2, _WIDEST_PRODUCT + 1, 2) if known % n == 0)
        differences = np.kron(np.eye(size // 2), [[1], [-1]]).astype(backend.dtype_of(x))

        def reflected(rows: Tensor) -> Tensor:
            return rows + ops.matmul(ops.relu(ops.matmul(rows, differences)), -differences.T)

        return _within_groups(reflected, x, size)

    def exactly(self, x: Tensor) -> Tensor:
        """The sort as a permutation, for real tensors."""
        return fused.sort_pairs(x) if self.size == 2 else _within_groups(_sorted, x, self.size)

    def gain(self, shape: Shape) -> Gain:
        return Gain(1.0)

    def rounding(self, shape: Shape) -> Rounding | None:
        return Rounding(4, of_output=1.0) if self.size == 2 else None

    def outputs(self, inputs: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        return inputs


def _sorted(x: Tensor) -> Tensor:
    """`ops.sort` on the last axis. TensorFlow's own gradient of it is five times slower."""
    if keras.backend.is_keras_tensor(x) or not backend.TENSORFLOW:
        return ops.sort(x, axis=-1)
    negated, order = ops.top_k(-ops.stop_gradient(x), x.shape[-1])

    def pull_back(upstream: Tensor) -> list[Tensor]:
        rows = ops.reshape(order, (-1, x.shape[-1]))
        sources = rows + x.shape[-1] * ops.arange(ops.shape(rows)[0], dtype=rows.dtype)[:, None]
        flat = ops.segment_sum(ops.ravel(upstream), ops.ravel(sources), ops.size(sources))
        return [ops.reshape(flat, ops.shape(upstream))]

    return backend.with_gradient(-negated, [x], pull_back)


def _within_groups(function: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
    """Applies a function of the last axis to each group of `size` channels."""
    groups = x.shape[-1] // size
    if x.shape[-1] == size:
        return function(x)
    if None not in tuple(x.shape[1:]):
        return ops.reshape(function(ops.reshape(x, (-1, size))), (-1, *x.shape[1:]))
    if not keras.backend.is_keras_tensor(x):
        return ops.reshape(function(ops.reshape(x, (-1, size))), ops.shape(x))
    # An export with free sizes: a symbolic tensor cannot be reshaped to its own unknown shape.
    stacked = function(ops.stack(ops.split(x, groups, axis=-1), axis=-2))
    return ops.concatenate(ops.unstack(stacked, axis=-2), axis=-1)


@dataclasses.dataclass(frozen=True, eq=False)
class PairReflection(Primitive):
    """Reflects pairs of channels to one side of a line whose unit normal is (`across`, `up`)."""

    across: Any
    up: Any

    def apply(self, *inputs: Tensor) -> Tensor:
        first, second = ops.split(*inputs, 2, axis=-1)
        beyond = ops.relu(first * self.across + second * self.up)
        halves = [first - beyond * (2 * self.across), second - beyond * (2 * self.up)]
        return ops.concatenate(halves, axis=-1)

    def gain(self, shape: Shape) -> Gain:
        squares = base.array(self.across) ** 2 + base.array(self.up) ** 2
        return _reflection_gain(float(squares.max()))

    def rounding(self, shape: Shape) -> Rounding:
        return Rounding(24, self.gain(shape).constant)


@dataclasses.dataclass(frozen=True, eq=False)
class Reflection(Primitive):
    """x − 2Vᵀ·relu(Vx + bias), where `inward` is the inner affine map."""

    inward: Linear

    @functools.cached_property
    def _outward(self) -> Linear:
        operator: Any = self.inward.operator
        adjoint, kernel = operator.adjoint(self.inward.kernel * -2)
        return Linear(adjoint, np.array(kernel))

    def apply(self, *inputs: Tensor) -> Tensor:
        return reflected(self.inward.apply, self._outward.apply, *inputs)

    def stock(self, name: str) -> Callable[..., Any]:
        maps = self.inward.stock(name), self._outward.stock(f"{name}_back")
        return functools.partial(reflected, *maps)

    def gain(self, shape: Shape) -> Gain:
        norm, operator = self.inward.matrix_bound, self.inward.operator
        if isinstance(operator, operators.Convolution):
            norm = min(norm, convolution_norm.absolute_norm(operator.by_group(self.inward.kernel)))
        return _reflection_gain(norm**2)

    def rounding(self, shape: Shape) -> Rounding:
        """The inner map's error is doubled on the way back, which has an error of its own."""
        inner, back = self.inward.rounding(shape), self._outward
        doubled = 2 * inner.of_input
        terms = back.operator.terms(back.kernel.shape)
        bias = inner.absolute * math.sqrt(self.inward.kernel.shape[-1] / (shape[-1] or 1))
        return Rounding(
            2 * inner.count + 2 * terms, doubled * inner.of_input + 1, 0, doubled * bias
        )

    def outputs(self, inputs: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        return inputs


def reflected(inward: Callable[..., Tensor], outward: Callable[..., Tensor], x: Tensor) -> Tensor:
    return x + outward(ops.relu(inward(x)))


def _reflection_gain(squared_norm: float) -> Gain:
    """The Jacobian is I − 2VᵀDV, for a diagonal D of zeros and ones."""
    return Gain(rounded_up(float(np.maximum(1, 2 * squared_norm - 1))))
