"""The signatures of convolutional layers. Each builds an operator for the next base class."""

from collections.abc import Sequence
from typing import Any, ClassVar

from deel_style_lip.core import operators

Sizes = int | Sequence[int]


class _Geometry:
    rank: ClassVar[int]
    default_padding: ClassVar[str] = "same"

    def _start(self, kind: Any, padding: str | None, sizes: dict[str, Any], **kwargs: Any) -> None:
        padding = self.default_padding if padding is None else padding
        base: Any = super()
        base.__init__(kind.checked(self.rank, padding, **sizes), **kwargs)


class Conv(_Geometry):
    """The arguments of `keras.layers.Conv2D`."""

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str | None = None,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        activation: Any = None,
        use_bias: bool = True,
        *,
        groups: int = 1,
        **kwargs: Any,
    ) -> None:
        sizes = _window(kernel_size, strides, data_format, dilation_rate)
        sizes.update(filters=filters, groups=groups)
        kwargs.update(activation=activation, use_bias=use_bias)
        self._start(operators.Convolution, padding, sizes, **kwargs)


class ConvTranspose(_Geometry):
    """The arguments of `keras.layers.Conv2DTranspose`, and `groups`."""

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str | None = None,
        output_padding: Sizes | None = None,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        activation: Any = None,
        use_bias: bool = True,
        *,
        groups: int = 1,
        **kwargs: Any,
    ) -> None:
        sizes = _window(kernel_size, strides, data_format, dilation_rate)
        sizes.update(filters=filters, groups=groups, output_padding=output_padding)
        kwargs.update(activation=activation, use_bias=use_bias)
        self._start(operators.Transposed, padding, sizes, **kwargs)


class DepthwiseConv(_Geometry):
    """The arguments of `keras.layers.DepthwiseConv2D`."""

    def __init__(
        self,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str | None = None,
        depth_multiplier: int = 1,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        activation: Any = None,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        sizes = _window(kernel_size, strides, data_format, dilation_rate)
        sizes.update(depth_multiplier=depth_multiplier)
        kwargs = {key.replace("depthwise_", "kernel_"): value for key, value in kwargs.items()}
        kwargs.update(activation=activation, use_bias=use_bias)
        self._start(operators.Depthwise, padding, sizes, **kwargs)


def _window(kernel_size: Sizes, strides: Sizes, data_format: Any, dilation: Sizes) -> dict:
    return {
        "kernel_size": kernel_size,
        "strides": strides,
        "data_format": data_format,
        "dilation_rate": dilation,
    }
