"""Moves values about: between data formats, and between blocks of pixels and channels.

All of it works on real and symbolic tensors, whose spatial sizes may be unknown.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor


def channel_axis(data_format: str) -> int:
    return -1 if data_format == "channels_last" else 1


def spatial_axes(data_format: str, ndim: int) -> range:
    return range(1, ndim - 1) if data_format == "channels_last" else range(2, ndim)


def in_layout(data_format: str, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Applies a function of channels-last tensors; TensorFlow's CPU kernels know no other."""
    if data_format == "channels_last":
        return function(inputs)
    return channels_first(function(channels_last(inputs)))


def channels_last(x: Tensor) -> Tensor:
    rank = len(x.shape)
    return x if rank == 2 else ops.transpose(x, (0, *range(2, rank), 1))


def channels_first(x: Tensor) -> Tensor:
    rank = len(x.shape)
    return x if rank == 2 else ops.transpose(x, (0, rank - 1, *range(1, rank - 1)))


def along(x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
    """`x[start:stop:step]` on one axis."""
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def taps(x: Tensor, axis: int, window: int, stride: int) -> list[Tensor]:
    """For each place in a sliding window, the pixels that it reads."""
    return [along(x, axis, i, i + 1 - window or None, stride) for i in range(window)]


def to_depth(x: Tensor, block: Sequence[int]) -> Tensor:
    """Turns each block of pixels into channels. An incomplete block is filled with zeros."""
    rank, sizes, channels = len(block), tuple(x.shape[1:-1]), x.shape[-1]
    if None in sizes:
        parts = [_zero_padded(x, [step - 1 for step in block])]
        for axis, step in enumerate(block, 1):
            parts = [tap for part in parts for tap in taps(part, axis, step, step)]
        return ops.concatenate(parts, axis=-1)
    counts = [-(-size // step) for size, step in zip(sizes, block, strict=True)]
    split = itertools.chain(*zip(counts, block, strict=True))
    x = ops.reshape(whole_blocks(x, block), (-1, *split, channels))
    x = ops.transpose(x, (0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1))
    return ops.reshape(x, (-1, *counts, math.prod(block) * channels))


def to_space(x: Tensor, block: Sequence[int]) -> Tensor:
    """The inverse of `to_depth`."""
    rank, sizes, depth = len(block), tuple(x.shape[1:-1]), x.shape[-1]
    channels = depth // math.prod(block)
    if None in sizes:  # a symbolic tensor cannot be reshaped to several unknown sizes
        placing = np.eye(depth, dtype=backend.dtype_of(x)).reshape(*block, channels, depth)
        return ops.conv_transpose(x, placing, tuple(block), data_format="channels_last")
    x = ops.reshape(x, (-1, *sizes, *block, channels))
    pairs = itertools.chain(*((axis, rank + axis) for axis in range(1, rank + 1)))
    x = ops.transpose(x, (0, *pairs, 2 * rank + 1))
    return ops.reshape(x, (-1, *(n * step for n, step in zip(sizes, block, strict=True)), channels))


def divides(block: Sequence[int], sizes: Sequence[int | None]) -> bool:
    """Whether whole blocks fill each size that is known."""
    return not any((size or 0) % step for size, step in zip(sizes, block, strict=True))


def whole_blocks(x: Tensor, block: Sequence[int]) -> Tensor:
    """Appends zeros until each spatial size is a multiple of the block's."""
    pairs = list(zip(x.shape[1:-1], block, strict=True))
    if any(size is None and step > 1 for size, step in pairs):
        return to_space(to_depth(x, block), block)
    return _zero_padded(x, [-(size or 0) % step for size, step in pairs])


def _zero_padded(x: Tensor, after: Sequence[int]) -> Tensor:
    return ops.pad(x, [(0, 0), *((0, count) for count in after), (0, 0)]) if any(after) else x
