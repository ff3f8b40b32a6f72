"""Summaries of samples, each taken in one pass and in bounded memory."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from deel_style_lip.data import rows

_SPREAD_SAMPLES, _FEWEST_SPREAD_SAMPLES, _MOST_SPREAD_VALUES = 2000, 64, 2**25
_DRAWN_VALUES = 2**16


def mean(x: Any) -> np.ndarray:
    """The mean sample of an array or of `Rows`, in float64."""
    return np.asarray(sum(chunk.sum(axis=0, dtype=np.float64) for chunk in rows.chunks(x))) / len(x)


def deviations(x: Any) -> np.ndarray:
    """The standard deviation of each entry."""
    centre = mean(x)
    return np.sqrt(sum(np.square(chunk - centre).sum(axis=0) for chunk in rows.chunks(x)) / len(x))


def has_mixed_units(x: Any) -> bool:
    """Whether the samples are rows whose columns span very different ranges, unlike pixels."""
    if len(x.shape) != 2:
        return False
    ends = np.array([(chunk.min(axis=0), chunk.max(axis=0)) for chunk in rows.chunks(x)])
    ranges = np.ptp(ends, axis=(0, 1))
    return bool(ranges.any() and np.median(ranges[ranges > 0]) < ranges.max() / 10)


def spread(x: Any) -> float:
    """The root-mean-square distance of the samples from their mean, estimated from some of them."""
    affordable = max(_MOST_SPREAD_VALUES // math.prod(x.shape[1:]), _FEWEST_SPREAD_SAMPLES)
    distance = _spread(x, max(1, len(x) // min(_SPREAD_SAMPLES, affordable))) or _spread(x, 1)
    if distance == 0:
        raise ValueError(
            "All the training samples are equal, so no class can be told from another."
        )
    return distance


def _spread(x: Any, step: int) -> float:
    origin = np.asarray(x[:1], np.float64)  # near the others, so that little cancels
    count, squares, total = 0, 0.0, np.zeros(x.shape[1:])
    for chunk in rows.chunks(x, step):
        moves = chunk - origin
        count, squares = count + len(moves), squares + float(np.vdot(moves, moves))
        total += moves.sum(axis=0)
    return math.sqrt(max(squares / count - float(np.vdot(total, total)) / count**2, 0))


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    """What the values of some samples look like.

    Attributes:
        low, high: the least and the greatest.
        drawn: a random draw of them.
    """

    low: float
    high: float
    drawn: np.ndarray

    @classmethod
    def of(cls, batches: Iterable[np.ndarray], shape: tuple[int, ...]) -> "Profile":
        """Reads batches that together have this shape."""
        rng, share = np.random.default_rng(0), _DRAWN_VALUES / math.prod(shape)
        low, high, drawn = math.inf, -math.inf, []
        for batch in batches:
            low, high = min(low, float(batch.min())), max(high, float(batch.max()))
            values = batch.ravel()
            drawn.append(values if share > 1 else rng.choice(values, math.ceil(share * batch.size)))
        return cls(low, high, np.concatenate(drawn, dtype=np.float64))

    def divided(self, divisor: float) -> "Profile":
        return Profile(self.low / divisor, self.high / divisor, self.drawn / divisor)
