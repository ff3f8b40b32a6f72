"""Björck orthonormalisation: the nearest matrix whose singular values are all 1.

Everything works on the tall side, so the only square matrices formed are of the small dimension.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from keras import ops

from deel_style_lip import arguments, backend
from deel_style_lip.backend import Tensor, precise_matmul
from deel_style_lip.linalg import norms, power

DEFAULT_ORDER = 4
# Directions weaker than this share of the strongest are rounding noise, and are not raised to 1.
_WEAKEST = 1e-5
# Each step shrinks a residual below 1. Beyond this one, rescaling first is both safe and faster.
_NEAR = 0.8
# How far above 1 a rescaled matrix may start.
_HEADROOM = 0.1


@dataclasses.dataclass(frozen=True)
class BjorckIteration:
    """W ← W(I + E/2 + 3E²/8 + …) with the residual E = I − WᵀW, cut after E^`order`.

    Attributes:
        order: the last power of E in the series.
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
        start = norms.tall(matrix)
        close_enough = self._close_enough(start, self.order)

        def advance(current: Tensor, _: Tensor, count: Tensor, safe: Tensor) -> tuple[Tensor, ...]:
            stepped, reach = self._step(current)
            keep = ops.logical_or(safe, ops.all(reach < _NEAR))  # false for an overflow's NaN, too
            current = backend.branch(keep, lambda: stepped, lambda: self._rescaled(current))
            return (
                current,
                ops.where(keep, ops.max(reach), 1.0),
                count + ops.cast(keep, "int32"),
                safe | True,
            )

        current, *_ = backend.loop(
            lambda _, reach, count, __: ops.logical_and(reach > close_enough, count < self._steps),
            advance,
            (start, ops.ones((), start.dtype), ops.zeros((), "int32"), ops.zeros((), "bool")),
        )
        return norms.tall(current, like=matrix)

    def project(self, matrix: Tensor) -> Tensor:
        """The orthonormal matrix, checked to have norm at most 1 whatever came in.

        For a matrix that is orthonormal already, this costs one Gram matrix. It has no gradient.
        """
        start = norms.tall(ops.stop_gradient(matrix))

        def distant() -> Tensor:
            retracted = self.retract(start)
            return self._checked(retracted, lambda: self._unconverged(retracted))

        return norms.tall(self._checked(start, distant), like=matrix)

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
            return _completed(matrix)
        ceiling, _ = power.norm_ceiling(matrix, 1e-6)
        return matrix / ops.maximum(ceiling, 1.0)

    def _rescaled(self, matrix: Tensor) -> Tensor:
        """Spectral normalisation, guarded from above: the iteration diverges from a large σ."""
        matrix = matrix / norms.peak(matrix)
        estimate, ceiling = power.spectral_norm(matrix, _HEADROOM, self.power_iterations)
        return matrix / norms.nonzero(ops.maximum(estimate, ceiling / (1 + _HEADROOM)))

    def _step(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the next iterate, and `reach`, an upper bound on ‖E‖₂ before the step."""
        residual = _residual(matrix)
        square = precise_matmul(residual, residual)
        reach = ops.sqrt(norms.frobenius(square))
        series = functools.partial(self._series, [_identity(matrix), residual, square])
        if self.order <= 2:
            correction = series(self.order)
        else:  # after a small optimizer step, the higher terms are below the tolerance
            enough = ops.all(reach <= self._close_enough(matrix, order=2))
            correction = backend.branch(enough, lambda: series(2), lambda: series(self.order))
        return matrix + precise_matmul(matrix, correction), reach

    def _series(self, powers: list[Tensor], order: int) -> Tensor:
        """The series less its leading I, from I, E and E², by Horner's rule in E²."""
        terms = [0.0, *self._coefficients[1 : order + 1]]
        first = 2 * ((order - 1) // 2)
        total = _combination(terms[first:], powers)
        for index in range(first - 2, -1, -2):
            lower = _combination(terms[index : index + 2], powers)
            total = lower + precise_matmul(powers[2], total)
        return total

    def _close_enough(self, matrix: Tensor, order: int) -> float:
        """The reach from which one step converges: it leaves ‖E‖_F ≤ reach^(order + 1)."""
        return (self._tolerance(matrix) / 2) ** (1 / (order + 1))

    def _tolerance(self, matrix: Tensor) -> float:
        """No tighter than the rounding of the Gram matrix lets anything be."""
        epsilon = float(np.finfo(backend.dtype_of(matrix)).eps)
        return max(self.tolerance, (matrix.shape[-1] + 64) * epsilon)

    @property
    def _coefficients(self) -> list[float]:
        """The series of (1 − e)^(−1/2)."""
        return [math.comb(2 * i, i) / 4**i for i in range(self.order + 1)]

    @property
    def _useful_steps(self) -> int:
        """Enough to raise `_WEAKEST` to 1: a step multiplies a small σ by the series at e = 1."""
        return math.ceil(math.log(1 / _WEAKEST, sum(self._coefficients))) + 2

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
    q, g = norms.tall(orthonormal), norms.tall(gradient)
    inner = ops.matmul(norms.transposed(q), g)
    return norms.tall(g - ops.matmul(q, (inner + norms.transposed(inner)) * 0.5), like=gradient)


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
    with backend.full_precision():
        q, r = ops.qr(partial + spare)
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


def _combination(weights: list[float], matrices: list[Tensor]) -> Tensor:
    first, *others = (w * matrix for w, matrix in zip(weights, matrices, strict=False) if w)
    return sum(others, first)


def _identity(matrix: Tensor) -> Tensor:
    return ops.eye(matrix.shape[-1], dtype=matrix.dtype)


def _residual(matrix: Tensor) -> Tensor:
    return _identity(matrix) - norms.gram(matrix)
