"""Primitives that are known only by a constant and an error: norms, softmax, a user's layer."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from deel_style_lip.backend import Shape, Tensor, fused
from deel_style_lip.core.layer import Gain, rounded_up
from deel_style_lip.core.operators import borders
from deel_style_lip.linalg import norms
from deel_style_lip.program.primitives.averages import AveragePool, by_axis
from deel_style_lip.program.primitives.base import SQUARED, NoBound, Primitive, Rounding

_LOST_SQUARES = 1e-11  # in roundings: the root of a square that underflows


@dataclasses.dataclass(frozen=True, eq=False)
class NormPool(Primitive):
    """The p-norm of each window of a channels-last tensor."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    p: float

    def apply(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        # A norm of norms is the whole one.
        return by_axis(self._norm, ops.abs(x), self.window, self.strides)

    def gain(self, shape: Shape) -> Gain:
        one_window = math.prod(self.window) ** max(0.0, 1 / self.p - 0.5)
        return Gain(rounded_up(one_window * borders.window_overlap(self.window, self.strides)))

    def rounding(self, shape: Shape) -> Rounding:
        count = sum(self.window) * 4 + 40 * len(self.window)
        return Rounding(count, of_output=1.0, absolute=_LOST_SQUARES, single=True)

    def _norm(self, parts: list[Tensor]) -> Tensor:
        largest = functools.reduce(ops.maximum, parts)
        if self.p == math.inf:
            return largest
        unit = norms.nonzero(ops.stop_gradient(largest))  # so that no power overflows
        first, *others = (_power(part / unit, self.p) for part in parts)
        return _power(sum(others, first), 1 / self.p) * ops.stop_gradient(largest)


def _power(x: Tensor, exponent: float) -> Tensor:
    """For x of at least 0. `ops.power` is slower, and its roots are infinitely steep at 0."""
    return ops.exp(exponent * ops.log(ops.maximum(x, 1e-30)))


@dataclasses.dataclass(frozen=True, eq=False)
class L2Pool(NormPool):
    """`NormPool` for p = 2, by squares, which is faster."""

    p: float = 2.0

    def apply(self, *inputs: Tensor) -> Tensor:
        def by_stock_ops(x: Tensor) -> Tensor:
            mean = AveragePool(self.window, self.strides).apply(ops.square(x))
            return norms.safe_sqrt(mean) * math.sqrt(math.prod(self.window))

        return fused.l2_pool(inputs[0], self.window, self.strides, by_stock_ops)

    def rounding(self, shape: Shape) -> Rounding:
        return Rounding(math.prod(self.window) + 8, 0.0, 1.0, _LOST_SQUARES, largest=SQUARED)


@dataclasses.dataclass(frozen=True, eq=False)
class L2Norm(Primitive):
    """The L2 norm along `axes`."""

    axes: tuple[int, ...]
    keepdims: bool

    def apply(self, *inputs: Tensor) -> Tensor:
        return norms.safe_sqrt(ops.sum(ops.square(*inputs), self.axes, keepdims=self.keepdims))

    def gain(self, shape: Shape) -> Gain:
        return Gain(1.0)

    def rounding(self, shape: Shape) -> Rounding:
        return Rounding(8, 0.0, 1.0, _LOST_SQUARES, self.axes, largest=SQUARED)


@dataclasses.dataclass(frozen=True, eq=False)
class Softmax(Primitive):
    """`"softmax"`, `"log_softmax"` or `"sparsemax"` along `axes`."""

    kind: str
    axes: tuple[int, ...]

    def apply(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if self.kind == "sparsemax":
            return ops.sparsemax(x, *self.axes)
        shifted = x - ops.stop_gradient(ops.max(x, self.axes, keepdims=True))
        total = ops.sum(ops.exp(shifted), self.axes, keepdims=True)
        return ops.exp(shifted) / total if self.kind == "softmax" else shifted - ops.log(total)

    def gain(self, shape: Shape) -> Gain:
        """The Jacobian of log-softmax, I − 1pᵀ, is a projection of norm ‖1‖·‖p‖."""
        return Gain({"softmax": 0.5, "sparsemax": 1.0}.get(self.kind) or self._root(shape))

    def rounding(self, shape: Shape) -> Rounding:
        of_input = 1.0 if self.kind == "softmax" else self._root(shape)
        # Keras's sparsemax divides by 0 once x − 1 rounds to x.
        largest = 2.0**26 if self.kind == "sparsemax" else math.inf
        # XLA may compute x twice, and round it apart. Then x − max(x) can overflow the exponential.
        return Rounding(32, of_input, 0.0, 1.0, self.axes, largest, single=True, largest_error=32)

    def _root(self, shape: Shape) -> float:
        if None in (sizes := [shape[axis] for axis in self.axes]):
            raise NoBound("its constant or its error grows with a size that is unknown")
        return rounded_up(math.sqrt(math.prod(size or 1 for size in sizes)))


@dataclasses.dataclass(frozen=True, eq=False)
class Declared(Primitive):
    """A user's own function, with the gain that they vouch for. One without can only be run."""

    function: Callable[..., Any]
    declared: Gain | None = None
    broadcasts: bool = False

    def apply(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)

    def gain(self, shape: Shape) -> Gain:
        if self.declared is None:
            raise NoBound("no Lipschitz constant is known for it")
        return self.declared

    def rounding(self, shape: Shape) -> Rounding | None:
        gain = self.gain(shape)
        if gain.roundings is None:
            return Rounding(
                16, gain.constant, 1.0, max(gain.offset, 1.0), None, SQUARED, single=True
            )
        of_input, of_output = (0.0, 2.0) if gain.keeps_norm else (gain.constant, 1.0)
        stated = Rounding(gain.roundings, of_input, of_output, gain.offset, largest=SQUARED)
        return stated if gain.roundings else None


@dataclasses.dataclass(frozen=True, eq=False)
class Distributed(Primitive):
    """Another primitive, applied to each slice along axis 1, as by `TimeDistributed`."""

    inner: Primitive
    broadcasts: bool = False

    def apply(self, *inputs: Tensor) -> list[Tensor]:
        batch, steps, *_ = ops.shape(inputs[0])
        merged = [ops.reshape(x, (batch * steps, *ops.shape(x)[2:])) for x in inputs]
        results = keras.tree.flatten(self.inner.apply(*merged))
        return [ops.reshape(y, (batch, steps, *ops.shape(y)[1:])) for y in results]

    def gain(self, shape: Shape) -> Gain:
        return self.inner.gain((None, *shape[2:]))

    def rounding(self, shape: Shape) -> Rounding | None:
        inner = self.inner.rounding((None, *shape[2:]))
        return inner and dataclasses.replace(
            inner, axes=inner.axes and tuple(a + 1 for a in inner.axes)
        )

    def outputs(self, inputs: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        results = self.inner.outputs([one_slice(x) for x in inputs])
        return [keras.KerasTensor((*inputs[0].shape[:2], *y.shape[1:]), y.dtype) for y in results]


def one_slice(x: Any, axes: int = 1) -> keras.KerasTensor:
    """A symbolic tensor like `x`, without this many axes after the batch axis."""
    return keras.KerasTensor((*x.shape[:1], *x.shape[1 + axes :]), x.dtype)
