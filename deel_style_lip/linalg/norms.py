"""Norms that survive zeros, overflow, underflow and long sums.

Here and in the rest of `linalg`, a matrix may also be a stack of them, along leading axes.
One whose sizes are unknown must be tall.
"""

import math
from collections.abc import Callable

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor

# The rounding errors of equal terms do not cancel: summed in one run, 8,000 of them are off by
# 1e-4 in float32, ten times what a layer's constant may be. Runs of this length stay near 1e-6.
_RUN = 128
_THIN = 64  # columns, below which a product is summed in one run
_MATRIX = (-2, -1)


def nonzero(x: Tensor) -> Tensor:
    """`x` with 1 in place of 0, to divide by."""
    return ops.where(ops.equal(x, 0), 1.0, x)


def safe_sqrt(x: Tensor) -> Tensor:
    """The square root, with gradient 0 instead of infinity at 0."""
    return ops.where(ops.equal(x, 0), 0.0, ops.sqrt(nonzero(x)))


def peak(x: Tensor, axis: int | tuple[int, ...] = _MATRIX) -> Tensor:
    """A constant to divide by before squaring: the largest magnitude, or 1 if that is 0.

    It is capped so that its reciprocal, which compilers like to multiply by, is a normal number.
    """
    largest = ops.max(ops.abs(ops.stop_gradient(x)), axis=axis, keepdims=True)
    return ops.minimum(nonzero(largest), 1 / (4 * float(np.finfo(backend.dtype_of(x)).tiny)))


def frobenius(x: Tensor) -> Tensor:
    """The Frobenius norm of a matrix whose squares are in range, as a 1×1 matrix."""
    return ops.sqrt(ops.sum(ops.square(x), axis=_MATRIX, keepdims=True))


def unit_columns(x: Tensor) -> Tensor:
    """Scales each column of a matrix to norm 1. Zero stays zero.

    >>> ops.convert_to_numpy(unit_columns(ops.array([[3e30], [4e30]]))).round(6).ravel()
    array([0.6, 0.8], dtype=float32)
    """
    x = x / peak(x, axis=-2)
    return x / ops.sqrt(nonzero(ops.expand_dims(long_sum(ops.square(x), -2), -2)))


def as_matrix(name: str, matrix: Tensor) -> Tensor:
    """Checks a user's matrix and returns it as a tensor of at least float32."""
    matrix = backend.widened(matrix)
    if len(matrix.shape) != 2 or not all(matrix.shape):
        raise ValueError(
            f"`{name}` must be 2-D, with known sizes above 0, but has shape {tuple(matrix.shape)}."
        )
    return matrix


def transposed(matrix: Tensor) -> Tensor:
    rank = len(matrix.shape)
    return ops.transpose(matrix, (*range(rank - 2), rank - 1, rank - 2))


def tall(matrix: Tensor, like: Tensor | None = None) -> Tensor:
    """Transposes a wide matrix; with `like`, does to `matrix` what that would do to `like`."""
    return transposed(matrix) if is_wide(matrix if like is None else like) else matrix


def as_tall(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    """Applies a map of tall matrices to any matrix."""
    return tall(function(tall(matrix)), like=matrix)


def is_wide(matrix: Tensor) -> bool:
    rows, columns = matrix.shape[-2:]
    return rows is not None and rows < columns


def small_side(matrix: Tensor) -> Tensor:
    """The lesser of its two sizes: an integer, where that is known."""
    return ops.shape(matrix)[-2 if is_wide(matrix) else -1]


def gram(matrix: Tensor) -> Tensor:
    """WᵀW. Libraries sum a wide product in blocks, but a thin one in a single run."""
    rows, columns = ops.shape(matrix)[-2:]
    if matrix.shape[-2] is None:
        return backend.branch(
            (columns < _THIN) | (rows > _RUN**2),
            lambda: ops.cast(_product(ops.cast(matrix, "float64")), matrix.dtype),
            lambda: _product(matrix),
        )
    if columns < _THIN and rows > 2 * _RUN:
        return long_sum(_product(_blocks(matrix, -2)), -3)
    if rows > _RUN**2:  # the run of those blocks is itself too long
        return gram(matrix[..., : rows // 2, :]) + gram(matrix[..., rows // 2 :, :])
    return _product(matrix)


def _product(matrix: Tensor) -> Tensor:
    return backend.precise_matmul(transposed(matrix), matrix)


def long_sum(x: Tensor, axis: int) -> Tensor:
    """The sum over an axis counted from the end, taken in short runs."""
    if x.shape[axis] is None:
        return ops.cast(ops.sum(ops.cast(x, "float64"), axis=axis), x.dtype)
    while x.shape[axis] > 2 * _RUN:
        x = ops.sum(_blocks(x, axis), axis=axis)
    return ops.sum(x, axis=axis)


def _blocks(x: Tensor, axis: int) -> Tensor:
    """Splits an axis counted from the end into runs, filling the last with zeros."""
    before, after = tuple(x.shape[:axis]), tuple(x.shape[axis:][1:])
    if missing := -x.shape[axis] % _RUN:
        x = ops.pad(x, [(0, 0)] * len(before) + [(0, missing)] + [(0, 0)] * len(after))
    return ops.reshape(x, (*before, -1, _RUN, *after))


def proven_norm(matrices: np.ndarray) -> float:
    """An upper bound, in float64, on the largest singular value in a stack of matrices.

    >>> 5 < proven_norm(np.array([[3.0, 4.0]])) < 5 + 1e-9
    True
    """
    stack = np.array(matrices, dtype=np.float64)  # the one copy: a kernel can take a gigabyte
    if stack.shape[-2] < stack.shape[-1]:
        stack = stack.swapaxes(-1, -2)
    largest = float(np.maximum(stack.max(), -stack.min()))
    if largest == 0 or not math.isfinite(largest):
        return largest
    stack /= largest
    top = np.linalg.eigvalsh(stack.swapaxes(-1, -2) @ stack).max()
    # The product and the eigenvalues each err by at most about rows * columns roundings.
    slack = 4 * (stack.shape[-2] * stack.shape[-1] + 64) * np.finfo(np.float64).eps
    return largest * math.sqrt(top) * float(1 + slack)


def roundings_of_products(terms: int) -> int:
    """One for each term of a sum and for a bias. The products together weigh the root of that."""
    return terms + math.isqrt(terms) + 2
