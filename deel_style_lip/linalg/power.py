"""The largest singular value: estimated from below, and confirmed from above."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, native, precise_matmul
from deel_style_lip.linalg import norms
from deel_style_lip.user_io import arguments

Triplets = tuple[Tensor, list[Tensor], list[Tensor]]  # sigmas, left vectors, right vectors


@backend.without_autograph
def power_iteration(
    matrices: Sequence[Tensor], iterations: int = 10, vectors: Sequence[Tensor] | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Estimates the largest singular value of each matrix, all in one native call.

    An estimate approaches from below, so it can scale or monitor but never certify.

    Args:
        matrices: 2-D tensors of any shapes.
        iterations: how many times to multiply by each matrix and its transpose.
        vectors: a warm start, such as an earlier call returned: one vector per matrix, with one
            entry per column. A zero vector stands for the fixed default start.

    Returns:
        `(sigmas, vectors)`: a 1-D tensor of estimates, and the unit right singular vectors.
        The gradient of an estimate is u vᵀ, which is exact once it has converged. The vectors
        have no gradient.

    >>> sigmas, vectors = power_iteration([np.diag([3.0, 1.0]), np.ones((4, 1))])
    >>> [round(float(sigma), 4) for sigma in sigmas]
    [3.0, 2.0]
    """
    iterations = arguments.positive_integer("iterations", iterations)
    matrices = [norms.as_matrix(f"matrices[{i}]", m) for i, m in enumerate(matrices)]
    if not matrices:
        raise ValueError("`matrices` must hold at least one matrix, but is empty.")
    dtype = max(map(backend.dtype_of, matrices))  # float64, if any is
    matrices = [ops.cast(matrix, dtype) for matrix in matrices]
    widths = [(matrix.shape[1],) for matrix in matrices]
    if vectors is None:
        vectors = [np.zeros(width, dtype) for width in widths]
    starts = [ops.stop_gradient(ops.cast(vector, dtype)) for vector in vectors]
    if (shapes := [tuple(start.shape) for start in starts]) != widths:
        raise ValueError(f"`vectors` must have the shapes {widths}, but has {shapes}.")
    return _estimates(matrices, starts, iterations)


def _estimates(
    matrices: list[Tensor], starts: list[Tensor], iterations: int
) -> tuple[Tensor, list[Tensor]]:
    constants = [ops.stop_gradient(matrix) for matrix in matrices]
    sigmas, lefts, rights = native.dispatch(
        lambda library: _native(library, constants, starts, iterations),
        lambda: _twin(constants, starts, iterations),
        _gpu_trial,
    )

    def pull_back(upstream: Tensor) -> list[Tensor]:
        return [ops.outer(upstream[i] * lefts[i], rights[i]) for i in range(len(lefts))]

    return backend.with_gradient(sigmas, matrices, pull_back), rights


def _native(
    library: Any, matrices: list[Tensor], starts: list[Tensor], iterations: int
) -> Triplets:
    sigmas, lefts, rights = library.deel_style_lip_power_iteration(
        matrices, starts, iterations=iterations, threads=native.thread_count()
    )
    if backend.is_traced(sigmas):  # the op declares no shapes
        sigmas.set_shape([len(matrices)])
        for matrix, left, right in zip(matrices, lefts, rights, strict=True):
            left.set_shape(matrix.shape[:1])
            right.set_shape(matrix.shape[1:])
    return sigmas, lefts, rights


def _gpu_trial(library: Any, device: str) -> None:
    """Compares the op with its twin, on a shape for each way in which the GPU kernel cuts one."""
    rng = np.random.default_rng(0)
    shapes = [(1, 9), (37, 19), (2000, 100), (700, 300), (70, 2500), (9, 17000)]
    for dtype in ("float32", "float64"):
        matrices = [rng.uniform(-1, 2, shape).astype(dtype) for shape in shapes]
        starts = [np.zeros(columns, dtype) for _, columns in shapes]
        with keras.device(device):
            found = _native(library, matrices, starts, 2)
        with keras.device("CPU:0"):
            expected = _twin(matrices, starts, 2)
        for got, wanted in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
            error = np.linalg.norm(np.subtract(got, wanted)) / np.linalg.norm(wanted)
            if not error < 1000 * np.finfo(dtype).eps:
                raise ValueError(f"power iteration in {dtype} differs from its twin by {error:.1e}")


