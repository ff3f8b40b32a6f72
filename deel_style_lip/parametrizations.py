"""Constraints: each turns a free matrix into one of bounded norm."""

import abc
import dataclasses

from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.linalg import norms, orthonormal, power


class Parametrization(abc.ABC):
    """Maps any finite matrix to a constrained one. It keeps no state, so it is never stale."""

    @abc.abstractmethod
    def constrain(self, matrix: Tensor) -> Tensor:
        """The constrained matrix, differentiably."""

    def retract(self, matrix: Tensor) -> Tensor:
        """Where to move the free matrix after an optimizer step, to keep `constrain` cheap."""
        return matrix


@dataclasses.dataclass(frozen=True)
class Bjorck(Parametrization):
    """All singular values are 1.

    Retraction keeps the free matrix orthonormal, so `constrain` usually only confirms that it is.
    Its gradient is the closed form at the constrained matrix: that of the condensed layer.
    """

    iteration: orthonormal.BjorckIteration

    def constrain(self, matrix: Tensor) -> Tensor:
        result = self.iteration.project(matrix)
        return backend.with_gradient(
            result, [matrix], lambda upstream: [orthonormal.tangent_part(result, upstream)]
        )

    def retract(self, matrix: Tensor) -> Tensor:
        return self.iteration.retract(matrix)


@dataclasses.dataclass(frozen=True)
class Spectral(Parametrization):
    """The largest singular value is at most 1, and within `tolerance` of it."""

    tolerance: float
    iterations: int

    def constrain(self, matrix: Tensor) -> Tensor:
        matrix = matrix / norms.peak(matrix)
        estimate, ceiling = power.spectral_norm(matrix, self.tolerance, self.iterations)
        shortfall = ops.stop_gradient(ops.relu(ceiling - estimate))
        return matrix / norms.nonzero(estimate + shortfall)


@dataclasses.dataclass(frozen=True)
class Frobenius(Parametrization):
    """Each column has norm 1 or, without `by_column`, the whole matrix has."""

    by_column: bool

    def constrain(self, matrix: Tensor) -> Tensor:
        if self.by_column:
            return norms.unit_columns(matrix)
        return ops.reshape(norms.unit_columns(ops.reshape(matrix, (-1,))), matrix.shape)
