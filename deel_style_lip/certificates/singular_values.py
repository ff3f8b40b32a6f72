"""The singular values of a model's dense layers and convolutions."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import keras
import numpy as np

from deel_style_lip.certificates import folding
from deel_style_lip.core import operators
from deel_style_lip.core.layer import LipschitzLayer
from deel_style_lip.linalg import convolution_norm
from deel_style_lip.program import walk
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.rules import kernels
from deel_style_lip.program.walk import Call

_MOST_PRODUCTS = 2**31  # for one convolution, over all frequencies: a second or two
_UNKNOWN_SIZE = 16  # the output pixels per axis that stand for an unknown size


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SingularValues:
    """Those of one layer's linear map, without its activation. They are no bound.

    Attributes:
        values: in falling order, each distinct frequency of a convolution once.
        exact: true for a dense layer, and for a convolution that is circular or 1×1. Otherwise
            they are those of the same kernel under circular padding, at fewer frequencies if the
            layer is very wide.
    """

    values: np.ndarray
    exact: bool

    @property
    def largest(self) -> float:
        return float(self.values[0])

    @property
    def smallest(self) -> float:
        return float(self.values[-1])

    def __repr__(self) -> str:
        kind = "exact" if self.exact else "sampled"
        return f"<singular values from {self.smallest:.6g} to {self.largest:.6g}, {kind}>"


def singular_values(model: keras.Layer) -> dict[str, SingularValues]:
    """The singular values of each dense layer and convolution, by the names of `lipschitz_bound`.

    A layer whose values are all equal keeps the norm of the gradient. For an SLL block they are
    those of its inner map.

    >>> from deel_style_lip.layers import OrthoConv2D
    >>> model = keras.Sequential([keras.Input((8, 8, 3)), OrthoConv2D(4, 3, name="first")])
    >>> found = singular_values(model)["first"]
    >>> round(found.smallest, 4), round(found.largest, 4), found.exact
    (1.0, 1.0, True)
    """
    return {name: of_call(call) for name, call in linear_calls(model).items()}


def linear_calls(model: keras.Layer, names: Collection[str] | None = None) -> dict[str, Call]:
    """The first call of each dense layer and convolution, or of those that are named."""
    found: dict[str, Call] = {}
    for call in walk.trace(model).calls:
        layer = call.operation
        if _is_ours(call) or (kernels.has_kernel(call) and not layer.quantization_mode):
            found.setdefault(call.name, call)
    if names is None:
        return found
    chosen = {key: call for key, call in found.items() if {key, call.operation.name} & set(names)}
    if unknown := set(names) - {*chosen, *(call.operation.name for call in chosen.values())}:
        raise ValueError(
            f"Model {model.name!r} has no dense layer or convolution named {sorted(unknown)}, only "
            f"{list(found)}."
        )
    return chosen


def of_call(call: Call) -> SingularValues:
    """For one of `linear_calls`."""
    operator, kernel = _linear_map(call)
    shape = call.inputs[0].shape
    if getattr(call.operation, "data_format", None) == "channels_first":
        shape = (shape[0], *shape[2:], shape[1])
    return _singular_values(operator, kernel, shape)


def of_free_kernel(call: Call) -> np.ndarray:
    """Those of the kernel as a matrix, before any constraint, for one of `linear_calls`."""
    kernel = _finite(call, call.operation.kernel) if _is_ours(call) else _linear_map(call)[1]
    return np.linalg.svd(kernel.reshape(-1, kernel.shape[-1]), compute_uv=False)


def _is_ours(call: Call) -> bool:
    return isinstance(call.operation, LipschitzLayer) and call.operation.has_kernel


def _linear_map(call: Call) -> tuple[operators.Operator, np.ndarray]:
    layer = call.operation
    ours = _is_ours(call)
    parts = (
        [(layer.operator.channels_last(), layer.effective_kernel)]
        if ours
        else kernels.factors(call)
    )
    first, *rest = (Linear(operator, _finite(call, read())) for operator, read in parts)
    whole = folding.separable(first, *rest) if rest else first
    assert whole is not None
    return whole.operator, whole.kernel


def _finite(call: Call, kernel: Any) -> np.ndarray:
    values = np.asarray(kernel, np.float64)
    if not np.isfinite(values).all():
        raise ValueError(f"The weights of layer {call.name!r} are not finite.")
    return values


def _singular_values(
    operator: operators.Operator, kernel: np.ndarray, input_shape: tuple
) -> SingularValues:
    matrices, exact = kernel, True
    if isinstance(operator, operators.Sliding):
        phases = convolution_norm.unit_stride(operator.by_group(matrices), operator.tap_strides)
        taps = phases.shape[: operator.rank]
        wanted = _frequencies(operator, taps, input_shape)
        grid = list(wanted)
        cost = phases[(0,) * operator.rank].size * min(phases.shape[-2:])
        while math.prod(grid) * cost > _MOST_PRODUCTS and max(grid) > 1:
            grid[np.argmax(grid)] //= 2
        matrices = _transform(phases, grid)
        pointwise = max(operator.kernel_size + operator.strides) == 1
        circular = operator.padding == "circular" and _is_whole_circle(operator, input_shape)
        exact = pointwise or (circular and grid == wanted)
    values = np.linalg.svd(matrices, compute_uv=False)
    return SingularValues(np.sort(values, axis=None)[::-1], exact)


def _frequencies(operator: operators.Sliding, taps: tuple, input_shape: tuple) -> list[int]:
    """How many there are on each axis. A dilation that divides the size leaves fewer."""
    transposed = isinstance(operator, operators.Transposed)
    coarse = operator.sizes(input_shape if transposed else operator.output_shape(input_shape))
    counts = []
    for count, size, stride, dilation in zip(
        taps, coarse, operator.strides, operator.dilation_rate, strict=True
    ):
        size, spacing = size or _UNKNOWN_SIZE, dilation // math.gcd(stride, dilation)
        counts.append(size // math.gcd(size, spacing) if count > 1 else 1)
    return counts


def _is_whole_circle(operator: operators.Sliding, input_shape: tuple) -> bool:
    """Whether the windows read each pixel of a circle of known size."""
    sizes = operator.sizes(input_shape)
    even = isinstance(operator, operators.Transposed) or operators.layout.divides(
        operator.strides, sizes
    )
    covered = tuple(map(min, operator.kernel_size, operator.tap_strides)) == operator.strides
    return None not in sizes and even and covered


def _transform(kernel: np.ndarray, grid: list[int]) -> np.ndarray:
    """The kernel's DFT. On a circle that is shorter than the kernel, taps fall on each other."""
    for axis, size in enumerate(grid):
        steps = np.arange(size // 2 + 1 if axis == 0 else size)  # the others mirror these
        waves = np.exp(2j * np.pi / size * np.outer(steps, np.arange(kernel.shape[axis])))
        kernel = np.moveaxis(np.tensordot(waves, kernel, (1, axis)), 0, axis)
    return kernel
