"""Affine primitives that compute: products with a kernel, scalings and sums."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.layer import Gain, rounded_up
from deel_style_lip.core.operators import Operator
from deel_style_lip.linalg import norms
from deel_style_lip.program.primitives import base
from deel_style_lip.program.primitives.base import Primitive, Rounding

_SUBNORMAL = float(np.finfo(np.float32).tiny)
# A runtime may read subnormal weights as 0. Counted in roundings, this covers 2³¹ of them in a row.
_FLUSHED_WEIGHTS = _SUBNORMAL * 2.0 ** (24 + 31)
_LONGEST_MATRIX = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Linear(Primitive):
    """A dense layer or a convolution of a channels-last tensor, and its bias.

    Attributes:
        uncertainty: how far from this map the model's own may be, in norm and counted in roundings,
            where the model computes its kernel anew in each call.
    """

    operator: Operator
    kernel: np.ndarray
    bias: np.ndarray | None = None
    uncertainty: float = 0.0

    def apply(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        y = self.operator.apply(x, base.like(self.kernel, x))
        return y if self.bias is None else ops.add(y, base.like(self.bias, y))

    @functools.cached_property
    def matrix_bound(self) -> float:
        """A bound on the map of any part of the kernel, and so on each partial sum."""
        return self.operator.matrix_bound(self.kernel)

    @functools.cached_property
    def norm(self) -> float:
        return self.operator.norm(self.kernel, self.matrix_bound)

    def gain(self, shape: Shape) -> Gain:
        return Gain(self.norm)

    def rounding(self, shape: Shape) -> Rounding:
        terms = self.operator.terms(self.kernel.shape)
        return _sum_of_products(terms, self.matrix_bound, self.uncertainty, self.bias)

    def stock(self, name: str) -> Callable[..., Any]:
        layer = self.operator.stock_layer(self.kernel, self.bias, name)
        return functools.partial(self.operator.around, layer)

    def outputs(self, inputs: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        return [keras.KerasTensor(self.operator.output_shape(x.shape), x.dtype) for x in inputs]


@dataclasses.dataclass(frozen=True, eq=False)
class Contraction(Primitive):
    """`einsum(equation, x, kernel)`, where the kernel has every axis that is summed over."""

    equation: str
    kernel: np.ndarray
    uncertainty: float = 0.0

    def apply(self, *inputs: Tensor) -> Tensor:
        return ops.einsum(self.equation, *inputs, base.like(self.kernel, *inputs))

    @functools.cached_property
    def _matrices(self) -> np.ndarray:
        """One for each place along the axes that the input, the kernel and the output share."""
        source, own, result = self.equation.replace("->", ",").split(",")
        roles = [(letter not in result) + 2 * (letter not in source) for letter in own]
        axes = [[axis for axis, role in enumerate(roles) if role == part] for part in range(3)]
        sizes = [math.prod(self.kernel.shape[axis] for axis in part) for part in axes]
        return self.kernel.transpose(sum(axes, [])).reshape(sizes)

    @functools.cached_property
    def _norm(self) -> float:
        return norms.proven_norm(self._matrices)

    def gain(self, shape: Shape) -> Gain:
        return Gain(self._norm)

    def rounding(self, shape: Shape) -> Rounding:
        return _sum_of_products(self._matrices.shape[1], self._norm, self.uncertainty, None)


def _sum_of_products(terms: int, norm: float, uncertainty: float, bias: Any) -> Rounding:
    """Each partial sum is the map of a part of the input, perhaps added to the bias."""
    count = norms.roundings_of_products(terms) + 2  # a compiler may add the bias to a later one
    of_input = norm + uncertainty / count + _FLUSHED_WEIGHTS
    return Rounding(count, of_input, absolute=base.root_mean_square(bias))


@dataclasses.dataclass(frozen=True, eq=False)
class Scale(Primitive):
    """x·`factor` + `shift`, entry by entry. Both broadcast.

    Attributes:
        cancelled: the size of what the model adds up to get `shift`, if that is more than `shift`.
    """

    factor: Any = 1.0
    shift: Any = None
    cancelled: Any = None

    broadcasts = True

    @property
    def _multiplies(self) -> bool:
        return np.shape(self.factor) != () or self.factor != 1

    def apply(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        x = ops.multiply(x, base.like(self.factor, x)) if self._multiplies else x
        return x if self.shift is None else ops.add(x, base.like(self.shift, x))

    def gain(self, shape: Shape) -> Gain:
        return Gain(rounded_up(base.largest(self.factor)) if self._multiplies else 1.0)

    def rounding(self, shape: Shape) -> Rounding:
        if not self._multiplies and self.cancelled is None:
            return Rounding(2, of_output=1.0)
        # The count allows for a factor that the model computes, as by a root and a division.
        added = base.root_mean_square(self.shift if self.cancelled is None else self.cancelled)
        flushed = ((np.abs(self.factor) < 2 * _SUBNORMAL) & (self.factor != 0)).any()
        return Rounding(8, _FLUSHED_WEIGHTS * bool(flushed), 1.0, 2 * added)


def scaling(factor: float) -> list[Primitive]:
    """The primitives of a product with a number, which are none if that is 1."""
    return [] if factor == 1 else [Scale(factor)]


@dataclasses.dataclass(frozen=True, eq=False)
class Sum(Primitive):
    """The sum of its inputs, each times its weight."""

    weights: tuple[Any, ...]
    broadcasts: bool = True

    def apply(self, *inputs: Tensor) -> Tensor:
        terms = [Scale(weight).apply(x) for weight, x in zip(self.weights, inputs, strict=True)]
        if not self.broadcasts and None in tuple(inputs[0].shape[1:]):
            return ops.sum(ops.stack(terms, axis=1), axis=1)  # which fails on unequal sizes
        return functools.reduce(ops.add, terms)

    def gain(self, shape: Shape) -> Gain:
        sizes = [base.largest(weight) for weight in self.weights]
        if set(sizes) == {1}:
            return Gain(1.0)
        return Gain(rounded_up(sum(sizes)), weights=tuple(size / sum(sizes) for size in sizes))

    def rounding(self, shape: Shape) -> Rounding:
        # The spare roundings are for a compiler that reorders the sum with its neighbours.
        return Rounding(len(self.weights) + 8, self.gain(shape).constant)


@dataclasses.dataclass(frozen=True, eq=False)
class Difference(Primitive):
    """The differences of neighbours along an axis, taken `order` times."""

    order: int
    axis: int

    def apply(self, *inputs: Tensor) -> Tensor:
        return ops.diff(*inputs, self.order, self.axis)

    def gain(self, shape: Shape) -> Gain:
        size = shape[self.axis]
        if size is None or not self.order < size <= _LONGEST_MATRIX:
            return Gain(2.0**self.order)
        return Gain(norms.proven_norm(np.diff(np.eye(size), self.order)))

    def rounding(self, shape: Shape) -> Rounding:
        return Rounding(self.order + 2, 2.0**self.order)


@dataclasses.dataclass(frozen=True, eq=False)
class Cast(Primitive):
    """A change between float32 and float64."""

    dtype: str

    def apply(self, *inputs: Tensor) -> Tensor:
        return ops.cast(*inputs, self.dtype)

    def gain(self, shape: Shape) -> Gain:
        return Gain(1.0)

    def rounding(self, shape: Shape) -> Rounding:
        return Rounding(1, of_output=1.0)


def cast(x: Any, dtype: str) -> list[Primitive]:
    """The primitives that bring `x` to a dtype, or to float32 in place of 16 bits."""
    dtype = backend.at_least_float32(dtype)
    return [] if x.dtype == dtype else [Cast(dtype)]
