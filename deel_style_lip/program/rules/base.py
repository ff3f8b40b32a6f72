"""What rules share. A rule takes a call and returns its gain, or raises `NoBound`."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from deel_style_lip.core.layer import Gain, rounded_up
from deel_style_lip.program import Call

Rule = Callable[[Call], Gain]


class NoBound(Exception):
    """Why a rule cannot bound this call."""


def each(rule: Rule, *kinds: Any) -> dict[Any, Rule]:
    return dict.fromkeys(kinds, rule)


def by_rank(pattern: str, ranks: tuple[int, ...] = (1, 2, 3)) -> list[type]:
    """Keras's layers of one family, such as `"Conv{}D"`."""
    return [getattr(keras.layers, pattern.format(rank)) for rank in ranks]


def moves_values(call: Call) -> Gain:
    return Gain(1.0)


def copying(copies: float) -> float:
    """The constant of an operation that repeats a value this often at most."""
    return 1.0 if copies == 1 else rounded_up(math.sqrt(copies))


def within_sample(call: Call, axes: Any, ndim: int | None = None) -> list[int]:
    """The axes, of the first input by default, once it is clear that none is the batch axis."""
    ndim = ndim or call.inputs[0].ndim
    if axes is None or any(axis % ndim == 0 for axis in np.ravel(axes)):
        raise NoBound("it mixes the samples of a batch")
    return [axis % ndim for axis in np.ravel(axes)]


def known_size(call: Call, axes: Any) -> int:
    """How many entries of the first input lie along these axes."""
    sizes = [call.inputs[0].shape[axis] for axis in within_sample(call, axes)]
    if None in sizes:
        raise NoBound("its constant grows with a size that is unknown")
    return math.prod(sizes)


def fitting(call: Call, constant: Any) -> np.ndarray:
    """A setting of an operation whose declared shape ignores that the setting may broadcast."""
    shape, sizes = np.shape(constant), call.inputs[0].shape
    pairs = zip(reversed(shape), reversed(sizes), strict=False)
    if len(shape) > len(sizes) or any(own not in (1, size) for own, size in pairs):
        raise NoBound(f"it broadcasts its input against a setting of shape {shape}")
    return array(constant)


def array(constant: Any) -> np.ndarray:
    return np.asarray(constant, dtype=np.float64)
