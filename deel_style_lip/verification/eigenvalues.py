"""Estimates of the largest eigenvalue of many positive matrices, one for each column."""

from collections.abc import Callable

import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor

_LANCZOS_STEPS = 24
_POWER_STEPS = 3
_DAMPED = 0.9  # the share of the spectrum that power iteration suppresses


def power_iteration(apply: Callable[[Tensor], Tensor], start: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors before and after the last step.

    The search drives the top eigenvalues together, where plain powers are slow to tell them apart.
    So the steps follow a Chebyshev polynomial.
    """
    last = unit(start)
    product = apply(last)
    edge = _DAMPED * ops.sum(product * last, axis=0, keepdims=True) + 1e-30
    vectors = 2 * product / edge - last
    for _ in range(_POWER_STEPS - 1):
        last, vectors = vectors, 4 * apply(vectors) / edge - 2 * vectors - last
    return last, vectors


def lanczos(apply: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """The eigenvalue itself, which this nears from below within about a thousandth."""
    rows = ops.arange(_LANCZOS_STEPS)[:, None]

    def step(count: Tensor, last: Tensor, v: Tensor, diagonal: Tensor, beside: Tensor) -> tuple:
        w = apply(v)
        own = ops.sum(w * v, axis=0)
        w -= own * v + last
        length = ops.sqrt(ops.sum(w * w, axis=0))
        length = ops.where(length > 1e-4 * own, length, 0.0)  # the space is exhausted
        diagonal, beside = (
            ops.where(rows == count, own, diagonal),
            ops.where(rows == count, length, beside),
        )
        return count + 1, length * v, ops.divide_no_nan(w, length), diagonal, beside

    zeros = ops.zeros((_LANCZOS_STEPS, start.shape[1]), "float32")
    first = (ops.zeros((), "int32"), ops.zeros_like(start), unit(start), zeros, zeros)
    *_, diagonal, beside = ops.while_loop(lambda count, *_: count < _LANCZOS_STEPS, step, first)
    above = ops.transpose(beside)[:, :, None] * np.eye(_LANCZOS_STEPS, k=1, dtype="float32")
    matrix = ops.transpose(diagonal)[:, :, None] * np.eye(_LANCZOS_STEPS, dtype="float32")
    matrix += above + ops.transpose(above, (0, 2, 1))
    return ops.max(ops.eigh(ops.where(ops.isfinite(matrix), matrix, 0.0))[0], axis=1)[None]


def unit(v: Tensor) -> Tensor:
    return v * ops.rsqrt(ops.sum(v * v, axis=0, keepdims=True) + 1e-36)
