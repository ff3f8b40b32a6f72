"""Convolutions over one to three axes: plain, transposed and depthwise."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.core.operators import borders
from deel_style_lip.core.operators.base import Operator
from deel_style_lip.core.operators.sliding import Sliding


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Grouped(Sliding):
    """The kernel's last axis runs through `groups` independent convolutions."""

    filters: int
    groups: int = 1

    def __post_init__(self) -> None:
        self._per_group("`filters`", self.filters)

    def split_shape(self, kernel_shape: tuple[int, ...]) -> tuple[int, int, int]:
        return math.prod(kernel_shape[:-1]), self.groups, kernel_shape[-1] // self.groups

    def _per_group(self, what: str, count: int) -> int:
        if count % self.groups:
            raise ValueError(f"`groups={self.groups}` must divide {what}, which is {count}.")
        return count // self.groups

    def _each_group(self, convolve: Callable[..., Tensor], x: Tensor, kernel: Tensor) -> Tensor:
        """Keras's own grouped convolution goes through XLA, and trains 50 times slower on a CPU."""
        if self.groups == 1:
            return convolve(x, kernel)
        parts = (ops.split(whole, self.groups, axis=-1) for whole in (x, kernel))
        return ops.concatenate(list(map(convolve, *parts)), axis=-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convolution(_Grouped):
    """The kernel is (*kernel_size, channels / groups, filters)."""

    _STOCK_NAME = "Conv{}D"

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        inputs = self._per_group("the number of input channels", channels)
        return (*self.kernel_size, inputs, self.filters)

    def adjoint(self, kernel: Tensor) -> tuple[Operator, Tensor]:
        """The operator and the kernel of the transposed map, under zero or circular padding."""
        return Transposed(**{**self.config(), "filters": self._channels(kernel.shape)}), kernel

    def _convolve(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if self.groups > 1 and kernel.shape[-2] == 1 and self._has_depthwise_op:
            kernel = ops.reshape(kernel, (*self.kernel_size, self.groups, -1))
            return ops.depthwise_conv(inputs, kernel, **self._window)
        return self._each_group(lambda x, k: ops.conv(x, k, **self._window), inputs, kernel)

    def _channels(self, kernel_shape: tuple[int, ...]) -> int:
        return kernel_shape[-2] * self.groups


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transposed(_Grouped):
    """The adjoint of a convolution. The kernel is (*kernel_size, filters / groups, channels).

    Circular and mirrored padding extend the input, and the output is cut back to size × stride.
    """

    output_padding: tuple[int, ...] | None = None

    _STOCK_NAME = "Conv{}DTranspose"
    _CAUSAL = False

    def __post_init__(self) -> None:
        super().__post_init__()
        pairs = zip(self.output_padding or (), self.strides, strict=False)
        if any(extra >= stride or not self.is_stock for extra, stride in pairs):
            raise ValueError(
                f"`output_padding` must be below `strides={self.strides}`, and needs 'same' or "
                f"'valid' padding, but received {self.output_padding} with {self.padding!r}."
            )

    @property
    def overlap(self) -> float:
        return self._mirror_factor * borders.window_overlap(self.kernel_size, self.tap_strides)

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        self._per_group("the number of input channels", channels)
        return (*self.kernel_size, self.filters // self.groups, channels)

    def around(self, core: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        outputs = core(self._padded(inputs))
        if self.is_stock:
            return outputs
        cuts = []
        for extent, stride, (left, right) in zip(
            self._extents, self.strides, self._margins, strict=True
        ):
            offset, _ = borders.margin(extent, stride, self.padding)
            excess = (right - 1) * stride + max(extent, stride) - offset
            cuts.append(slice(offset + left * stride, -excess or None))
        return outputs[:, *cuts]

    @property
    def _margins(self) -> list[borders.Margin]:
        """The input pixels beyond each end whose windows reach into the output."""
        pairs = zip(self._extents, self.strides, super()._margins, strict=True)
        return [((e - 1 - offset) // s, -(-offset // s)) for e, s, (offset, _) in pairs]

    @property
    def _spreads(self) -> bool:
        """On a CPU, TensorFlow dilates a transposed convolution only through oneDNN."""
        return max(self.dilation_rate) > 1

    def _convolve(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        window = {**self._window, "output_padding": self.output_padding}
        if self._spreads:
            kernel, window["dilation_rate"] = self._spread(kernel), 1
        return self._each_group(lambda x, k: ops.conv_transpose(x, k, **window), inputs, kernel)

    def terms(self, kernel_shape: tuple[int, ...]) -> int:
        return self._taps * kernel_shape[-1] // self.groups

    def between_scales(self, kernel: np.ndarray, before: Any, after: Any) -> np.ndarray:
        return super().between_scales(kernel, after, before)

    def _stock_config(self) -> dict[str, Any]:
        return {key: value for key, value in super()._stock_config().items() if key != "groups"}

    def _stock(self, kernel: np.ndarray, **kwargs: Any) -> keras.Layer:
        """Keras's layer has no groups, so it gets a block-diagonal kernel."""
        owner = np.arange(kernel.shape[-1]) * self.groups // kernel.shape[-1]
        blocks = [np.where(owner == group, kernel, 0) for group in range(self.groups)]
        return super()._stock(np.concatenate(blocks, axis=-2), **kwargs)

    def _channels(self, kernel_shape: tuple[int, ...]) -> int:
        return kernel_shape[-1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Depthwise(Sliding):
    """One group for each channel. The kernel is (*kernel_size, channels, depth_multiplier)."""

    depth_multiplier: int

    _STOCK_NAME = "DepthwiseConv{}D"
    _INITIALIZER = "depthwise_initializer"

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        return (*self.kernel_size, channels, self.depth_multiplier)

    def split_shape(self, kernel_shape: tuple[int, ...]) -> tuple[int, int, int]:
        return math.prod(kernel_shape[:-2]), kernel_shape[-2], kernel_shape[-1]

    def _convolve(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        grouped = self._grouped(kernel.shape[-2])
        return grouped._convolve(inputs, ops.reshape(kernel, (*self.kernel_size, 1, -1)))

    def _stock(self, kernel: np.ndarray, **kwargs: Any) -> keras.Layer:
        if self._has_depthwise_op:
            return super()._stock(kernel, **kwargs)
        grouped = self._grouped(kernel.shape[-2])
        return grouped._stock(kernel.reshape(*self.kernel_size, 1, -1), **kwargs)

    def _grouped(self, channels: int) -> Convolution:
        config = self.config()
        filters = channels * config.pop("depth_multiplier")
        return Convolution(filters=filters, groups=channels, **config)
