"""Convolutions whose kernel is constrained as a matrix."""

from typing import Any

from deel_style_lip.core import operators, parametrizations
from deel_style_lip.core.layer import serializable
from deel_style_lip.layers import geometry
from deel_style_lip.layers.kernel import KernelLayer, SpectralLayer


@serializable
class SpectralConv2D(geometry.Conv, SpectralLayer):
    """A 2-D convolution that is `k_coef_lip`-Lipschitz at every input size.

    Each group's kernel is orthonormalised as a matrix, then divided by the root of the most times
    that the windows read one pixel: √∏⌈kernel_size / strides⌉, or more under mirrored padding.
    That is exact where windows do not overlap. Elsewhere the layer loses signal, which
    `OrthoConv2D` does not, and `lipschitz_bound` finds the smaller constant that it has.

    Args:
        filters: the number of output channels.
        kernel_size: the window, as one integer or one for each axis.
        strides: the step between windows.
        padding: `"same"` (zeros; the default), `"valid"`, `"circular"`, `"reflect"` or
            `"symmetric"`. All but `"valid"` give ⌈size / strides⌉ outputs.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        dilation_rate: the spacing of the taps.
        activation: a name, a function or a layer. Its constant multiplies the layer's.
        use_bias: whether to add a bias.
        groups: into how many independent parts to split the channels.
        **kwargs: as for `SpectralDense`.

    Shapes: as for `keras.layers.Conv2D`. Height and width may be unknown.

    >>> tuple(SpectralConv2D(8, 3, strides=2)(keras.ops.ones((1, 6, 6, 3))).shape)
    (1, 3, 3, 8)
    """

    rank = 2


@serializable
class SpectralConv1D(geometry.Conv, SpectralLayer):
    """`SpectralConv2D` over one axis. It also takes `padding="causal"`."""

    rank = 1


@serializable
class SpectralConv3D(geometry.Conv, SpectralLayer):
    """`SpectralConv2D` over three axes."""

    rank = 3


@serializable
class SpectralConv2DTranspose(geometry.ConvTranspose, SpectralLayer):
    """The transpose of a `SpectralConv2D`, which enlarges its input by `strides`.

    It takes the same arguments and, under `"same"` or `"valid"` padding, Keras's `output_padding`.
    The other paddings extend the input. The kernel is (*kernel_size, filters / groups, channels).

    >>> tuple(SpectralConv2DTranspose(2, 3, strides=2)(keras.ops.ones((1, 3, 3, 8))).shape)
    (1, 6, 6, 2)
    """

    rank = 2


@serializable
class SpectralConv1DTranspose(geometry.ConvTranspose, SpectralLayer):
    """`SpectralConv2DTranspose` over one axis."""

    rank = 1


@serializable
class SpectralConv3DTranspose(geometry.ConvTranspose, SpectralLayer):
    """`SpectralConv2DTranspose` over three axes."""

    rank = 3


@serializable
class SpectralDepthwiseConv2D(geometry.DepthwiseConv, SpectralLayer):
    """A `SpectralConv2D` that gives each channel `depth_multiplier` filters of its own.

    Its arguments and kernel are those of `keras.layers.DepthwiseConv2D`, with the paddings of
    `SpectralConv2D`. For three axes, use `SpectralConv3D` with one group for each channel.

    >>> tuple(SpectralDepthwiseConv2D(3, depth_multiplier=2)(keras.ops.ones((1, 6, 6, 3))).shape)
    (1, 6, 6, 6)
    """

    rank = 2


@serializable
class SpectralDepthwiseConv1D(geometry.DepthwiseConv, SpectralLayer):
    """`SpectralDepthwiseConv2D` over one axis. It also takes `padding="causal"`."""

    rank = 1


class _FrobeniusLayer(KernelLayer):
    def __init__(self, operator: operators.Operator, **kwargs: Any) -> None:
        super().__init__(operator, parametrizations.Frobenius(by_column=False), **kwargs)


@serializable
class FrobeniusConv2D(geometry.Conv, _FrobeniusLayer):
    """A `SpectralConv2D` whose kernel is divided by its Frobenius norm, with no iteration.

    That norm is the spectral one for a single filter, and above it for several, which then lose
    signal. Use it as a last layer with one output channel.

    >>> layer = FrobeniusConv2D(1, 2, strides=2, kernel_initializer="ones")
    >>> float(layer(keras.ops.ones((1, 2, 2, 1)))[0, 0, 0, 0])
    2.0
    """

    rank = 2
