"""Convolutions over one to three axes: plain, transposed and depthwise."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from deel_style_lip import arguments, backend
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.contract import Gain
from deel_style_lip.linalg import spectrum
from deel_style_lip.operators import borders, layout
from deel_style_lip.operators.base import Operator


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sliding(Operator):
    """What all convolutions share. They slide over as many axes as `kernel_size` has entries."""

    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    dilation_rate: tuple[int, ...]

    _STOCK_NAME: ClassVar[str]
    _INITIALIZER: ClassVar[str] = "kernel_initializer"

    @classmethod
    def checked(cls, rank: int, padding: str, data_format: str | None, **sizes: Any) -> Self:
        """Builds one from a user's arguments; `sizes` are the other fields."""
        causal = ("causal",) if rank == 1 and cls is not Transposed else ()
        modes = (*borders.STOCK, "circular", *borders.MIRRORED, *causal)
        for name, value in sizes.items():
            if name in ("kernel_size", "strides", "dilation_rate"):
                sizes[name] = arguments.per_axis(name, value, rank)
            elif name != "output_padding":
                sizes[name] = arguments.positive_integer(name, value)
            elif value is not None:
                sizes[name] = arguments.per_axis(name, value, rank, least=0)
        return cls(
            padding=arguments.one_of("padding", padding, modes),
            data_format=arguments.image_data_format(data_format),
            **sizes,
        )

    @abc.abstractmethod
    def _convolve(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        """What the stock layer does."""

    @property
    def rank(self) -> int:
        return len(self.kernel_size)

    @property
    def tap_strides(self) -> tuple[int, ...]:
        """The stride counted in taps. With it, a dilated kernel has the norm of a compact one."""
        pairs = zip(self.strides, self.dilation_rate, strict=True)
        return tuple(stride // math.gcd(stride, dilation) for stride, dilation in pairs)

    @property
    def overlap(self) -> float:
        if self.padding not in borders.MIRRORED:
            return borders.window_overlap(self.kernel_size, self.tap_strides)
        axes = zip(self.kernel_size, self.strides, self.dilation_rate, strict=True)
        return math.sqrt(math.prod(borders.most_mirrored_reads(*a, self.padding) for a in axes))

    @property
    def is_stock(self) -> bool:
        return self.padding in borders.STOCK

    def input_spec(self) -> keras.InputSpec:
        return keras.InputSpec(ndim=self.rank + 2)

    def output_shape(self, input_shape: Shape) -> Shape:
        self._check_sizes(self.sizes(input_shape))
        padding = self.padding if self.is_stock else "same"
        return tuple(self._unbuilt(padding=padding).compute_output_shape(input_shape))

    def sizes(self, input_shape: Shape) -> Shape:
        return tuple(input_shape[i] for i in layout.spatial_axes(self.data_format, self.rank + 2))

    def apply(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        linear = functools.partial(self.around, lambda x: self._convolve(x, kernel))
        return backend.never_empty(linear, inputs)

    def around(self, core: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if self.padding == "circular":
            # Windows that met out of step at the seam would break every bound.
            inputs = layout.whole_blocks(inputs, self.strides)
        return core(self._padded(inputs))

    def by_group(self, kernel: np.ndarray) -> np.ndarray:
        """The kernel as (*taps, groups, inputs, outputs)."""
        _, groups, columns = self.split_shape(kernel.shape)
        return kernel.reshape(*self.kernel_size, -1, groups, columns).swapaxes(-3, -2)

    def gain(self, kernel: np.ndarray) -> Gain:
        by_matrix, roundings = self.matrix_bound(kernel), self.roundings(kernel.shape)
        if self.overlap == 1:
            return Gain(by_matrix, roundings)
        endless = spectrum.convolution_norm(self.by_group(kernel), self.tap_strides)
        by_spectrum = self._mirror_factor * endless
        if not by_spectrum < by_matrix:
            return Gain(by_matrix, roundings)
        # A partial sum applies a part of the kernel, which only `by_matrix` bounds.
        return Gain(by_spectrum, math.ceil(roundings * by_matrix / by_spectrum))

    @property
    def _extents(self) -> tuple[int, ...]:
        pairs = zip(self.kernel_size, self.dilation_rate, strict=True)
        return tuple(dilation * (size - 1) + 1 for size, dilation in pairs)

    @property
    def _margins(self) -> list[borders.Margin]:
        pairs = zip(self._extents, self.strides, strict=True)
        return [borders.margin(extent, stride, self.padding) for extent, stride in pairs]

    @property
    def _mirror_factor(self) -> float:
        return math.sqrt(math.prod(borders.most_copies(m, self.padding) for m in self._margins))

    @property
    def _window(self) -> dict[str, Any]:
        """The keywords that Keras's convolution ops share."""
        return {
            "strides": self.strides,
            "padding": self.padding if self.is_stock else "valid",
            "data_format": "channels_last",
            "dilation_rate": self.dilation_rate,
        }

    @property
    def _has_depthwise_op(self) -> bool:
        """TensorFlow's takes unequal strides only through oneDNN."""
        return self.rank < 3 and len(set(self.strides)) == 1

    @property
    def _spreads(self) -> bool:
        """Keras's layers refuse a stride with a dilation, which then goes into the kernel."""
        return max(self.strides) > 1 and max(self.dilation_rate) > 1

    def _spread(self, kernel: Tensor) -> Tensor:
        """The dilated kernel, written out with its zeros."""
        for axis, dilation in enumerate(self.dilation_rate):
            places = np.arange(self._extents[axis])
            shape = [-1 if other == axis else 1 for other in range(self.rank + 2)]
            taps = ops.take(kernel, places // dilation, axis=axis)
            kernel = ops.where((places % dilation == 0).reshape(shape), taps, ops.zeros_like(taps))
        return kernel

    def _check_sizes(self, sizes: Shape) -> None:
        needed = tuple(borders.smallest_size(margin, self.padding) for margin in self._margins)
        if any(size and size < least for size, least in zip(sizes, needed, strict=True)):
            raise ValueError(
                f"`padding={self.padding!r}` with this kernel needs spatial sizes of at least "
                f"{needed}, but received {sizes}."
            )

    def _padded(self, inputs: Tensor) -> Tensor:
        if self.is_stock:
            return inputs
        self._check_sizes(tuple(inputs.shape[1:-1]))
        return borders.pad(inputs, self._margins, self.padding)

    def _stock_config(self) -> dict[str, Any]:
        config = {**self.config(), "padding": self._window["padding"], self._INITIALIZER: "zeros"}
        if self._spreads:
            config.update(kernel_size=self._extents, dilation_rate=1)
        return config

    def _unbuilt(self, **kwargs: Any) -> keras.Layer:
        kind = getattr(keras.layers, self._STOCK_NAME.format(self.rank))
        return kind(**{**self._stock_config(), **kwargs})

    def _stock(self, kernel: np.ndarray, **kwargs: Any) -> keras.Layer:
        layer = self._unbuilt(**kwargs)
        shape: list[int | None] = [None] * (self.rank + 2)
        shape[self.channel_axis] = self._channels(kernel.shape)
        layer.build(tuple(shape))
        layer.kernel.assign(self._spread(kernel) if self._spreads else kernel)
        return layer

    def _channels(self, kernel_shape: tuple[int, ...]) -> int:
        return kernel_shape[-2]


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

    def _terms(self, kernel_shape: tuple[int, ...]) -> int:
        return math.prod(self.kernel_size) * kernel_shape[-1] // self.groups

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
