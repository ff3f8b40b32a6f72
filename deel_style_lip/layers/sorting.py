"""Activations that sort, and so keep the norm of every gradient."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import arguments, backend
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.contract import Gain, scaling_gain, serializable
from deel_style_lip.layers.channelwise import ChannelsLayer


class _Sort(ChannelsLayer):
    """Sorts groups of `n` adjacent channels, or all of them if `n` is `None`."""

    def __init__(self, n: int | None, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.n = None if n is None else arguments.positive_integer("n", n)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self._known_channels(input_shape, self._channel_axis, self.n or 1)

    def gain(self, input_shape: Shape) -> Gain:
        return scaling_gain(self.k_coef_lip)

    def _transform(self, x: Tensor, *parameters: Tensor) -> Tensor:
        channels = self._known_channels(x.shape, -1, self.n or 1)
        size = self.n or channels
        if size != 2:
            return _within_groups(_sorted, x, size)
        # Swapping where a pair is out of order is a permutation even for equal values, whose
        # gradients `minimum` and `maximum` would both send to one side.
        partner = _within_groups(functools.partial(ops.flip, axis=-1), x, 2)
        signs = np.resize([1, -1], x.shape[-1]).astype(backend.dtype_of(x))
        return ops.where((x - partner) * signs > 0, partner, x)


@serializable
class GroupSort(_Sort):
    """Sorts each group of `n` adjacent channels, in rising order (Anil et al., 2019).

    Args:
        n: the group size, which must divide the channel count. `None` sorts all channels.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    Shapes: any input of rank 2 or more, unchanged.

    >>> ops.convert_to_numpy(GroupSort(3)(ops.array([[3.0, 1.0, 2.0, 0.0, 9.0, 4.0]])))
    array([[1., 2., 3., 0., 4., 9.]], dtype=float32)
    """

    def __init__(self, n: int | None = None, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(n, data_format, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "n": self.n}


@serializable
class GroupSort2(_Sort):
    """`GroupSort` on pairs: the fastest of the family, and the usual choice.

    >>> ops.convert_to_numpy(GroupSort2()(ops.array([[3.0, 1.0, 0.0, 2.0]])))
    array([[1., 3., 0., 2.]], dtype=float32)
    """

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(2, data_format, **kwargs)


@serializable
class MaxMin(GroupSort2):
    """`GroupSort2` under the hKR paper's name. deel-lip's layer of this name is `CReLU` here."""


@serializable
class FullSort(_Sort):
    """`GroupSort` on all channels at once.

    >>> ops.convert_to_numpy(FullSort()(ops.array([[3.0, 1.0, 0.0, 2.0]])))
    array([[0., 1., 2., 3.]], dtype=float32)
    """

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(None, data_format, **kwargs)


def _sorted(x: Tensor) -> Tensor:
    """`ops.sort` on the last axis. TensorFlow's own gradient of it is five times slower."""
    if keras.backend.is_keras_tensor(x) or not backend.TENSORFLOW:
        return ops.sort(x, axis=-1)
    negated, order = ops.top_k(-ops.stop_gradient(x), x.shape[-1])

    def pull_back(upstream: Tensor) -> list[Tensor]:
        rows = ops.reshape(order, (-1, x.shape[-1]))
        sources = rows + x.shape[-1] * ops.arange(ops.shape(rows)[0], dtype=rows.dtype)[:, None]
        flat = ops.segment_sum(ops.ravel(upstream), ops.ravel(sources), ops.size(sources))
        return [ops.reshape(flat, ops.shape(upstream))]

    return backend.with_gradient(-negated, [x], pull_back)


def _within_groups(function: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
    """Applies a function of the last axis to each group of `size` channels."""
    groups = x.shape[-1] // size
    if groups == 1:
        return function(x)
    if None not in tuple(x.shape[1:]):
        return ops.reshape(function(ops.reshape(x, (-1, size))), (-1, *x.shape[1:]))
    if not keras.backend.is_keras_tensor(x):
        return ops.reshape(function(ops.reshape(x, (-1, size))), ops.shape(x))
    # An export with free sizes: a symbolic tensor cannot be reshaped to its own unknown shape.
    stacked = function(ops.stack(ops.split(x, groups, axis=-1), axis=-2))
    return ops.concatenate(ops.unstack(stacked, axis=-2), axis=-1)
