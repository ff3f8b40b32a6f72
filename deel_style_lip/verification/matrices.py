"""The matrices of affine primitives, in float64, read off their own results."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops
from scipy import sparse

from deel_style_lip import backend
from deel_style_lip.core import operators
from deel_style_lip.program.primitives import affine, averages
from deel_style_lip.program.primitives.base import Primitive
from deel_style_lip.program.primitives.piecewise import NEGATIVE, Move

MOST_ENTRIES = 2**24  # of one matrix. That is also as far as float32 can number places
_MOST_PROBED = 2**28  # the inputs times the outputs, where each input is tried alone
_BY_PROBING = (affine.Contraction, affine.Difference, averages.Reduction, averages.Centering)

Shape = tuple[int, ...]  # with a first axis, along which the primitive is repeated
Matrix = tuple[sparse.csr_array, np.ndarray]  # on all the inputs in a row, and the bias


def matrix_of(
    primitive: Primitive, inputs: list[Shape], outputs: list[Shape], dtype: str
) -> Matrix | None:
    """That to all the outputs in a row, or `None` if the primitive is not affine or too large."""
    size, output = sum(map(math.prod, inputs)), outputs[0]
    if max(size, sum(map(math.prod, outputs))) >= MOST_ENTRIES:
        return None
    if isinstance(primitive, Move):
        return _moved(primitive.apply, inputs, dtype)
    if isinstance(primitive, affine.Cast) or primitive is NEGATIVE:
        return weighted(inputs, output, [-1.0 if primitive is NEGATIVE else 1.0], None)
    if isinstance(primitive, affine.Scale):
        return weighted(inputs, output, [primitive.factor], primitive.shift)
    if isinstance(primitive, affine.Sum):
        return weighted(inputs, output, list(primitive.weights), None)
    matrix, bias = None, None
    if isinstance(primitive, affine.Linear):
        matrix, bias = _of_a_kernel(primitive, inputs[0], output), primitive.bias
    elif isinstance(primitive, averages.AveragePool):
        matrix = _of_windows(primitive, inputs[0], output)
    elif isinstance(primitive, _BY_PROBING) and size * max(size, math.prod(output)) <= _MOST_PROBED:
        matrix = sparse.kron(sparse.eye_array(output[0]), _probed(primitive.apply, inputs[0][1:]))
    return None if matrix is None else (sparse.csr_array(matrix), column(bias, output))


def column(constant: Any, shape: Shape) -> np.ndarray:
    """A constant, or 0 for `None`, broadcast to a shape and flattened."""
    values = np.asarray(0 if constant is None else constant, np.float64)
    return np.broadcast_to(values, shape).reshape(-1, 1)


def numbered(shapes: list[Shape]) -> list[np.ndarray]:
    """Arrays of these shapes whose entries are their places in one row, from 0."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = np.split(np.arange(ends[-1]), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def selection(places: np.ndarray, size: int, weights: Any = 1.0) -> sparse.csr_array:
    """The matrix that takes these places of a vector, and 0 for a place of −1."""
    rows = np.flatnonzero(places.ravel() >= 0)
    values = column(weights, places.shape)[rows, 0]
    return sparse.csr_array((values, (rows, places.ravel()[rows])), (places.size, size))


def weighted(inputs: list[Shape], output: Shape, weights: list[Any], shift: Any) -> Matrix:
    """A sum of inputs that broadcast."""
    size, pairs = sum(map(math.prod, inputs)), zip(numbered(inputs), weights, strict=True)
    first, *others = (selection(np.broadcast_to(x, output), size, w) for x, w in pairs)
    return sum(others, first), column(shift, output)


