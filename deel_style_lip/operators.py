"""Geometry: how a kernel acts on an input, and how large the resulting linear map can be."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import arguments
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.contract import Gain
from deel_style_lip.linalg import norms, spectrum


class Operator(abc.ABC):
    """A family of linear maps, one for each kernel. Kernels end in the output channels.

    `apply` and `stock_layer` work on inputs whose channels come last; `in_layout` adapts them.
    """

    data_format: str

    @abc.abstractmethod
    def input_spec(self) -> keras.InputSpec:
        """The ranks of input that it takes."""

    @abc.abstractmethod
    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        """The kernel's shape for this many input channels."""

    @abc.abstractmethod
    def apply(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        """The linear map."""

    @property
    @abc.abstractmethod
    def overlap(self) -> float:
        """The map's norm is at most this times the norm of the kernel as a matrix."""

    @abc.abstractmethod
    def gain(self, kernel: np.ndarray) -> Gain:
        """A proven bound for any kernel, at any input size."""

    @abc.abstractmethod
    def stock_layer(self, **kwargs: Any) -> keras.Layer:
        """The unbuilt Keras layer of the same geometry; `kwargs` go to it."""

    @abc.abstractmethod
    def config(self) -> dict[str, Any]:
        """The geometry, under the keywords of the stock layer."""

    @property
    def channel_axis(self) -> int:
        return channel_axis(self.data_format)

    def channels_last(self) -> "Operator":
        return self

    def output_shape(self, input_shape: Shape) -> Shape:
        return self.stock_layer().compute_output_shape(input_shape)


@dataclasses.dataclass(frozen=True)
class Dense(Operator):
    """A matrix product over the last axis."""

    units: int
    data_format = "channels_last"

    def input_spec(self) -> keras.InputSpec:
        return keras.InputSpec(min_ndim=2)

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        return (channels, self.units)

    def apply(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return ops.matmul(inputs, kernel)

    @property
    def overlap(self) -> float:
        return 1.0

    def gain(self, kernel: np.ndarray) -> Gain:
        return Gain(norms.proven_norm(kernel), _roundings(kernel), matrix=kernel)

    def stock_layer(self, **kwargs: Any) -> keras.Layer:
        return keras.layers.Dense(self.units, **kwargs)

    def config(self) -> dict[str, Any]:
        return {"units": self.units}


@dataclasses.dataclass(frozen=True)
class Convolution(Operator):
    """A zero-padded convolution over as many axes as `kernel_size` has entries."""

    filters: int
    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    data_format: str
    dilation_rate: tuple[int, ...]

    @classmethod
    def checked(cls, rank: int, filters: int, padding: str, data_format: Any, **sizes: Any) -> Any:
        """Builds one from a user's arguments; `sizes` are the three that have an entry per axis."""
        convolution = cls(
            filters=arguments.positive_integer("filters", filters),
            padding=arguments.one_of("padding", padding, ("same", "valid")),
            data_format=arguments.image_data_format(data_format),
            **{name: arguments.per_axis(name, value, rank) for name, value in sizes.items()},
        )
        if max(convolution.strides) > 1 and max(convolution.dilation_rate) > 1:
            raise ValueError(
                "`strides` and `dilation_rate` cannot both be above 1, but received "
                f"strides={convolution.strides} and dilation_rate={convolution.dilation_rate}."
            )
        return convolution

    def input_spec(self) -> keras.InputSpec:
        return keras.InputSpec(ndim=len(self.kernel_size) + 2)

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        return (*self.kernel_size, channels, self.filters)

    def apply(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return ops.conv(
            inputs, kernel, self.strides, self.padding, "channels_last", self.dilation_rate
        )

    @property
    def overlap(self) -> float:
        return window_overlap(self.kernel_size, self._tap_strides)

    def gain(self, kernel: np.ndarray) -> Gain:
        by_matrix = self.overlap * norms.proven_norm(kernel.reshape(-1, kernel.shape[-1]))
        by_spectrum = spectrum.convolution_norm(kernel, self._tap_strides)
        if not by_spectrum < by_matrix:
            return Gain(by_matrix, _roundings(kernel))
        # A partial sum applies a part of the kernel, which only `by_matrix` bounds.
        return Gain(by_spectrum, math.ceil(_roundings(kernel) * by_matrix / by_spectrum))

    def stock_layer(self, **kwargs: Any) -> keras.Layer:
        by_rank = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
        return by_rank[len(self.kernel_size) - 1](**self.config(), **kwargs)

    def config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def channels_last(self) -> Operator:
        return dataclasses.replace(self, data_format="channels_last")

    @property
    def _tap_strides(self) -> tuple[int, ...]:
        """The stride counted in taps. With it, a dilated kernel has the norm of a compact one."""
        pairs = zip(self.strides, self.dilation_rate, strict=True)
        return tuple(stride // math.gcd(stride, dilation) for stride, dilation in pairs)


def window_overlap(window: tuple[int, ...], strides: tuple[int, ...]) -> float:
    """The root of the most windows that read one pixel.

    >>> window_overlap((3, 3), (1, 1)), window_overlap((3, 3), (2, 2))
    (3.0, 2.0)
    """
    return math.sqrt(
        math.prod(-(-size // step) for size, step in zip(window, strides, strict=True))
    )


def channel_axis(data_format: str) -> int:
    return -1 if data_format == "channels_last" else 1


def in_layout(data_format: str, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Applies a function of channels-last tensors; TensorFlow's CPU kernels know no other."""
    rank = len(inputs.shape)
    if data_format == "channels_last" or rank == 2:
        return function(inputs)
    outputs = function(ops.transpose(inputs, (0, *range(2, rank), 1)))
    return ops.transpose(outputs, (0, rank - 1, *range(1, rank - 1)))


def _roundings(kernel: np.ndarray) -> int:
    """One for each term of a sum and the bias; the products together weigh the root of that."""
    terms = math.prod(kernel.shape[:-1])
    return terms + math.isqrt(terms) + 2
