"""A convolution with our paddings and no constraint."""

import math
from typing import Any

from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.constraints import BoundingConstraint
from deel_style_lip.core import operators, parametrizations
from deel_style_lip.core.layer import serializable
from deel_style_lip.layers import geometry
from deel_style_lip.layers.kernel import KernelLayer


class _Free(parametrizations.Parametrization):
    def kernel(
        self, operator: operators.Operator, channels: int, kernel: Tensor, *extras: Tensor
    ) -> Tensor:
        return ops.convert_to_tensor(kernel)


class _FreeLayer(KernelLayer):
    def __init__(self, operator: operators.Operator, **kwargs: Any) -> None:
        super().__init__(operator, _Free(), **{"kernel_initializer": "glorot_uniform", **kwargs})

    def target(self, constants: list[float]) -> tuple[float, float]:
        constraint: Any = self.kernel_constraint
        if not isinstance(constraint, BoundingConstraint):
            return math.inf, math.inf
        constant = constraint.constant(self.operator, tuple(self.kernel.shape))
        return (self.k_coef_lip * constant * sum(constants),) * 2


@serializable
class PadConv2D(geometry.Conv, _FreeLayer):
    """`keras.layers.Conv2D` with the paddings of `SpectralConv2D`, as for a `LorthRegularizer`.

    Without a `kernel_constraint` it keeps no constant, but `lipschitz_bound` measures the one
    that it has.

    >>> layer = PadConv2D(1, 3, padding="circular", kernel_initializer="ones")
    >>> float(layer(ops.ones((1, 4, 4, 1)))[0, 0, 0, 0])
    9.0
    """

    rank = 2
