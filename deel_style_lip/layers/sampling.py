"""Changes of resolution that only move values, and so lose nothing."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.layer import serializable
from deel_style_lip.core.operators import layout
from deel_style_lip.layers.channelwise import ChannelsLayer
from deel_style_lip.program.primitives.base import Primitive
from deel_style_lip.program.primitives.piecewise import Move
from deel_style_lip.user_io import arguments


class _Sampling(ChannelsLayer):
    def __init__(
        self, pool_size: int | Sequence[int] = 2, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(data_format, **kwargs)
        sizes = arguments.per_axis("pool_size", pool_size, np.size(pool_size))
        self.pool_size = sizes if np.ndim(pool_size) else sizes[0]
        self.input_spec = keras.InputSpec(min_ndim=3, max_ndim=5)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pool_size": self.pool_size}

    def _block(self, shape: Shape) -> tuple[int, ...]:
        return arguments.per_axis("pool_size", self.pool_size, len(shape) - 2)


@serializable
class InvertibleDownSampling(_Sampling):
    """Turns each block of pixels into channels, over one to three axes.

    Args:
        pool_size: the block, as one integer or one for each axis. It must divide the input's size.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    Shapes: `(batch, h, w, c)` to `(batch, h / p, w / q, p·q·c)`, for `pool_size=(p, q)`.

    >>> image = ops.reshape(ops.arange(4.0), (1, 2, 2, 1))
    >>> ops.convert_to_numpy(InvertibleDownSampling(2)(image))
    array([[[[0., 1., 2., 3.]]]], dtype=float32)
    """

    def build(self, input_shape: Shape) -> None:
        self._dividing_block(self._sizes(input_shape))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        block, sizes = self._block(input_shape), self._sizes(input_shape)
        channels = self._known_channels(input_shape, self._channel_axis) * math.prod(block)
        smaller = [size and -(-size // step) for size, step in zip(sizes, block, strict=True)]
        return self._with_sizes(input_shape, smaller, channels)

    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        block = self._dividing_block(self._sizes(shape))
        return [Move(functools.partial(layout.to_depth, block=block))]

    def _dividing_block(self, sizes: list[int | None]) -> tuple[int, ...]:
        block = self._block((None, *sizes, None))
        if not layout.divides(block, sizes):
            raise ValueError(
                f"`pool_size={block}` must divide the input's size, but layer {self.name!r} "
                f"received {tuple(sizes)}. Pad or crop the input."
            )
        return block


@serializable
class InvertibleUpSampling(_Sampling):
    """The inverse of `InvertibleDownSampling`, with the same arguments.

    >>> tuple(InvertibleUpSampling((2, 3))(ops.ones((1, 4, 4, 12))).shape)
    (1, 8, 12, 2)
    """

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        block, sizes = self._block(input_shape), self._sizes(input_shape)
        depth = self._known_channels(input_shape, self._channel_axis, math.prod(block))
        larger = [size and size * step for size, step in zip(sizes, block, strict=True)]
        return self._with_sizes(input_shape, larger, depth // math.prod(block))

    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        block = self._block(shape)
        self._known_channels(shape, self._channel_axis, math.prod(block))
        return [Move(functools.partial(layout.to_space, block=block))]
