"""Constraints on a kernel seen as a matrix, with one column for each output channel."""

import abc
import dataclasses
import math
from typing import Any

from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, tracing
from deel_style_lip.core.layer import scaled
from deel_style_lip.core.operators import Dense, Operator
from deel_style_lip.core.parametrizations.base import Parametrization
from deel_style_lip.linalg import norms, orthonormal, power
from deel_style_lip.user_io import arguments


class OnMatrices(Parametrization):
    """Constrains the matrix of each group of channels."""

    @abc.abstractmethod
    def constrain(self, matrices: Tensor) -> Tensor:
        """The constrained matrix or stack of them, differentiably."""

    def kernel(self, operator: Operator, channels: int, kernel: Tensor, *extras: Tensor) -> Tensor:
        return operator.map_matrices(self.constrain, kernel)

    def stretch(self, operator: Operator) -> float:
        return operator.overlap

    def condensed(self, operator: Operator, kernel: Tensor, *extras: Tensor) -> list[Tensor]:
        return [operator.map_matrices(self.constrain, kernel)]


@dataclasses.dataclass(frozen=True)
class Bjorck(OnMatrices):
    """All singular values are 1.

    Retraction keeps the free matrix orthonormal, so `constrain` usually only confirms that it is.
    Its gradient is the closed form at the constrained matrix: that of the condensed layer.
    """

    iteration: orthonormal.BjorckIteration

    def constrain(self, matrices: Tensor) -> Tensor:
        result = self.iteration.project(matrices)
        return backend.with_gradient(
            result, [matrices], lambda upstream: [orthonormal.tangent_part(result, upstream)]
        )

    def linear(
        self, operator: Operator, inputs: Tensor, kernel: Tensor, free: Tensor, factor: float
    ) -> Tensor:
        """A dense layer's gradient is the same, but is found from the batch if that is small."""
        batch = inputs.shape[0] if isinstance(operator, Dense) and len(inputs.shape) == 2 else None
        rows, columns = kernel.shape[-2:]
        cheaper = batch and batch < (2 * rows if rows == columns else max(rows, columns))
        if not (
            cheaper and tracing.custom_ops_allowed() and backend.dtype_of(kernel) == free.dtype
        ):
            return operator.apply(inputs, kernel)
        outputs = operator.apply(ops.stop_gradient(inputs), ops.stop_gradient(kernel))

        def pull_back(upstream: Tensor) -> list[Tensor]:
            downstream = ops.matmul(upstream, ops.transpose(kernel))
            unit, ends = scaled(kernel, 1 / factor), (scaled(inputs, factor), outputs)
            part = orthonormal.dense_tangent_part(
                unit, *ends, upstream, scaled(downstream, 1 / factor)
            )
            return [downstream, part]

        return backend.with_gradient(outputs, [inputs, ops.convert_to_tensor(free)], pull_back)

    def retract(self, matrices: Tensor) -> Tensor:
        return self.iteration.retract(matrices)


@dataclasses.dataclass(frozen=True)
class Spectral(OnMatrices):
    """The largest singular value is at most 1, and within `tolerance` of it."""

    tolerance: float
    iterations: int

    def constrain(self, matrices: Tensor) -> Tensor:
        matrices = matrices / norms.peak(matrices)
        estimate, ceiling = power.spectral_norm(matrices, self.tolerance, self.iterations)
        shortfall = ops.stop_gradient(ops.relu(ceiling - estimate))
        return matrices / norms.nonzero(estimate + shortfall)


@dataclasses.dataclass(frozen=True)
class Frobenius(OnMatrices):
    """Each column has norm 1 or, without `by_column`, the whole matrix has."""

    by_column: bool

    def constrain(self, matrices: Tensor) -> Tensor:
        if self.by_column:
            return norms.unit_columns(matrices)
        flat = ops.reshape(matrices, (*matrices.shape[:-2], -1, 1))
        return ops.reshape(norms.unit_columns(flat), matrices.shape)


@dataclasses.dataclass(frozen=True)
class Clipped(OnMatrices):
    """No entry is so large that a matrix of such entries would have a norm above 1."""

    def constrain(self, matrices: Tensor) -> Tensor:
        limit = 1 / math.sqrt(math.prod(matrices.shape[-2:]))
        return ops.clip(matrices, -limit, limit)


@dataclasses.dataclass
class SpectralOptions:
    """The keywords of every spectral layer, constraint and initializer.

    Attributes:
        eps_bjorck: the ‖I − WᵀW‖_F at which Björck stops; `None` for spectral normalisation alone.
            A larger value lets the singular values fall further below 1, never rise above it.
        bjorck_order: the order of the Björck iteration.
        maxiter_bjorck: a cap on its steps. `None` allows as many as are useful.
        eps_spectral: with `eps_bjorck=None`, how far below 1 the largest singular value may stay.
        maxiter_spectral: the steps of power iteration.
    """

    eps_bjorck: float | None = 1e-4
    bjorck_order: int = orthonormal.DEFAULT_ORDER
    maxiter_bjorck: int | None = None
    eps_spectral: float = 1e-6
    maxiter_spectral: int = 3

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            check = arguments.fraction if name.startswith("eps") else arguments.positive_integer
            if value is not None or name not in ("eps_bjorck", "maxiter_bjorck"):
                setattr(self, name, check(name, value))

    @classmethod
    def taken_from(cls, kwargs: dict[str, Any]) -> "SpectralOptions":
        """Removes its own keywords from `kwargs`."""
        names = {field.name for field in dataclasses.fields(cls)} & kwargs.keys()
        return cls(**{name: kwargs.pop(name) for name in names})

    def parametrization(self) -> OnMatrices:
        if self.eps_bjorck is None:
            return Spectral(self.eps_spectral, self.maxiter_spectral)
        return Bjorck(
            orthonormal.BjorckIteration(
                self.bjorck_order, self.eps_bjorck, self.maxiter_bjorck, self.maxiter_spectral
            )
        )
