"""Björck orthonormalisation: the nearest matrix whose singular values are all 1.

The only square matrices formed are of the small dimension. The formulae are those of a tall matrix.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, precise_matmul, tracing
from deel_style_lip.linalg import norms, power
from deel_style_lip.user_io import arguments

DEFAULT_ORDER = 4
# Directions weaker than this share of the strongest are rounding noise, and are not raised to 1.
_WEAKEST = 1e-5
# Each step shrinks a residual below 1. Beyond this one, rescaling first is both safe and faster.
_NEAR = 0.8
# How far above 1 a rescaled matrix may start.
_HEADROOM = 0.1
# A series of this order converges in one step from `_NEAR`, at the default tolerance.
_HIGHEST_ORDER = 44


@dataclasses.dataclass(frozen=True)
class BjorckIteration:
    """W ← W(I + E/2 + 3E²/8 + …) with the residual E = I − WᵀW, cut after E^`order`.

    Attributes:
        order: the last power of E in the series. Above 2, a step that can converge at once takes
            the order that it needs for that instead.
        tolerance: the ‖E‖_F at which a matrix counts as orthonormal.
        max_iterations: a cap on the steps, or `None` for as many as are useful.
        power_iterations: the steps of power iteration that rescale a distant matrix.
        complete: whether `project` must bring every singular value within the tolerance of 1, even
            one that is 0. Some may then be just above 1, until the result is `polished`.
    """

    order: int
    tolerance: float
    max_iterations: int | None = None
    power_iterations: int = 3
    complete: bool = False

    def retract(self, matrix: Tensor) -> Tensor:
        """Iterates to convergence without checking the result: usually in one step."""
        return self._iterated(matrix, self._highest_order(matrix))

    def _iterated(self, matrix: Tensor, highest: int) -> Tensor:
        goal = self._tolerance(matrix) / 2

        def advance(current: Tensor, _: Tensor, count: Tensor, safe: Tensor) -> tuple[Tensor, ...]:
            stepped, residual_norm, residual_after_step = self._step(current, goal, highest)
            keep = ops.logical_or(safe, residual_norm < _NEAR)  # false for an overflow's NaN, too
            current = backend.branch(
                keep, lambda: stepped, lambda: norms.as_tall(self._rescaled, current)
            )
            return (
                current,
                ops.where(keep, residual_after_step, 1.0),
                count + ops.cast(keep, "int32"),
                safe | True,
            )

        current, *_ = backend.loop(
            lambda _, residual_after_step, count, __: ops.logical_and(
                residual_after_step > goal, count < self._steps
            ),
            advance,
            (matrix, ops.ones((), matrix.dtype), ops.zeros((), "int32"), ops.zeros((), "bool")),
        )
        return current

    def project(self, matrix: Tensor) -> Tensor:
        """The orthonormal matrix, checked to have norm at most 1 whatever came in.

        For a matrix that is orthonormal already, this costs one Gram matrix. It has no gradient.
        """
        start = ops.stop_gradient(matrix)
        return self._checked(start, lambda: norms.as_tall(self._project_distant, start))

    def _project_distant(self, matrix: Tensor) -> Tensor:
        settled = self._settled(matrix)
        return self._checked(settled, lambda: _completed(settled)) if self.complete else settled

    @tracing.rarely_run
    def _settled(self, matrix: Tensor) -> Tensor:
        retracted = self._iterated(matrix, self.order)
        return self._checked(retracted, lambda: self._unconverged(retracted))

    def _checked(self, matrix: Tensor, otherwise: Callable[[], Tensor]) -> Tensor:
        defect = norms.frobenius(_residual(matrix))
        return backend.branch(
            ops.all(defect <= self._tolerance(matrix)),
            lambda: matrix if self.complete else matrix * ops.rsqrt(1 + defect),  # σ² ≤ 1 + defect
            otherwise,
        )

    def _unconverged(self, matrix: Tensor) -> Tensor:
        if self._steps == self._useful_steps:
            # What is still below 1 is amplified noise, which differs between runtimes: σ ← σ⁹.
            squared = norms.gram(norms.gram(matrix))
            matrix = precise_matmul(matrix, precise_matmul(squared, squared))
        if self.complete:
            return matrix
        ceiling, _ = power.norm_ceiling(matrix, 1e-6)
        return matrix / ops.maximum(ceiling, 1.0)

    @tracing.rarely_run
    def _rescaled(self, matrix: Tensor) -> Tensor:
        """Spectral normalisation, guarded from above: the iteration diverges from a large σ."""
        matrix = matrix / norms.peak(matrix)
        estimate, ceiling = power.spectral_norm(matrix, _HEADROOM, self.power_iterations)
        return matrix / norms.nonzero(ops.maximum(estimate, ceiling / (1 + _HEADROOM)))

    def _step(self, matrix: Tensor, goal: Any, highest: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the next iterate, a bound on ‖E‖₂ before it, and one on ‖E‖_F after it."""
        residual = _residual(matrix)
        square = precise_matmul(residual, residual)
        residual_norm = ops.sqrt(ops.max(norms.frobenius(square)))
        order = self._order_for(residual_norm, goal, highest)
        correction = _series(residual, square, order, highest)
        residual_after_step = ops.power(residual_norm, ops.cast(order + 1, residual_norm.dtype))
        return (
            matrix + _times(precise_matmul, matrix, correction),
            residual_norm,
            residual_after_step,
        )

    def _order_for(self, residual_norm: Tensor, goal: Any, highest: int) -> Tensor:
        """The lowest even order that converges in this step, if that is cheaper than another."""
        if self.order <= 2:
            return ops.convert_to_tensor(self.order, "int32")
        needed = (
            ops.log(ops.convert_to_tensor(goal, residual_norm.dtype)) / ops.log(residual_norm) - 1
        )
        enough = ops.logical_and(residual_norm < _NEAR, needed <= highest // 2 * 2)
        even = 2 * ops.ceil(ops.maximum(needed, 2.0) / 2)
        return ops.cast(ops.where(enough, even, float(self.order)), "int32")

    def _highest_order(self, matrix: Tensor) -> int:
        """Two more orders cost one small product, and another step costs two with the matrix."""
        if self.order <= 2 or self.max_iterations:
            return self.order
        narrow, long = sorted(matrix.shape[-2:])
        return max(self.order, min(6 + 4 * (long // narrow), _HIGHEST_ORDER))

    def _tolerance(self, matrix: Tensor) -> Any:
        """No tighter than the rounding of the Gram matrix lets anything be."""
        epsilon = float(np.finfo(backend.dtype_of(matrix)).eps)
        if isinstance(side := norms.small_side(matrix), int):
            return max(self.tolerance, (side + 64) * epsilon)
        return ops.maximum(ops.cast(side + 64, matrix.dtype) * epsilon, self.tolerance)

    @property
    def _useful_steps(self) -> int:
        """Enough to raise `_WEAKEST` to 1: a step multiplies a small σ by the series at e = 1."""
        return math.ceil(math.log(1 / _WEAKEST, sum(_coefficients(self.order)))) + 2

    @property
    def _steps(self) -> int:
        return min(self.max_iterations or self._useful_steps, self._useful_steps)


@backend.without_autograph
def bjorck(matrix: Tensor, order: int = DEFAULT_ORDER, tolerance: float = 1e-10) -> Tensor:
    """The nearest matrix with orthonormal columns, or rows if it is wide: U Vᵀ of the SVD.

    The matrix may have any scale. Directions weaker than about 1e-5 of the strongest count as
    zero and are not raised to 1. The gradient is exact and stores no iterate.

    Args:
        matrix: a 2-D tensor.
        order: the order of the iteration. Higher orders take fewer, dearer steps.
        tolerance: the ‖I − WᵀW‖_F to reach, if the precision of `matrix` allows it.

    >>> ops.convert_to_numpy(bjorck(np.diag([10.0, -0.5]).astype("float32"))).round(4) + 0
    array([[ 1.,  0.],
           [ 0., -1.]], dtype=float32)
    """
    matrix = norms.as_matrix("matrix", matrix)
    iteration = BjorckIteration(
        arguments.positive_integer("order", order),
        arguments.fraction("tolerance", tolerance),
    )
    source = norms.tall(matrix)
    result = iteration.project(source)
    result = backend.with_gradient(result, [source], lambda g: [_polar_gradient(source, result, g)])
    return norms.tall(result, like=matrix)


def tangent_part(orthonormal: Tensor, gradient: Tensor) -> Tensor:
    """G − Q·sym(QᵀG): the gradient of orthonormalisation at a matrix Q that is orthonormal."""
    return _less_normal(
        orthonormal,
        gradient,
        ops.matmul(norms.transposed(norms.tall(orthonormal)), norms.tall(gradient)),
    )


def dense_tangent_part(
    orthonormal: Tensor, inputs: Tensor, outputs: Tensor, upstream: Tensor, downstream: Tensor
) -> Tensor:
    """`tangent_part` for Y = XQ, from the batch: G = XᵀD, so that QᵀG = YᵀD.

    It is the cheaper way where the batch is smaller than the longer side of Q.

    Args:
        orthonormal, inputs, outputs: Q, X and Y.
        upstream, downstream: D, the gradient of Y, and DQᵀ, that of X.
    """
    batch, (rows, columns) = inputs.shape[0], orthonormal.shape
    wide = rows < columns

    def over_batch(left: Tensor, right: Tensor) -> Tensor:
        return ops.matmul(ops.transpose(left), right)

    if rows == columns:  # YQᵀ = X
        return over_batch(inputs * 0.5, upstream) - over_batch(downstream * 0.5, outputs)
    if 2.5 * batch * max(rows, columns) > (batch + max(rows, columns)) * min(rows, columns):
        inner = over_batch(inputs, downstream) if wide else over_batch(outputs, upstream)
        return _less_normal(orthonormal, over_batch(inputs, upstream), inner)
    if wide:
        upstream = upstream - ops.matmul(downstream * 0.5, orthonormal)
    else:
        inputs = inputs - ops.matmul(outputs * 0.5, ops.transpose(orthonormal))
    both = ops.concatenate([inputs, downstream * -0.5]), ops.concatenate([upstream, outputs])
    return over_batch(*both)


def polished(matrix: Tensor) -> Tensor:
    """One step of order 1, which squares a small residual and never overshoots.

    The gradient passes through unchanged.
    """
    start = norms.tall(ops.stop_gradient(matrix))
    return matrix + norms.tall(precise_matmul(start, _residual(start) * 0.5), like=matrix)


def _completed(partial: Tensor) -> Tensor:
    """Makes a tall matrix orthonormal, where each singular value is about 1 or about 0.

    QR does that for any matrix, but would draw the missing directions from rounding noise. They
    are taken from a fixed matrix instead, so that all runtimes agree.
    """
    fixed, _ = np.linalg.qr(np.random.RandomState(0).normal(size=tuple(partial.shape[-2:])))
    spare = precise_matmul(ops.cast(fixed, partial.dtype), _residual(partial))
    spare -= precise_matmul(partial, precise_matmul(norms.transposed(partial), spare))
    q, r = backend.precisely(ops.qr, partial + spare)
    return polished(q * norms.nonzero(ops.sign(ops.sum(r * _identity(r), axis=-2, keepdims=True))))


def _polar_gradient(matrix: Tensor, q: Tensor, gradient: Tensor) -> Tensor:
    """The gradient at any tall W = QH, worked out in the eigenvectors of the symmetric H."""
    stretch = ops.matmul(ops.transpose(q), matrix)
    sigmas, basis = ops.eigh((stretch + ops.transpose(stretch)) * 0.5)
    sigmas = norms.nonzero(ops.maximum(sigmas, _WEAKEST * ops.max(sigmas)))
    q, gradient = ops.matmul(q, basis), ops.matmul(gradient, basis)
    inner = ops.matmul(ops.transpose(q), gradient)
    rotation = (inner - ops.transpose(inner)) / (sigmas[:, None] + sigmas)
    outward = (gradient - ops.matmul(q, inner)) / sigmas
    return ops.matmul(outward + ops.matmul(q, rotation), ops.transpose(basis))


def _less_normal(orthonormal: Tensor, gradient: Tensor, inner: Tensor) -> Tensor:
    return gradient - _times(ops.matmul, orthonormal, (inner + norms.transposed(inner)) * 0.5)


def _times(matmul: Callable[..., Tensor], matrix: Tensor, symmetric: Tensor) -> Tensor:
    """The product on the matrix's small side."""
    return matmul(symmetric, matrix) if norms.is_wide(matrix) else matmul(matrix, symmetric)


def _coefficients(order: int) -> list[float]:
    """The series of (1 − e)^(−1/2)."""
    return [math.comb(2 * i, i) / 4**i for i in range(order + 1)]


def _series(residual: Tensor, square: Tensor, order: Tensor, highest: int) -> Tensor:
    """That series in E, up to `order` and less its leading I, by Horner's rule in E²."""
    known = np.array([*_coefficients(highest), 0.0], backend.dtype_of(residual))
    terms = ops.where(ops.arange(highest + 2) <= order, known, 0.0)

    def pair(index: Tensor) -> Tensor:
        return ops.take(terms, index) * residual + ops.take(terms, index + 1) * square

    last = (order - 1) // 2 * 2 + 1
    _, total = backend.loop(
        lambda index, _: index > 1,
        lambda index, total: (index - 2, pair(index - 2) + precise_matmul(square, total)),
        (last, pair(last)),
    )
    return total


def _identity(matrix: Tensor) -> Tensor:
    return ops.eye(norms.small_side(matrix), dtype=matrix.dtype)


def _residual(matrix: Tensor) -> Tensor:
    return _identity(matrix) - norms.gram(norms.tall(matrix))
