"""Padding, and how often a sliding window then reads one pixel."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor, tracing
from deel_style_lip.core.operators import layout

Margin = tuple[int, int]  # the pixels added before and after an axis

STOCK = ("same", "valid")
MIRRORED = ("reflect", "symmetric")


def margin(extent: int, stride: int, mode: str) -> Margin:
    """What gives ⌈size/stride⌉ windows at every size, placed as `"same"` places them.

    >>> margin(3, 1, "circular"), margin(3, 2, "reflect"), margin(3, 1, "causal")
    ((1, 1), (0, 2), (2, 0))
    """
    before = extent - 1 if mode == "causal" else max(extent - stride, 0) // 2
    if mode == "circular":  # the size is a multiple of the stride, so less will do
        return before, max(extent - stride, 0) - before
    return before, extent - 1 - before


def pad(x: Tensor, margins: Sequence[Margin], mode: str) -> Tensor:
    """Pads the spatial axes of a channels-last tensor."""
    if not np.any(margins):
        return x
    if mode != "circular":
        return ops.pad(x, [(0, 0), *margins, (0, 0)], mode if mode in MIRRORED else "constant")
    for axis, (before, after) in enumerate(margins, 1):
        if 0 < before + after < (x.shape[axis] or 0) and tracing.custom_ops_allowed():
            # The gradient of a slice fills a whole map with zeros, and that of a split does not.
            head, middle, tail = ops.split(x, [after, x.shape[axis] - before], axis)
            x = ops.concatenate([tail, head, middle, tail, head], axis)
            continue
        edges = [_edge(x, axis, -before)] if before else []
        edges += [x, _edge(x, axis, after)] if after else [x]
        x = ops.concatenate(edges, axis) if before or after else x
    return x


def smallest_size(margin: Margin, mode: str) -> int:
    """A mirror shows each pixel once at most."""
    return max(1, max(margin) + (mode == "reflect")) if mode in MIRRORED else 1


def window_overlap(window: Sequence[int], strides: Sequence[int]) -> float:
    """The root of the most windows that read one pixel, where padding repeats none.

    >>> window_overlap((3, 3), (1, 1)), window_overlap((3, 3), (2, 2))
    (3.0, 2.0)
    """
    return math.sqrt(
        math.prod(-(-size // step) for size, step in zip(window, strides, strict=True))
    )


def most_copies(margin: Margin, mode: str) -> int:
    """How often one pixel can appear on a padded axis. In a circle it is in one place."""
    return 1 + (margin[0] > 0) + (margin[1] > 0) if mode in MIRRORED else 1


@functools.cache
def most_mirrored_reads(window: int, stride: int, dilation: int, mode: Any) -> int:
    """How often the windows read one pixel of a mirrored axis, over all its sizes.

    >>> most_mirrored_reads(3, 1, 1, "reflect"), most_mirrored_reads(3, 1, 1, "symmetric")
    (5, 3)
    """
    extent = dilation * (window - 1) + 1
    added = margin(extent, stride, mode)
    longest = 3 * extent + stride  # from here on the ends are independent, and the pattern repeats
    reads = np.zeros(longest + extent, int)  # of each place on the padded axis
    most = 0
    for size in range(1, longest + 1):
        if (size - 1) % stride == 0:  # one more window fits
            reads[size - 1 : size - 1 + extent : dilation] += 1
        if size >= smallest_size(added, mode):
            pixels = np.pad(np.arange(size), added, mode)
            most = max(most, int(np.bincount(pixels, reads[: len(pixels)]).max()))
    return most


def _edge(x: Tensor, axis: int, count: int) -> Tensor:
    """The first `count` pixels around the circle or, if that is negative, the last."""
    ends = (None, count) if count > 0 else (count, None)
    edge = layout.along(x, axis, *ends)
    turns = -(-abs(count) // (x.shape[axis] or 1))  # an unknown size may be 1
    for _ in range((turns - 1).bit_length()):
        edge = layout.along(ops.concatenate([edge, edge], axis), axis, *ends)
    return edge
