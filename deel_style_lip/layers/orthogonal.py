"""Convolutions that keep the norm of the signal and of the gradient."""

from typing import Any

from deel_style_lip.core import operators, parametrizations
from deel_style_lip.core.layer import serializable
from deel_style_lip.core.operators import borders
from deel_style_lip.layers import geometry
from deel_style_lip.layers.kernel import KernelLayer


class _OrthogonalLayer(KernelLayer):
    def __init__(self, operator: operators.Sliding, **kwargs: Any) -> None:
        if operator.padding in borders.MIRRORED:
            raise ValueError(
                f"{type(self).__name__} cannot be orthogonal under `padding={operator.padding!r}`, "
                "which repeats pixels. Use 'circular', or 'same' for zeros."
            )
        super().__init__(operator, parametrizations.OrthogonalConvolution(), **kwargs)


@serializable
class OrthoConv2D(geometry.Conv, _OrthogonalLayer):
    """The recommended convolution: all its singular values are `k_coef_lip`, for any weights.

    The kernel is explicit, so the layer exports to one stock convolution. Its weights are
    `[kernel, bias, projectors]`, where `kernel` is only as large as the stride;
    `effective_kernel()` has the usual shape.

    Args:
        filters: the number of output channels, which need not be that of the input.
        kernel_size: the window, as one integer or one for each axis.
        strides: the step between windows.
        padding: `"circular"`, the default, under which the strides must divide the input's size.
            Under `"same"` (zeros) and `"valid"` the layer takes any size and keeps its constant,
            but loses some signal at the border.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        dilation_rate: the spacing of the taps.
        activation: a name, a function or a layer. Its constant multiplies the layer's.
        use_bias: whether to add a bias.
        groups: into how many independent parts to split the channels.
        **kwargs: `k_coef_lip`, and the initializers, regularizers and constraints of
            `keras.layers.Conv2D`.

    Raises:
        ValueError: where no orthogonal convolution has this geometry, with the reason.

    Shapes: as for `keras.layers.Conv2D`. Height and width may be unknown.

    >>> outputs = OrthoConv2D(16, 3, strides=2)(keras.ops.ones((1, 6, 6, 4)))
    >>> tuple(outputs.shape), round(float(keras.ops.norm(keras.ops.ravel(outputs))), 3)
    ((1, 3, 3, 16), 12.0)
    """

    rank = 2
    default_padding = "circular"


@serializable
class OrthoConv1D(geometry.Conv, _OrthogonalLayer):
    """`OrthoConv2D` over one axis. It also takes `padding="causal"`."""

    rank = 1
    default_padding = "circular"


@serializable
class OrthoConv3D(geometry.Conv, _OrthogonalLayer):
    """`OrthoConv2D` over three axes."""

    rank = 3
    default_padding = "circular"


@serializable
class OrthoConv2DTranspose(geometry.ConvTranspose, _OrthogonalLayer):
    """The transpose of an `OrthoConv2D`, which enlarges an input of any size by `strides`.

    It takes the same arguments and, under `"same"` or `"valid"` padding, Keras's `output_padding`.

    >>> outputs = OrthoConv2DTranspose(4, 3, strides=2)(keras.ops.ones((1, 3, 3, 16)))
    >>> tuple(outputs.shape), round(float(keras.ops.norm(keras.ops.ravel(outputs))), 3)
    ((1, 6, 6, 4), 12.0)
    """

    rank = 2
    default_padding = "circular"
