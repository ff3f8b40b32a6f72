"""The base of the layers that have a data format but no kernel."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core import operators
from deel_style_lip.core.layer import LipschitzLayer, scaled
from deel_style_lip.user_io import arguments


class ChannelsLayer(LipschitzLayer):
    """`k_coef_lip` times a function that is written for channels-last tensors.

    Subclasses write `_transform` and `gain`.
    """

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = arguments.image_data_format(data_format)
        self.input_spec = keras.InputSpec(min_ndim=2)

    @abc.abstractmethod
    def _transform(self, x: Tensor, *parameters: Tensor) -> Tensor:
        """The function, in stock ops. In an export the parameters are NumPy constants."""

    def _parameters(self) -> list[Tensor]:
        """What `_transform` needs of the weights, once they are constrained."""
        return []

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = backend.dtype_of(inputs)
        parameters = [ops.cast(value, dtype) for value in self._parameters()]
        return self._laid_out(lambda x: self._transform(x, *parameters), inputs)

    def frozen(self) -> Callable[[Tensor], Tensor]:
        parameters = [np.array(value) for value in self._parameters()]
        return functools.partial(self._laid_out, lambda x: self._transform(x, *parameters))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return tuple(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "data_format": self.data_format}

    @property
    def _channel_axis(self) -> int:
        return operators.channel_axis(self.data_format)

    def _laid_out(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        return scaled(operators.in_layout(self.data_format, function, inputs), self.k_coef_lip)

    def _with_sizes(self, shape: Shape, sizes: list[int | None], channels: int | None) -> Shape:
        last = self.data_format == "channels_last"
        return (shape[0], *sizes, channels) if last else (shape[0], channels, *sizes)

    def _sizes(self, shape: Shape) -> list[int | None]:
        return [shape[axis] for axis in operators.spatial_axes(self.data_format, len(shape))]
