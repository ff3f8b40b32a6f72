"""SLL residual blocks (Araujo et al., arXiv 2303.03169)."""

import functools
from typing import Any

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core import operators, parametrizations
from deel_style_lip.core.layer import scaled, serializable
from deel_style_lip.layers import geometry
from deel_style_lip.layers.kernel import KernelLayer
from deel_style_lip.program.primitives.affine import Linear, scaling
from deel_style_lip.program.primitives.base import Primitive
from deel_style_lip.program.primitives.piecewise import Reflection, reflected
from deel_style_lip.user_io import arguments


class _Block(KernelLayer):
    """k·(x − 2Vᵀ·relu(Vx + bias)), where V, the effective kernel, has a norm of at most 1.

    Its Jacobian is k·(I − 2VᵀDV) for a diagonal D of zeros and ones, so its eigenvalues lie
    between k·(1 − 2‖V‖²) and k.
    """

    is_linear = False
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

    def forward_shape(self, input_shape: Shape) -> Shape:
        return tuple(input_shape)

    @property
    def _kernel_norm(self) -> float:
        return 1.0

    def _applied(self, kernel: Tensor, x: Tensor) -> Tensor:
        adjoint, transposed = self.operator.adjoint(kernel * -2)
        inward = functools.partial(super()._applied, kernel)
        outputs = reflected(inward, lambda hidden: adjoint.apply(hidden, transposed), x)
        return scaled(outputs, self.k_coef_lip)

    def _around(self, linear: Linear) -> list[Primitive]:
        return [Reflection(linear), *scaling(self.k_coef_lip)]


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