def _twin(matrices: list[Tensor], starts: list[Tensor], iterations: int) -> Triplets:
    """The specification of the native op, and what runs wherever that cannot."""
    solved = [_solve(m, start, iterations) for m, start in zip(matrices, starts, strict=True)]
    sigmas, lefts, rights = zip(*solved, strict=True)
    return ops.stack(list(sigmas)), list(lefts), list(rights)


def _solve(matrix: Tensor, start: Tensor, iterations: int) -> tuple[Tensor, Tensor, Tensor]:
    if columns := matrix.shape[-1]:  # it is unknown only in `spectral_norm`, which has a start
        default = np.sin(np.arange(1.0, columns + 1) ** 2).astype(backend.dtype_of(matrix))
        start = ops.where(ops.all(ops.equal(start, 0), axis=-1, keepdims=True), default, start)

    def step(count: Tensor, _: Tensor, product: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        left = norms.unit_columns(precise_matmul(matrix, norms.unit_columns(product)))
        return count + 1, left, precise_matmul(norms.transposed(matrix), left)

    _, left, product = backend.loop(
        lambda count, *_: count < iterations,
        step,
        (ops.zeros((), "int32"), ops.zeros_like(matrix[..., :1]), start[..., None]),
    )
    right = norms.unit_columns(product)
    return ops.sum(product * right, axis=(-2, -1)), left[..., 0], right[..., 0]


def spectral_norm(matrix: Tensor, tolerance: float, iterations: int) -> tuple[Tensor, Tensor]:
    """Brackets the largest singular value: returns `(estimate, ceiling)`, as 1×1 matrices.

    The estimate is from power iteration, warm-started by `norm_ceiling`, and carries the gradient.
    """
    matrix = norms.tall(matrix)
    ceiling, power = norm_ceiling(matrix, tolerance)
    longest = ops.argmax(ops.sum(ops.square(power), axis=-1), axis=-1)
    chosen = ops.one_hot(longest, norms.small_side(power), dtype=power.dtype)
    start = ops.sum(power * chosen[..., None], -2)
    if len(matrix.shape) == 2:
        estimates, _ = _estimates([matrix], [start], iterations)
        return estimates[:, None], ceiling
    _, left, right = _solve(ops.stop_gradient(matrix), start, iterations)  # a stack, all at once
    return precise_matmul(left[..., None, :], precise_matmul(matrix, right[..., None])), ceiling


def norm_ceiling(matrix: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """A ceiling on the norm σ of a tall matrix, and a high power of its Gram matrix G.

    ‖G^(2ᵗ)‖_F^(1/2ᵗ) is above σ² for every t and falls to it. G is squared until the ceiling is
    within `tolerance` of σ, relatively. The entries of `matrix` must be safe to square: divide by
    `norms.peak` first.
    """

    def square(power: Tensor, ceiling: Tensor, root: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        power = precise_matmul(power, power)
        size = norms.nonzero(norms.frobenius(power))
        # `size` is also a floor under the top eigenvalue of the scaled power, so the
        # ceiling can fall by `fall` at most once more.
        fall = ops.power(size, root)
        return power / size, ceiling * fall, root / 2, 1 - fall

    power = norms.gram(ops.stop_gradient(matrix))
    size = norms.frobenius(power)
    one = ops.ones_like(size)
    power, ceiling, _, _ = backend.loop(
        lambda _, __, root, gap: ops.any(ops.logical_and(gap > tolerance, root > 2.0**-60)),
        square,
        (power / norms.nonzero(size), ops.sqrt(size), one / 4, one),
    )
    return ceiling, power
