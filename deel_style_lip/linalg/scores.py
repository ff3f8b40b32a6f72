"""The true class's score and its rivals', from logits and a `truth` of ones and zeros."""

import math
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor

_CLOSEST = 1e-3  # the distance below which two class vectors count as that far apart
MOST_IN_A_TABLE = 1024  # classes, up to which all their pairs are held at once


def own(truth: Tensor, logits: Tensor) -> Tensor:
    return ops.sum(truth * logits, axis=-1)


def rivals(truth: Tensor, logits: Tensor) -> Tensor:
    """The logits, with the true class's so low that no maximum or softmax sees it."""
    return ops.where(truth > 0, float(np.finfo(backend.dtype_of(logits)).min) / 2, logits)


def lead(truth: Tensor, logits: Tensor) -> Tensor:
    """By how much the true class is ahead of its best rival."""
    return own(truth, logits) - ops.max(rivals(truth, logits), axis=-1)


def per_class(logits: Tensor) -> Tensor:
    """One output f counts as the two logits (0, f)."""
    margins = [(0, 0)] * (len(logits.shape) - 1) + [(1, 0)]
    return logits if logits.shape[-1] > 1 else ops.pad(logits, margins)


def as_classes(truth: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """`per_class`, with the truth to match."""
    if logits.shape[1] > 1:
        return truth, logits
    return ops.concatenate([1 - truth, truth], axis=1), per_class(logits)


def squared_distances(
    chosen: Tensor, vectors: Tensor, library: Any = ops, slack: float = 0
) -> Tensor:
    """‖v − wⱼ‖² for each row v of `chosen` and each class vector wⱼ, a column of `vectors`.

    `library` is `keras.ops` or NumPy. The sum cancels, which `slack` times its terms makes up for.
    """
    squares = library.sum(chosen * chosen, axis=1)[:, None] + library.sum(vectors * vectors, axis=0)
    return squares * (1 + slack) - 2 * library.matmul(chosen, vectors)


def class_lengths(kernel: Tensor) -> Tensor:
    """‖wⱼ‖ for each column, to train with."""
    return ops.sqrt(ops.maximum(ops.sum(kernel * kernel, axis=0), _CLOSEST**2))


def class_distances(truth: Tensor, kernel: Tensor | None) -> Any:
    """‖w_y − wⱼ‖ for each sample and class, to train with. Without a kernel, w are orthonormal."""
    if kernel is None:
        return 1.0 if truth.shape[1] == 1 else math.sqrt(2)
    kernel = ops.cast(kernel, truth.dtype)
    chosen = ops.zeros_like(kernel[None, :, 0])  # one output is paired with 0
    if truth.shape[1] > 1:
        chosen = ops.matmul(truth, ops.transpose(kernel))
    squares = squared_distances(chosen, kernel)
    return ops.sqrt(ops.maximum(squares, _CLOSEST**2))
