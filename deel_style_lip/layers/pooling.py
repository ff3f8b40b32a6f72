"""Pooling, scaled so that its constant is `k_coef_lip`."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from deel_style_lip import arguments, backend, operators
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.contract import PACKAGE, Gain, LipschitzLayer, rounded_up, scaled
from deel_style_lip.linalg import norms


class _Pooling2D(LipschitzLayer):
    """A pooling over windows of n pixels, whose constant on one window is 1/√n."""

    def __init__(
        self,
        pool_size: int | Sequence[int] = 2,
        strides: int | Sequence[int] | None = None,
        padding: str = "valid",
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.pool_size = arguments.per_axis("pool_size", pool_size, 2)
        self.strides = arguments.per_axis("strides", pool_size if strides is None else strides, 2)
        self.padding = arguments.one_of("padding", padding, ("valid",))
        self.data_format = arguments.image_data_format(data_format)
        self.input_spec = keras.InputSpec(ndim=4)

    @abc.abstractmethod
    def _pool(self, x: Tensor) -> Tensor:
        """Pools a channels-last tensor."""

    def forward(self, inputs: Tensor) -> Tensor:
        overlap = operators.window_overlap(self.pool_size, self.strides)
        factor = self.k_coef_lip * math.sqrt(math.prod(self.pool_size)) / overlap
        dtype = backend.dtype_of(inputs)
        wide = backend.at_least_float32(dtype)  # 300² overflows float16
        x = inputs if dtype == wide else ops.cast(inputs, wide)
        outputs = scaled(operators.in_layout(self.data_format, self._pool, x), factor)
        return outputs if dtype == wide else ops.cast(outputs, dtype)

    def gain(self, input_shape: Shape) -> Gain:
        return Gain(rounded_up(self.k_coef_lip), roundings=math.prod(self.pool_size) + 4)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return keras.layers.AveragePooling2D(**self._geometry()).compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._geometry()}

    def _geometry(self) -> dict[str, Any]:
        names = ("pool_size", "strides", "padding", "data_format")
        return {name: getattr(self, name) for name in names}

    def _mean(self, x: Tensor) -> Tensor:
        return ops.average_pool(x, self.pool_size, self.strides, self.padding, "channels_last")


@keras.saving.register_keras_serializable(PACKAGE)
class ScaledAveragePooling2D(_Pooling2D):
    """The sum of each window, divided by the root of its size.

    Args:
        pool_size: the window, as one integer or two.
        strides: the step between windows; by default `pool_size`. If windows overlap, the output
            is also divided by √∏⌈pool_size / strides⌉.
        padding: `"valid"`.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    Shapes: as for `keras.layers.AveragePooling2D`. Height and width may be unknown.

    >>> float(ScaledAveragePooling2D(2)(ops.ones((1, 2, 2, 1)))[0, 0, 0, 0])
    2.0
    """

    def _pool(self, x: Tensor) -> Tensor:
        return self._mean(x)


@keras.saving.register_keras_serializable(PACKAGE)
class ScaledL2NormPooling2D(_Pooling2D):
    """The L2 norm of each window. It keeps the norm of the input and of the gradient.

    The arguments and shapes are those of `ScaledAveragePooling2D`. A window of zeros has
    output 0 and gradient 0.

    >>> window = ops.reshape(ops.array([3.0, 0.0, 0.0, -4.0]), (1, 2, 2, 1))
    >>> float(ScaledL2NormPooling2D(2)(window)[0, 0, 0, 0])
    5.0
    """

    def _pool(self, x: Tensor) -> Tensor:
        return norms.safe_sqrt(self._mean(ops.square(x)))
