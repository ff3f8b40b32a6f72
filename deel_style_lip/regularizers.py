"""Penalties that draw the kernel of a stock layer towards orthogonality. They prove nothing."""

import math
from typing import Any

import keras
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.core import operators, stock_kernels
from deel_style_lip.core.layer import serializable
from deel_style_lip.linalg import correlation, norms
from deel_style_lip.user_io import arguments


@serializable
class OrthDenseRegularizer(keras.regularizers.Regularizer):
    """`lambda_orth`·‖WᵀW − I‖²_F, on the smaller side of the kernel as a matrix.

    >>> float(OrthDenseRegularizer(0.5)(ops.array([[2.0, 0.0]])))
    4.5
    """

    def __init__(self, lambda_orth: float = 1.0) -> None:
        self.lambda_orth = arguments.positive_number("lambda_orth", lambda_orth, zero=True)

    def __call__(self, kernel: Tensor) -> Tensor:
        matrix = stock_kernels.operator_for(kernel.shape, 1).matrices(backend.widened(kernel))
        return self.lambda_orth * _defect(norms.tall(matrix))

    def get_config(self) -> dict[str, Any]:
        return {"lambda_orth": self.lambda_orth}


@serializable
class LorthRegularizer(keras.regularizers.Regularizer):
    """`lambda_lorth`·Σ(σ² − 1)² over a convolution's singular values, for each output pixel.

    It is 0 just where the convolution, or its transpose, is orthogonal under circular padding
    (Achour et al., JMLR 23, 2022). The kernel may have one to three axes, of any sizes.

    Args:
        stride: the layer's strides, as one integer or one for each axis.
        lambda_lorth: the weight of the penalty.

    >>> float(LorthRegularizer()(ops.array([[[1.0]], [[1.0]]])))
    3.0
    """

    def __init__(self, *, stride: stock_kernels.Strides = 1, lambda_lorth: float = 1.0) -> None:
        self.stride = stock_kernels.checked_strides(stride)
        self.lambda_lorth = arguments.positive_number("lambda_lorth", lambda_lorth, zero=True)

    def __call__(self, kernel: Tensor) -> Tensor:
        operator = stock_kernels.operator_for(kernel.shape, self.stride)
        strides = operator.strides if isinstance(operator, operators.Sliding) else ()
        inputs, outputs = kernel.shape[-2:]
        # Filters beyond the rank of the map can only be 0, which is no fault.
        surplus = max(0, outputs - inputs * math.prod(strides))
        return self.lambda_lorth * (_defect(backend.widened(kernel), strides) - surplus)

    def get_config(self) -> dict[str, Any]:
        return {"stride": self.stride, "lambda_lorth": self.lambda_lorth}


def _defect(kernel: Tensor, strides: tuple[int, ...] = ()) -> Tensor:
    """The squared distance of the filters from orthonormal ones, over all offsets."""
    centre, shifted = correlation.shifted_grams(kernel, strides)
    residual = centre - ops.eye(centre.shape[0], dtype=centre.dtype)
    return ops.sum(sum((2 * ops.square(gram) for gram in shifted), ops.square(residual)))
