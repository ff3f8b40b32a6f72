"""What every operator offers, and the dense one."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.layer import graph_name
from deel_style_lip.core.operators import layout
from deel_style_lip.linalg import norms


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operator(abc.ABC):
    """A family of linear maps, one for each kernel. Kernels are shaped as in the stock layer.

    Its functions of tensors take the channels last; `in_layout` adapts them.
    """

    data_format: str = "channels_last"

    @abc.abstractmethod
    def input_spec(self) -> keras.InputSpec:
        """The ranks of input that it takes."""

    @abc.abstractmethod
    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        """The kernel's shape for this many input channels."""

    @abc.abstractmethod
    def output_shape(self, input_shape: Shape) -> Shape:
        """Raises `ValueError` for an input that is too small."""

    @abc.abstractmethod
    def apply(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        """The linear map."""

    @abc.abstractmethod
    def _stock(self, kernel: np.ndarray, **kwargs: Any) -> keras.Layer:
        """A built Keras layer that holds the kernel; `kwargs` go to it."""

    @property
    def overlap(self) -> float:
        """The map's norm is at most this times the largest norm of the kernel's `matrices`."""
        return 1.0

    @property
    def channel_axis(self) -> int:
        return layout.channel_axis(self.data_format)

    @property
    def is_stock(self) -> bool:
        """Whether `stock_layer` is the whole map, with nothing `around` it."""
        return True

    def around(self, core: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Applies `core`, the `stock_layer`, with the padding that Keras's layers lack."""
        return core(inputs)

    def stock_layer(
        self, kernel: Tensor, bias: Tensor | None, name: str, **kwargs: Any
    ) -> keras.Layer:
        """A Keras layer with copies of these weights; `kwargs` go to it."""
        kwargs["name"] = graph_name(name)
        copy = np.array(kernel)  # JAX would share the buffer
        layer = self._stock(copy, use_bias=bias is not None, dtype=copy.dtype.name, **kwargs)
        if bias is not None:
            layer.bias.assign(np.array(bias))
        return layer

    def channels_last(self) -> "Operator":
        return dataclasses.replace(self, data_format="channels_last")

    def config(self) -> dict[str, Any]:
        """The geometry, under the keywords of the stock layer."""
        return dataclasses.asdict(self)

    def split_shape(self, kernel_shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The kernel as (rows, groups, columns): one matrix for each group of channels."""
        return math.prod(kernel_shape[:-1]), 1, kernel_shape[-1]

    def matrices(self, kernel: Tensor) -> Tensor:
        """The kernel as a matrix or, if it has groups, as a stack of them."""
        rows, groups, columns = self.split_shape(tuple(kernel.shape))
        if groups == 1:
            return ops.reshape(kernel, (rows, columns))
        return ops.transpose(ops.reshape(kernel, (rows, groups, columns)), (1, 0, 2))

    def map_matrices(self, function: Callable[[Tensor], Tensor], kernel: Tensor) -> Tensor:
        """The kernel whose `matrices` are `function` of this one's."""
        kernel = ops.convert_to_tensor(kernel)
        result = function(self.matrices(kernel))
        if len(result.shape) == 3:
            result = ops.transpose(result, (1, 0, 2))
        return ops.reshape(result, kernel.shape)

    def matrix_bound(self, kernel: np.ndarray) -> float:
        """A bound on the map, and on the map of any part of the kernel, as in a partial sum."""
        stack = kernel.reshape(self.split_shape(kernel.shape)).swapaxes(0, 1)
        return self.overlap * norms.proven_norm(stack)

    def norm(self, kernel: np.ndarray, matrix_bound: float) -> float:
        """A proven bound on the map at any input size, given the kernel's `matrix_bound`."""
        return matrix_bound

    def terms(self, kernel_shape: tuple[int, ...]) -> int:
        """How many products one output entry sums."""
        return self.split_shape(kernel_shape)[0]

    def roundings(self, kernel_shape: tuple[int, ...]) -> int:
        return norms.roundings_of_products(self.terms(kernel_shape))

    def between_scales(self, kernel: np.ndarray, before: Any, after: Any) -> np.ndarray:
        """The kernel that also scales the input and the output channels, by numbers or vectors."""
        _, groups, columns = self.split_shape(kernel.shape)
        blocks = kernel.reshape(self._taps, -1, groups, columns)
        before, after = (
            np.reshape(v, (groups if np.size(v) > 1 else 1, -1)) for v in (before, after)
        )
        return (blocks * before.T[..., None] * after).reshape(kernel.shape)

    @property
    def _taps(self) -> int:
        return 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dense(Operator):
    """A matrix product over the last axis."""

    units: int

    def input_spec(self) -> keras.InputSpec:
        return keras.InputSpec(min_ndim=2)

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        return (channels, self.units)

    def output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def apply(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return ops.matmul(inputs, kernel)

    def adjoint(self, kernel: Tensor) -> tuple[Operator, Tensor]:
        """The operator and the kernel of the transposed map."""
        return Dense(units=kernel.shape[0]), ops.transpose(kernel)

    def config(self) -> dict[str, Any]:
        return {"units": self.units}

    def _stock(self, kernel: np.ndarray, **kwargs: Any) -> keras.Layer:
        layer = keras.layers.Dense(self.units, kernel_initializer="zeros", **kwargs)
        layer.build((None, kernel.shape[0]))
        layer.kernel.assign(kernel)
        return layer
