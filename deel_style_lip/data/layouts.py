"""Matches the axes of stored samples to those of a model's input."""

import math

import numpy as np

from deel_style_lip.backend import Shape
from deel_style_lip.data.images import Size

_MOST_CHANNELS = 4  # a first axis of at most this size, before a longer last one, holds channels


def has_channels_first(sample: Shape) -> bool:
    return len(sample) > 1 and (sample[0] or math.inf) <= _MOST_CHANNELS < (sample[-1] or math.inf)


def image_size(sample: Shape) -> Size | None:
    """The height and width of a model's input, if it has both."""
    sizes = sample[1:] if len(sample) == 3 and has_channels_first(sample) else sample[:2]
    return (sizes[0], sizes[1]) if len(sample) in (2, 3) and sizes[0] and sizes[1] else None


def colour_axis(found: tuple[int, ...], wanted: Shape) -> int | None:
    """Where a model takes three channels and the samples are grey, the batch's axis for them."""
    axis = 1 if has_channels_first(wanted) else 3
    if len(wanted) != 3 or wanted[axis - 1] != 3 or len(found) < 2:
        return None
    grey = len(found) == 2 or (len(found) == 3 and 1 in (found[0], found[-1]))
    return axis if grey else None


def shaped(x: np.ndarray, wanted: Shape) -> np.ndarray:
    """Flattens a batch, or changes how its images hold their channels, to suit this sample shape.

    No value is copied or mixed, so that no distance grows.
    """
    found, wanted = x.shape[1:], tuple(wanted)
    if len(wanted) == 1 and x.ndim > 2 and x[0].size == wanted[0]:
        return x.reshape(len(x), -1)
    if len(found) < 2 or _fits(found, wanted):
        return x
    if found[2:] == (3,) and _fits(found[:2], tuple(size for size in wanted if size != 1)):
        if (x != x[..., :1]).any():
            raise ValueError(
                "The model takes grey images, but some of these are in colour. Convert them as "
                "its training data was."
            )
        x, found = x[..., 0], found[:2]
    if len(found) == 3 and has_channels_first(wanted) and _fits((found[2], *found[:2]), wanted):
        return x.transpose(0, 3, 1, 2)
    sizes = [size for size in found if size != 1]
    if _fits(tuple(sizes), tuple(size for size in wanted if size != 1)):
        return x.reshape(len(x), *(1 if size == 1 else sizes.pop(0) for size in wanted))
    return x


def _fits(found: tuple[int, ...], wanted: Shape) -> bool:
    pairs = zip(found, wanted, strict=False)
    return len(found) == len(wanted) and all(want in (None, size) for size, want in pairs)
