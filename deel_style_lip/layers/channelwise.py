"""The base of the layers that have a data format but no kernel."""

import abc
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core import operators
from deel_style_lip.program.primitive_layer import PrimitiveLayer
from deel_style_lip.program.primitives.affine import scaling
from deel_style_lip.program.primitives.base import Primitive, chained
from deel_style_lip.program.primitives.piecewise import in_layout
from deel_style_lip.user_io import arguments


class ChannelsLayer(PrimitiveLayer):
    """`k_coef_lip` times some primitives of a channels-last tensor, which subclasses name."""

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = arguments.image_data_format(data_format)
        self.input_spec = keras.InputSpec(min_ndim=2)

    @abc.abstractmethod
    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        """The parameters are tensors in a call of the layer, and arrays in a program."""

    def _parameters(self) -> list[Tensor]:
        """What `_primitives` needs of the weights, once they are constrained."""
        return []

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = backend.dtype_of(inputs)
        return self._applied(inputs, [ops.cast(value, dtype) for value in self._parameters()])

    def primitives(self, input_shape: Shape) -> list[Primitive]:
        return self._whole(input_shape, [np.array(value) for value in self._parameters()])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return tuple(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "data_format": self.data_format}

    @property
    def _channel_axis(self) -> int:
        return operators.channel_axis(self.data_format)

    def _applied(self, inputs: Tensor, parameters: list[Tensor]) -> Tensor:
        return chained([p.apply for p in self._whole(tuple(inputs.shape), parameters)], inputs)

    def _whole(self, shape: Shape, parameters: list[Tensor]) -> list[Primitive]:
        own = [*self._primitives(shape, *parameters), *scaling(self._factor)]
        return in_layout(self.data_format, shape, own)

    @property
    def _factor(self) -> float:
        return self.k_coef_lip

    def _with_sizes(self, shape: Shape, sizes: list[int | None], channels: int | None) -> Shape:
        last = self.data_format == "channels_last"
        return (shape[0], *sizes, channels) if last else (shape[0], channels, *sizes)

    def _sizes(self, shape: Shape) -> list[int | None]:
        return [shape[axis] for axis in operators.spatial_axes(self.data_format, len(shape))]