def _moved(function: Callable[..., Any], inputs: list[Shape], dtype: str = "float32") -> Matrix:
    def result(arrays: list[np.ndarray]) -> np.ndarray:
        moved = function(*(ops.convert_to_tensor(x.astype(dtype), dtype) for x in arrays))
        parts = moved if isinstance(moved, list | tuple) else [moved]
        return np.concatenate([np.asarray(part, np.float64).ravel() for part in parts])

    places = numbered(inputs)
    constants = result([0 * x for x in places])  # those of a padding
    sources = np.rint(result([x + 1 for x in places]) - constants).astype(int) - 1
    return selection(sources, sum(x.size for x in places)), constants[:, None]


def _of_a_kernel(linear: affine.Linear, source: Shape, output: Shape) -> Any:
    """A sum over the taps: which pixel the tap reads, times how it mixes the channels."""
    operator, kernel = linear.operator, np.asarray(linear.kernel, np.float64)
    pixels = math.prod((source if isinstance(operator, operators.Transposed) else output)[:-1])
    if pixels * kernel.size > MOST_ENTRIES:
        return None
    if isinstance(operator, operators.Dense):
        return sparse.kron(sparse.eye_array(pixels), sparse.csr_array(kernel.T), "csr")
    sliding: Any = operator
    counts = {"filters", "groups", "depth_multiplier"} & sliding.config().keys()
    single = dataclasses.replace(sliding, **dict.fromkeys(counts, 1))
    taps = np.eye(math.prod(sliding.kernel_size), dtype="float32")
    taps = taps.reshape(-1, *sliding.kernel_size, 1, 1)
    blocks = sliding.by_group(kernel)
    if not isinstance(operator, operators.Transposed):
        blocks = blocks.swapaxes(-1, -2)
    parts = []
    for tap, groups in zip(taps, blocks.reshape(-1, *blocks.shape[-3:]), strict=True):
        reads, _ = _moved(lambda x: single.apply(x, tap), [(*source[:-1], 1)])  # noqa: B023
        parts.append(sparse.kron(reads, sparse.block_diag(list(groups)), "coo"))
    values, rows, columns = map(
        np.concatenate, zip(*((p.data, p.row, p.col) for p in parts), strict=True)
    )
    return sparse.csr_array((values, (rows, columns)), parts[0].shape)


def _of_windows(pool: averages.AveragePool, source: Shape, output: Shape) -> Any:
    if math.prod(output) * math.prod(pool.window) > MOST_ENTRIES:
        return None
    places = windows(numbered([source])[0], pool.window, pool.strides, pool.padding, "constant")
    places = places.reshape(-1, places.shape[-1])
    shares = 1 / (places >= 0).sum(axis=1, keepdims=True)
    summing = sparse.kron(sparse.eye_array(len(places)), np.ones((1, places.shape[1])), "csr")
    return summing @ selection(places, math.prod(source), shares)


def windows(
    places: np.ndarray, window: Shape, strides: Shape, padding: str, mode: Any = "edge"
) -> np.ndarray:
    """The places that each output of a pooling reads, along a new last axis.

    In the padding stands the nearest pixel, or −1 with the mode `"constant"`.
    """
    margins = [(0, 0)] * places.ndim
    for axis, (extent, stride) in enumerate(zip(window, strides, strict=True), 1):
        missing = max(extent - (places.shape[axis] % stride or stride), 0) * (padding == "same")
        margins[axis] = (missing // 2, missing - missing // 2)
    axes: Any = tuple(range(1, len(window) + 1))
    padded = np.pad(places + 1, margins, mode) - 1
    views = np.lib.stride_tricks.sliding_window_view(padded, window, axes)
    views = views[:, *(slice(None, None, stride) for stride in strides)]
    return views.reshape(*views.shape[: places.ndim], -1)


def _probed(function: Callable[..., Any], sample: Shape) -> Any:
    """Applies a linear function to each unit vector."""
    size, parts = math.prod(sample), []
    for start in range(0, size, 256):
        units = np.eye(min(256, size - start), size, start).reshape(-1, *sample)
        with backend.float64_allowed():
            results = np.asarray(function(ops.convert_to_tensor(units, "float64")))
        parts.append(sparse.csr_array(results.reshape(len(units), -1)))
    return sparse.vstack(parts).T
