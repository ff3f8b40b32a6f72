"""Convolutional layers."""

from collections.abc import Sequence
from typing import Any

import keras

from deel_style_lip import operators
from deel_style_lip.contract import PACKAGE
from deel_style_lip.layers.kernel import SpectralLayer


@keras.saving.register_keras_serializable(PACKAGE)
class SpectralConv2D(SpectralLayer):
    """A 2-D convolution that is `k_coef_lip`-Lipschitz at every input size.

    The kernel is orthonormalised as a matrix, then divided by √∏⌈kernel_size / strides⌉, the root
    of the most windows that read one pixel. That is exact where windows do not overlap. Elsewhere
    the layer can lose signal, and `lipschitz_bound` finds the smaller constant that it has.

    Args:
        filters: the number of output channels.
        kernel_size: the window, as one integer or two.
        strides: the step between windows.
        padding: `"same"`, with zeros, or `"valid"`.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        dilation_rate: the spacing of the taps. Only with `strides=1`.
        activation: a name, a function or a layer. Its constant multiplies the layer's.
        use_bias: whether to add a bias.
        **kwargs: as for `SpectralDense`.

    Shapes: as for `keras.layers.Conv2D`. Height and width may be unknown.

    >>> tuple(SpectralConv2D(8, 3, strides=2)(keras.ops.ones((1, 6, 6, 3))).shape)
    (1, 3, 3, 8)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: str = "same",
        data_format: str | None = None,
        dilation_rate: int | Sequence[int] = 1,
        activation: Any = None,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        operator = operators.Convolution.checked(
            2,
            filters,
            padding,
            data_format,
            kernel_size=kernel_size,
            strides=strides,
            dilation_rate=dilation_rate,
        )
        super().__init__(operator, activation=activation, use_bias=use_bias, **kwargs)
        for name, value in operator.config().items():  # the attributes of the stock layer
            setattr(self, name, value)
