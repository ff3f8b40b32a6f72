"""Activations that sort, and so keep the norm of every gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor, fused, tracing
from deel_style_lip.core.layer import Gain, scaling_gain, serializable
from deel_style_lip.layers.channelwise import ChannelsLayer
from deel_style_lip.user_io import arguments

_WIDEST_PRODUCT = 32


class _Sort(ChannelsLayer):
    """Sorts groups of `n` adjacent channels, or all of them if `n` is `None`."""

    def __init__(self, n: int | None, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.n = None if n is None else arguments.positive_integer("n", n)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self._known_channels(input_shape, self._channel_axis, self.n or 1)

    def gain(self, input_shape: Shape) -> Gain:
        gain = scaling_gain(self.k_coef_lip)
        by_products = (self.n or input_shape[self._channel_axis]) == 2
        return dataclasses.replace(
            gain, roundings=3 if by_products else gain.roundings, keeps_norm=True
        )

    def frozen(self) -> Callable[[Tensor], Tensor]:
        return functools.partial(self._laid_out, functools.partial(self._sort, _frozen_pairs))

    def _transform(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return self._sort(fused.sort_pairs, x)

    def _sort(self, pairs: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        channels = self._known_channels(x.shape, -1, self.n or 1)
        size = self.n or channels
        return pairs(x) if size == 2 else _within_groups(_sorted, x, size)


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


def _frozen_pairs(x: Tensor) -> Tensor:
    """(a, b) − relu(a − b)·(1, −1): the sorted pairs, to rounding, for an export.

    Stock ops are slow on every second value. Two thin matrix products are several times faster.
    """
    if tracing.is_private():  # a certificate that is computed here, not served
        return fused.sort_pairs(x)
    known = x.shape[-1] if None in tuple(x.shape[1:]) else math.prod(x.shape[1:])
    size = max(n for n in range(2, _WIDEST_PRODUCT + 1, 2) if known % n == 0)
    differences = np.kron(np.eye(size // 2), [[1], [-1]]).astype(backend.dtype_of(x))

    def reflected(rows: Tensor) -> Tensor:
        return rows + ops.matmul(ops.relu(ops.matmul(rows, differences)), -differences.T)

    return _within_groups(reflected, x, size)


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
    if x.shape[-1] == size:
        return function(x)
    if None not in tuple(x.shape[1:]):
        return ops.reshape(function(ops.reshape(x, (-1, size))), (-1, *x.shape[1:]))
    if not keras.backend.is_keras_tensor(x):
        return ops.reshape(function(ops.reshape(x, (-1, size))), ops.shape(x))
    # An export with free sizes: a symbolic tensor cannot be reshaped to its own unknown shape.
    stacked = function(ops.stack(ops.split(x, groups, axis=-1), axis=-2))
    return ops.concatenate(ops.unstack(stacked, axis=-2), axis=-1)
