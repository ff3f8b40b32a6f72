"""Affine primitives that average: over whole axes, over windows, and between pixels."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor, tracing
from deel_style_lip.core.layer import Gain, rounded_up, scaled
from deel_style_lip.core.operators import borders, layout
from deel_style_lip.linalg import norms
from deel_style_lip.program.primitives import base
from deel_style_lip.program.primitives.base import NoBound, Primitive, Rounding

_LONGEST_RESIZE = 4096  # pixels on one axis, whose interpolation is measured as a dense matrix


@dataclasses.dataclass(frozen=True, eq=False)
class Reduction(Primitive):
    """The sum of the n entries along `axes`, over n^`exponent`: 0 for a sum, and 1 for a mean."""

    axes: tuple[int, ...]
    keepdims: bool
    exponent: float

    def apply(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if self.exponent == 1:
            return ops.mean(x, self.axes, keepdims=self.keepdims)
        total, sizes = ops.sum(x, self.axes, keepdims=self.keepdims), self._sizes(x.shape)
        if None not in sizes or not self.exponent:
            return scaled(total, math.prod(size or 1 for size in sizes) ** -self.exponent)
        # Counted in integers, since float32 stops counting at 2²⁴.
        count = ops.sum(ops.ones_like(x[..., :1], "int32"), self.axes, keepdims=self.keepdims)
        return total / ops.cast(count, x.dtype) ** self.exponent

    def gain(self, shape: Shape) -> Gain:
        sizes = self._sizes(shape)
        if None in sizes and self.exponent < 0.5:
            raise NoBound("its constant grows with a size that is unknown")
        return Gain(rounded_up(math.prod(size or 1 for size in sizes) ** (0.5 - self.exponent)))

    def rounding(self, shape: Shape) -> Rounding:
        return Rounding(8, self.gain(shape).constant, axes=self.axes)

    def _sizes(self, shape: Shape) -> list[int | None]:
        return [shape[axis] for axis in self.axes]


@dataclasses.dataclass(frozen=True, eq=False)
class Centering(Primitive):
    """x less its mean along `axes`, which is a projection."""

    axes: tuple[int, ...]

    def apply(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return x - ops.mean(x, self.axes, keepdims=True)

    def gain(self, shape: Shape) -> Gain:
        return Gain(1.0)

    def rounding(self, shape: Shape) -> Rounding:
        return Rounding(8, 1.0, axes=self.axes)


@dataclasses.dataclass(frozen=True, eq=False)
class AveragePool(Primitive):
    """The mean of each window of a channels-last tensor. Padding is not averaged in."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str = "valid"

    def apply(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        # Over three axes LiteRT has no such op, and TensorFlow has none in float64.
        has_op = backend.dtype_of(x) != "float64" and tracing.custom_ops_allowed()
        if len(self.window) < 3 or has_op or self.padding == "same":
            return ops.average_pool(x, self.window, self.strides, self.padding, "channels_last")
        return by_axis(
            lambda parts: sum(parts[1:], parts[0]) / len(parts), x, self.window, self.strides
        )

    def gain(self, shape: Shape) -> Gain:
        """Each output's weights sum to 1, so the squared norm is at most one pixel's weight."""
        heaviest = borders.window_overlap(self.window, self.strides) ** 2 / math.prod(self.window)
        if self.padding == "same":
            heaviest = math.prod(map(_heaviest_pixel, shape[1:-1], self.window, self.strides))
        return Gain(rounded_up(math.sqrt(heaviest)))

    def rounding(self, shape: Shape) -> Rounding:
        return Rounding(math.prod(self.window) + 4, self.gain(shape).constant)


def by_axis(
    combine: Callable[[list[Tensor]], Tensor],
    x: Tensor,
    window: Sequence[int],
    strides: Sequence[int],
) -> Tensor:
    """Pools one axis after another; `combine` gets the pixels at each place in the window."""
    for axis, (size, stride) in enumerate(zip(window, strides, strict=True), 1):
        x = combine(layout.taps(x, axis, size, stride))
    return x


def _heaviest_pixel(size: int | None, window: int, stride: int) -> float:
    """Padding is not averaged in, so the pixels near a border weigh more."""
    if size is None:  # from the last of these on, the ends are independent and the pattern repeats
        return max(_heaviest_pixel(n, window, stride) for n in range(1, 4 * window + 2 * stride))
    starts = np.arange(0, size, stride)
    starts -= max(starts[-1] + window - size, 0) // 2
    first, last = np.maximum(starts, 0), np.minimum(starts + window, size)
    entering, leaving = (np.bincount(end, 1 / (last - first), size + 1) for end in (first, last))
    return float(np.cumsum(entering - leaving).max())


@dataclasses.dataclass(frozen=True, eq=False)
class Resize(Primitive):
    """An interpolation of images, which is linear and acts on each axis alone.

    Attributes:
        sizes: the height and the width, each as a pair: before and after.
        factors: those of an enlargement, which may be all that is known of the sizes.
    """

    function: Callable[[Tensor], Tensor]
    sizes: tuple[tuple[int | None, int | None], ...]
    method: str
    antialias: bool = False
    factors: tuple[int, ...] = ()

    def apply(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    def gain(self, shape: Shape) -> Gain:
        return Gain(self._measured[0])

    def rounding(self, shape: Shape) -> Rounding:
        _, magnitude, count = self._measured
        return Rounding(count, magnitude, single=True)

    @functools.cached_property
    def _measured(self) -> tuple[float, float, int]:
        """The norm, that of the weights' magnitudes, and the number of roundings."""
        if self.method == "bilinear" and {factor.bit_count() for factor in self.factors} == {1}:
            # The weights are then exact: each pixel's sum to the factor, and each output's to 1.
            return rounded_up(math.sqrt(math.prod(self.factors))), math.prod(self.factors), 32
        norm, magnitude, count = 1.0, 1.0, 16
        for size, resized in self.sizes:
            if not (size and resized and max(size, resized) <= _LONGEST_RESIZE):
                raise NoBound(f"it needs known sizes of at most {_LONGEST_RESIZE} pixels")
            impulses = np.eye(size, dtype="float32")[None, :, None, :]
            options = {"antialias": self.antialias, "data_format": "channels_last"}
            with backend.full_precision():
                responses = ops.image.resize(impulses, (resized, 1), self.method, **options)
            matrix = base.array(responses)[0, :, 0]
            norm *= norms.proven_norm(matrix) * (1 + 1e-5)  # for the rounding of the responses
            # A pixel of weight 0 is read too, and the weights come from rounded coordinates.
            magnitude *= norms.proven_norm(np.abs(matrix)) + math.sqrt(1 + resized / size)
            count += 4 * (int(np.count_nonzero(matrix, axis=1).max()) + size)
        return norm, magnitude, count
