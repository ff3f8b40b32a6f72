"""The first layers of a ready network, which bring data in any units to one scale."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from deel_style_lip.data import statistics, tolerances
from deel_style_lip.data.rows import Rows
from deel_style_lip.training.containers import Sequential
from deel_style_lip.user_io import arguments

SPREAD = 7.0  # that of the data inside a model, which is about that of MNIST in [0, 1]
_FINEST = (
    0.3  # no entry counts in a unit that is finer, for its spread, than this share of the usual
)


def started(
    shape: Sequence[int],
    data: np.ndarray | Rows | None,
    tolerance: Any,
    metadata: dict[str, Any] | None,
    name: str,
    alike_along: int | None = None,
) -> Sequential:
    """A model that centres and scales its input. Its `k_coef_lip` makes its constant 1 again.

    With a tolerance, that constant is for changes that count in tolerances. Along the axis
    `alike_along` of a sample, all entries get the same mean and scale.
    """
    shape = arguments.per_axis("input_shape", shape, np.size(shape))
    if data is None:
        if tolerance is not None:
            raise ValueError("`tolerance` needs `data`, to scale the entries that never move.")
        return Sequential([keras.Input(shape), keras.layers.Identity()], name, metadata=metadata)
    data = data if isinstance(data, Rows) else np.asarray(data)
    if data.shape[1:] != shape:
        raise ValueError(f"`data` must hold samples of shape {shape}, but has shape {data.shape}.")
    tolerance = None if tolerance is None else tolerances.checked(tolerance, shape)
    units, spread = units_and_spread(data, tolerance)
    scale, mean = spread / SPREAD, statistics.mean(data)
    if alike_along is not None:
        units = np.broadcast_to(units, shape).max(alike_along, keepdims=True)
        mean = mean.mean(alike_along, keepdims=True)
    stack = [keras.Input(shape), *normalising(mean, scale * units, skipped=alike_along)]
    return Sequential(stack, name, scale, metadata=metadata)


def units_and_spread(data: np.ndarray | Rows, tolerance: np.ndarray | None) -> tuple[Any, float]:
    """The unit in which a network counts each entry, and the data's spread in those units.

    It is the tolerance, unless that is so fine that the entry would drown out the others.
    """
    spread = statistics.spread(data)
    if tolerance is None:
        return 1.0, spread
    mean, deviations = statistics.mean(data), statistics.deviations(data)
    tolerance = np.broadcast_to(tolerance, deviations.shape)
    moving = (tolerance > 0) & (deviations > 0)
    usual = np.median(tolerance[moving] / deviations[moving]) if moving.any() else 0.1
    is_flag = np.isclose(deviations**2, mean * (1 - mean), rtol=1e-3, atol=0)  # it is 0 or 1
    fixed = usual * np.where(is_flag | (deviations == 0), 0.5, deviations)
    units = np.where(tolerance > 0, np.maximum(tolerance, _FINEST * usual * deviations), fixed)
    return units, float(np.linalg.norm(deviations / units))


def normalising(
    mean: np.ndarray, scale: Any, invert: bool = False, skipped: int | None = None
) -> list[keras.Layer]:
    """Layers for (x − mean)/scale, or for its inverse. Along a `skipped` axis both have size 1."""
    # `Normalization` holds the square of its scale in float32, and takes no scale below 1e-7.
    least, most = np.min(scale), np.max(scale)
    unit = 1.0 if least > 1e-6 and most < 1e12 else nearest_power_of_two(least)
    if most / unit > 1e18:
        raise ValueError(
            f"The columns vary by {least:.0e} to {most:.0e}. Save them in nearer units."
        )
    variance = np.full_like(mean, (scale / unit) ** 2)
    axes = tuple(axis + 1 for axis in range(mean.ndim) if axis != skipped)
    if skipped is not None:
        mean, variance = mean.squeeze(skipped), variance.squeeze(skipped)
    centring = keras.layers.Normalization(axes or None, mean / unit, variance, invert)
    rescaling = [keras.layers.Rescaling(unit if invert else 1 / unit)] * (unit != 1)
    return [centring, *rescaling] if invert else [*rescaling, centring]


def nearest_power_of_two(scale: float) -> float:
    """A unit for data of this scale. Dividing by it rounds nothing."""
    if not 1e-33 < scale < 1e33:
        raise ValueError(
            f"The data varies by about {scale:.0e}, which is too near the limits of float32. "
            "Multiply it by a constant."
        )
    return 2.0 ** round(math.log2(scale))
