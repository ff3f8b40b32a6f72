"""Checks of the two samples that a transport problem is about."""

from typing import Any

import numpy as np

from deel_style_lip.data import batches

NAMES = ("positives", "negatives")
_ENTRIES_PER_BATCH = 2**22


def pair(positives: Any, negatives: Any) -> tuple[np.ndarray, np.ndarray]:
    """Both samples as arrays of points of one shape. No array is read or copied."""
    first, second = map(points, NAMES, (positives, negatives))
    if first.shape[1:] != second.shape[1:]:
        raise ValueError(
            "The points of both samples must have one shape, but `positives` has shape "
            f"{first.shape} and `negatives` has shape {second.shape}."
        )
    return first, second


def points(name: str, sample: Any) -> np.ndarray:
    """An array with a point along its first axis. Single numbers are points on a line."""
    if not (isinstance(sample, list | tuple) or hasattr(sample, "__array__")):
        raise TypeError(
            f"`{name}` must be an array of points, but received {type(sample).__name__}."
        )
    try:
        array = np.asarray(sample)
    except ValueError as error:
        raise ValueError(f"`{name}` must hold points of one shape: {error}") from None
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"`{name}` must hold at least one point, but has shape {array.shape}.")
    return array[:, None] if array.ndim == 1 else array


def check_finite(name: str, sample: np.ndarray, dtype: str) -> None:
    """Reads the sample a slice at a time, and raises unless `dtype` can hold all of it."""
    size = batch_size(sample)
    try:
        for start in range(0, len(sample), size):
            batches.finite(sample[start : start + size], dtype, start)
    except ValueError as error:
        raise ValueError(f"In `{name}`: {error}") from None


def batch_size(sample: np.ndarray) -> int:
    """How many points to convert at once."""
    return max(1, _ENTRIES_PER_BATCH // sample[0].size)
