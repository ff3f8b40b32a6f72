"""A parametrization applied to the kernel of a stock layer, of which only the shape is known."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.core import operators, parametrizations
from deel_style_lip.core.layer import scaled
from deel_style_lip.user_io import arguments

Strides = int | Sequence[int]


def checked_strides(strides: Strides) -> int | list[int]:
    """`strides` as it goes into a config. Its length is checked against each kernel."""
    values = arguments.per_axis("strides", strides, np.size(strides))
    return list(values) if np.ndim(strides) else values[0]


def operator_for(kernel_shape: Sequence[int], strides: Strides) -> operators.Operator:
    """A matrix is a dense layer's kernel, and further axes in front are a convolution's.

    Groups and transposition do not show in a shape. What is bounded here is bounded for them too.
    """
    if not 2 <= len(kernel_shape) <= 5:
        raise ValueError(
            "Expected the kernel of a dense layer or a convolution, but received a weight of shape "
            f"{tuple(kernel_shape)}."
        )
    *taps, _, outputs = kernel_shape
    if not taps:
        return operators.Dense(units=outputs)
    sizes = {"filters": outputs, "kernel_size": taps, "strides": strides, "dilation_rate": 1}
    return operators.Convolution.checked(len(taps), "same", "channels_last", **sizes)


def constrained(
    kernel: Tensor, parametrization: parametrizations.OnMatrices, constant: float, strides: Strides
) -> Tensor:
    """The kernel with which the layer is `constant`-Lipschitz."""
    kernel = ops.convert_to_tensor(kernel)
    operator = operator_for(tuple(kernel.shape), strides)
    factor = constant / operator.overlap
    # Undoing the factor first leaves a kernel that meets the constraint as it is.
    free = scaled(backend.widened(kernel), 1 / factor)
    result = operator.map_matrices(parametrization.constrain, free)
    return ops.cast(scaled(result, factor), kernel.dtype)
