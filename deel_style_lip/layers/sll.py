"""SLL residual blocks (Araujo et al., arXiv 2303.03169)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core import operators, parametrizations
from deel_style_lip.core.layer import Gain, rounded_up, scaled, serializable
from deel_style_lip.layers import geometry
from deel_style_lip.layers.kernel import KernelLayer
from deel_style_lip.linalg import convolution_norm
from deel_style_lip.user_io import arguments

Function = Callable[[Tensor], Tensor]


class _Block(KernelLayer):
    """k·(x − 2Vᵀ·relu(Vx + bias)), where V, the effective kernel, has a norm of at most 1.

    Its Jacobian is k·(I − 2VᵀDV) for a diagonal D of zeros and ones, so its eigenvalues lie
    between k·(1 − 2‖V‖²) and k.
    """

    operator: operators.Dense | operators.Convolution

    def __init__(self, operator: operators.Operator, **kwargs: Any) -> None:
        if isinstance(operator, operators.Convolution) and (
            max(*operator.strides, operator.groups) > 1
            or operator.padding not in ("same", "circular")
        ):
            raise ValueError(
                f"{type(self).__name__} adds to its input, so it takes `strides=1`, `groups=1` and "
                f"'same' or 'circular' `padding`, but received {operator.config()}."
            )
        super().__init__(operator, parametrizations.Rescaled(), **kwargs)

    def gain(self, input_shape: Shape) -> Gain:
        kernel = ops.convert_to_numpy(self.effective_kernel())
        by_matrix = self.operator.matrix_bound(kernel)
        norm = by_matrix
        if isinstance(self.operator, operators.Convolution):
            norm = min(norm, convolution_norm.absolute_norm(self.operator.by_group(kernel)))
        adjoint, transposed = self.operator.adjoint(kernel)
        terms = self.operator.roundings(kernel.shape) + adjoint.roundings(tuple(transposed.shape))
        bias = 0 if self.bias is None else np.linalg.norm(np.asarray(self.bias, np.float64))
        return Gain(
            rounded_up(self.k_coef_lip * float(np.maximum(1, 2 * norm**2 - 1))),
            # Each product's error is doubled, and the first one's input counts beside its output.
            roundings=4 * terms * math.ceil(np.nan_to_num(by_matrix, posinf=1)) + 4,
            offset=self.k_coef_lip * float(bias) / math.sqrt(self.channels),
        )

    def forward_shape(self, input_shape: Shape) -> Shape:
        return tuple(input_shape)

    @property
    def _kernel_norm(self) -> float:
        return 1.0

    @property
    def _is_one_stock_layer(self) -> bool:
        return False

    def _applied(self, kernel: Tensor, x: Tensor) -> Tensor:
        adjoint, transposed = self.operator.adjoint(kernel * -2)
        inward = functools.partial(super()._applied, kernel)
        return self._residual(inward, lambda hidden: adjoint.apply(hidden, transposed), x)

    def _frozen(self, operator: Any, kernel: Tensor) -> Function:
        adjoint, transposed = operator.adjoint(kernel * -2)
        back = adjoint.stock_layer(transposed, None, name=f"{self.name}_back")
        outward = functools.partial(adjoint.around, back)
        return functools.partial(self._residual, super()._frozen(operator, kernel), outward)

    def _residual(self, inward: Function, outward: Function, x: Tensor) -> Tensor:
        return scaled(x + outward(ops.relu(inward(x))), self.k_coef_lip)


@serializable
class SLLDense(_Block):
    """A residual block that keeps its constant with no iteration: x − 2Vᵀ·relu(Vx + bias).

    V is the kernel with each column rescaled so that ‖V‖ ≤ 1. The block is its own activation.
    Its weights are `[kernel, bias, log_scales]`.

    Args:
        units: the width inside the block.
        **kwargs: `k_coef_lip`, which scales the output, and the keywords of `keras.layers.Dense`.

    Shapes: `(batch, ..., features)`, unchanged.

    >>> block = SLLDense(2, kernel_initializer="identity")
    >>> ops.convert_to_numpy(block(ops.array([[3.0, -4.0]]))).round(4)
    array([[-3., -4.]], dtype=float32)
    """

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(
            operators.Dense(units=arguments.positive_integer("units", units)), **kwargs
        )


@serializable
class SLLConv2D(geometry.Conv, _Block):
    """`SLLDense` with a convolution for V, and its transpose for Vᵀ.

    It takes the arguments of `keras.layers.Conv2D` at stride 1 with no groups. `filters` is the
    width inside the block, and `padding` is `"same"`, the default, or `"circular"`.

    >>> tuple(SLLConv2D(16, 3)(keras.ops.ones((1, 6, 6, 4))).shape)
    (1, 6, 6, 4)
    """

    rank = 2


@serializable
class SLLConv1D(geometry.Conv, _Block):
    """`SLLConv2D` over one axis."""

    rank = 1
