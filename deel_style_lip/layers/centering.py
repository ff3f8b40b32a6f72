"""Stand-ins for normalisation. They subtract a mean and never divide, so their constant is 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor, replicas
from deel_style_lip.core.layer import serializable
from deel_style_lip.layers.channelwise import ChannelsLayer
from deel_style_lip.program.primitives.affine import Scale
from deel_style_lip.program.primitives.averages import Centering
from deel_style_lip.program.primitives.base import Primitive
from deel_style_lip.user_io import arguments


class _Centering(ChannelsLayer):
    def __init__(self, data_format: str | None, use_bias: bool, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.use_bias = bool(use_bias)

    def build(self, input_shape: Shape) -> None:
        self.channels = self._known_channels(input_shape, self._channel_axis)
        self.input_spec.axes = {self._channel_axis: self.channels}
        if self.use_bias:
            self.bias = self._add_exact_weight(
                name="bias", shape=(self.channels,), initializer="zeros"
            )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "use_bias": self.use_bias}

    def _bias(self) -> Tensor:
        dtype = backend.at_least_float32(self.variable_dtype)
        return ops.convert_to_tensor(self.bias) if self.use_bias else ops.zeros((), dtype)


@serializable
class BatchCentering(_Centering):
    """Batch normalisation without the division: x − mean + bias, with a mean for each channel.

    In training the mean is the batch's, over all replicas, and the constant holds for the batch
    as a whole. At inference, and when the layer is frozen, it is a moving average.

    Args:
        momentum: the share of the moving average that each step keeps. The first steps keep less,
            so that the average does not start from 0.
        use_bias: whether to add a learnt bias for each channel.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    >>> layer = BatchCentering()
    >>> _ = layer(ops.array([[1.0], [3.0]]), training=True)
    >>> float(layer(ops.array([[7.0]]))[0, 0])
    5.0
    """

    def __init__(
        self,
        momentum: float = 0.9,
        use_bias: bool = True,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, use_bias, **kwargs)
        self.momentum = arguments.fraction("momentum", momentum, zero=True)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        state = {"initializer": "zeros", "trainable": False}
        self.moving_mean = self._add_exact_weight(
            name="moving_mean", shape=(self.channels,), **state
        )
        self.steps = self._add_exact_weight(name="steps", shape=(), **state)

    def forward_in_training(self, inputs: Tensor) -> Tensor:
        if not self.trainable:
            return self.forward(inputs)
        wide = ops.cast(inputs, self.moving_mean.dtype)
        axes = [axis for axis in range(len(wide.shape)) if axis != self._channel_axis % wide.ndim]
        count = ops.cast(ops.size(wide) // self.channels, wide.dtype)
        total, count = map(replicas.total, (ops.sum(wide, axes), count))
        mean = total / ops.maximum(count, 1)
        steps = ops.relu(self.steps) + 1
        rate = ops.maximum(1 - self.momentum, 1 / steps)
        # A step that overflowed, which loss scaling skips, must not stay in the average.
        change = ops.where(ops.isfinite(mean), mean - self.moving_mean, 0)
        self.moving_mean.assign(self.moving_mean + rate * change)
        self.steps.assign(steps)
        shift = ops.cast(self._bias() - mean, inputs.dtype)
        return self._applied(inputs, [shift])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum}

    def _parameters(self) -> list[Tensor]:
        return [self._bias() - self.moving_mean]

    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        return [Scale(shift=parameters[0])]


@serializable
class LayerCentering(_Centering):
    """Layer normalisation without the division: x − mean + bias, with each sample's own mean.

    Args:
        axis: the axis or axes of the mean; by default the channels.
        use_bias: whether to add a learnt bias for each channel.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    >>> ops.convert_to_numpy(LayerCentering()(ops.array([[1.0, 3.0]])))
    array([[-1.,  1.]], dtype=float32)
    """

    def __init__(
        self,
        axis: int | Sequence[int] | None = None,
        use_bias: bool = True,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, use_bias, **kwargs)
        self.axis = np.ravel(self._channel_axis if axis is None else axis).tolist()

    def build(self, input_shape: Shape) -> None:
        self._axes(len(input_shape))
        super().build(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "axis": list(self.axis)}

    def _parameters(self) -> list[Tensor]:
        return [self._bias()]

    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        return [Centering(self._axes(len(shape))), Scale(shift=parameters[0])]

    def _axes(self, ndim: int) -> tuple[int, ...]:
        """`axis`, for the same tensor with its channels last."""
        if not self.axis or not all(isinstance(a, int) and 0 < abs(a) < ndim for a in self.axis):
            raise ValueError(
                f"`axis` must name axes of one sample, but layer {self.name!r} received "
                f"{self.axis} for an input of rank {ndim}."
            )
        moved = [0, ndim - 1, *range(1, ndim - 1)] if self._channel_axis == 1 else range(ndim)
        return tuple(sorted({moved[axis] for axis in self.axis}))
