"""What all convolutions share: a window that slides over one to three axes, and its padding."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from deel_style_lip.backend import Shape, Tensor, replicas
from deel_style_lip.core.operators import borders, layout
from deel_style_lip.core.operators.base import Operator
from deel_style_lip.linalg import convolution_norm
from deel_style_lip.user_io import arguments


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sliding(Operator):
    """It slides over as many axes as `kernel_size` has entries."""

    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    dilation_rate: tuple[int, ...]

    _STOCK_NAME: ClassVar[str]
    _CAUSAL: ClassVar[bool] = True  # whether it takes causal padding, over one axis
    _INITIALIZER: ClassVar[str] = "kernel_initializer"

    @classmethod
    def checked(cls, rank: int, padding: str, data_format: str | None, **sizes: Any) -> Self:
        """Builds one from a user's arguments; `sizes` are the other fields."""
        causal = ("causal",) if rank == 1 and cls._CAUSAL else ()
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
        return replicas.never_empty(linear, inputs)

    def around(self, core: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if self.padding == "circular":
            # Windows that met out of step at the seam would break every bound.
            inputs = layout.whole_blocks(inputs, self.strides)
        return core(self._padded(inputs))

    def by_group(self, kernel: np.ndarray) -> np.ndarray:
        """The kernel as (*taps, groups, inputs, outputs)."""
        _, groups, columns = self.split_shape(kernel.shape)
        return kernel.reshape(*self.kernel_size, -1, groups, columns).swapaxes(-3, -2)

    def norm(self, kernel: np.ndarray, matrix_bound: float) -> float:
        if self.overlap == 1:
            return matrix_bound
        endless = convolution_norm.convolution_norm(self.by_group(kernel), self.tap_strides)
        return min(matrix_bound, self._mirror_factor * endless)

    @property
    def _taps(self) -> int:
        return math.prod(self.kernel_size)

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
