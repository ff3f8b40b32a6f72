"""Activations that fold space along a line, instead of sorting."""

import math
from typing import Any

import keras
from keras import ops

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.layer import (
    scaled,
    serializable,
)
from deel_style_lip.layers.channelwise import ChannelsLayer
from deel_style_lip.program.primitive_layer import PrimitiveLayer
from deel_style_lip.program.primitives.affine import scaling
from deel_style_lip.program.primitives.base import Primitive
from deel_style_lip.program.primitives.piecewise import ABS, Halves, Leaky, PairReflection


@serializable
class Abs(PrimitiveLayer):
    """The absolute value, whose slope is ±1 even at 0.

    Args:
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    >>> ops.convert_to_numpy(Abs()(ops.array([[-2.0, 1.0]])))
    array([[2., 1.]], dtype=float32)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def forward(self, inputs: Tensor) -> Tensor:
        return scaled(ops.where(inputs < 0, -inputs, inputs), self.k_coef_lip)

    def primitives(self, input_shape: Shape) -> list[Primitive]:
        return [ABS, *scaling(self.k_coef_lip)]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return tuple(input_shape)


@serializable
class CReLU(ChannelsLayer):
    """[relu(x), relu(−x)], which doubles the channels and keeps the norm. deel-lip's `MaxMin`.

    Args:
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    >>> ops.convert_to_numpy(CReLU()(ops.array([[-2.0, 1.0]]))) + 0
    array([[0., 1., 2., 0.]], dtype=float32)
    """

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        channels = self._known_channels(input_shape, self._channel_axis)
        return self._with_sizes(input_shape, self._sizes(input_shape), 2 * channels)

    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        return [Halves()]


@serializable
class ConstPReLU(ChannelsLayer):
    """x where it is positive, else α·x, with a learnt α in [−1, 1] for each channel.

    Args:
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        alpha_initializer: the starting α. At −1 or 1 the layer keeps the norm.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    >>> layer = ConstPReLU(alpha_initializer=keras.initializers.Constant(-3))
    >>> ops.convert_to_numpy(layer(ops.array([[-2.0, 1.0]])))
    array([[2., 1.]], dtype=float32)
    """

    def __init__(
        self, *, data_format: str | None = None, alpha_initializer: Any = "zeros", **kwargs: Any
    ) -> None:
        super().__init__(data_format, **kwargs)
        self.alpha_initializer = keras.initializers.get(alpha_initializer)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        channels = self._known_channels(input_shape, self._channel_axis)
        self.input_spec.axes = {self._channel_axis: channels}
        self.alpha = self._add_exact_weight(
            name="alpha", shape=(channels,), initializer=self.alpha_initializer, constraint=_clipped
        )

    def condense(self) -> None:
        self.alpha.assign(_clipped(self.alpha))

    def get_config(self) -> dict[str, Any]:
        initializer = keras.initializers.serialize(self.alpha_initializer)
        return {**super().get_config(), "alpha_initializer": initializer}

    def _parameters(self) -> list[Tensor]:
        return [_clipped(self.alpha)]

    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        return [Leaky(*parameters)]


@serializable
class PReLUlip(ConstPReLU):
    """`ConstPReLU` under deel-lip's name."""

    def __init__(self, k_coef_lip: float = 1.0, **kwargs: Any) -> None:
        super().__init__(k_coef_lip=k_coef_lip, **kwargs)


@serializable
class Householder(ChannelsLayer):
    """Reflects pairs of channels to one side of a learnt line (Singla et al., arXiv 2108.04062).

    Channel i of the first half is paired with channel i of the second, and their line is at the
    angle θ/2. The Jacobian is orthogonal everywhere.

    Args:
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        theta_initializer: the starting θ; by default π/2, which sorts each pair.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    >>> ops.convert_to_numpy(Householder()(ops.array([[3.0, 1.0]]))).round(5)
    array([[1., 3.]], dtype=float32)
    """

    def __init__(
        self, data_format: str | None = None, *, theta_initializer: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(data_format, **kwargs)
        default = keras.initializers.Constant(math.pi / 2)
        self.theta_initializer = keras.initializers.get(theta_initializer or default)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        channels = self._known_channels(input_shape, self._channel_axis, multiple=2)
        self.input_spec.axes = {self._channel_axis: channels}
        self.theta = self._add_exact_weight(
            name="theta", shape=(channels // 2,), initializer=self.theta_initializer
        )

    def get_config(self) -> dict[str, Any]:
        initializer = keras.initializers.serialize(self.theta_initializer)
        return {**super().get_config(), "theta_initializer": initializer}

    def _parameters(self) -> list[Tensor]:
        """The unit normal of each line. Libraries give up on the sine of a huge angle."""
        half = ops.clip(self.theta, -1e4, 1e4) / 2
        return [ops.sin(half), -ops.cos(half)]

    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        return [PairReflection(*parameters)]


def _clipped(alpha: Tensor) -> Tensor:
    return ops.clip(alpha, -1, 1)
