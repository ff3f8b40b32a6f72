"""The exact minimum of a unit's two quadratic terms, over the points that the unit allows.

The `library` is NumPy for the checker, and `keras.ops` for the search. Each function finds where
the minimum lies and evaluates the terms there, so that a gradient need not pass through the choice.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from deel_style_lip.verification.network import Layer, Segment


class Side(NamedTuple):
    """The term `linear`·d + ½·`weight`·d², where d is a unit's input or output less `centre`."""

    linear: Any
    weight: Any
    centre: Any

    def at(self, value: Any) -> Any:
        move = value - self.centre
        return move * (self.linear + self.weight * move / 2)


def least(segments: Sequence[Segment], limits: Any, z: Side, y: Side, library: Any) -> Any:
    """For a function of each entry whose input is within the limits. It sums over the entries.

    Where the function lies between two lines, y's term is concave, and so is least on one of them.
    """
    points = (_lowest(segment, limits, z, y, library) for segment in segments)
    found = ((library.where(empty, math.inf, z.at(a) + y.at(b)), a, b) for a, b, empty in points)
    at_z, at_y = _best(found, library)
    return library.sum(z.at(at_z) + y.at(at_y), axis=0)


def least_of_maxima(layer: Layer, limits: Any, z: Side, y: Side, library: Any) -> Any:
    """`least`, for a function of the greatest entry t of each group. z's weights must be above 0.

    Alone, each entry would be at the vertex of its own term. If t is below some vertices, those
    entries are all at t. If it is above them all, then one entry rises to it.
    """
    low, high = (layer.grouped(end, library) for end in limits)
    z = Side(*(layer.grouped(part, library) for part in z))
    alone = library.minimum(library.maximum(z.centre - z.linear / z.weight, low), high)
    floor, top = library.max(low, axis=1), library.max(alone, axis=1)

    def candidates() -> Iterable[tuple[Any, ...]]:
        for entry in range(layer.group):
            vertex, centre = alone[:, entry], z.centre[:, entry]
            pressed = alone >= vertex[:, None]
            start = library.maximum(
                library.max(library.where(pressed, -math.inf, alone), axis=1), floor
            )
            rising = (np.arange(layer.group) == entry)[:, None]
            for at_t, ends in [(pressed, (start, vertex)), (rising, (top, high[:, entry]))]:
                parts = z.linear + z.weight * (centre[:, None] - z.centre), z.weight
                together = Side(
                    *(library.sum(library.where(at_t, v, 0.0), axis=1) for v in parts), centre
                )  # type: ignore[call-arg]
                for piece in layer.pieces:
                    t, at_y, empty = _lowest(piece, ends, together, y, library)
                    at_z = library.where(at_t, t[:, None], alone)
                    value = library.sum(z.at(at_z), axis=1) + y.at(at_y)
                    yield library.where(empty, math.inf, value)[:, None], at_z, at_y[:, None]

    at_z, at_y = _best(candidates(), library)
    return library.sum(library.sum(z.at(at_z), axis=1) + y.at(at_y[:, 0]), axis=0)


def _lowest(segment: Segment, limits: Any, z: Side, y: Side, library: Any) -> tuple[Any, ...]:
    """On a segment the terms are a parabola. Returns its lowest point, and if there is none."""
    slope, intercept, where = segment.slope, segment.intercept, library.where
    low, high = library.maximum(limits[0], segment.low), library.minimum(limits[1], segment.high)
    bend = z.weight + y.weight * slope**2
    rise = z.linear + slope * (y.linear + y.weight * (slope * z.centre + intercept - y.centre))
    vertex = z.centre - rise / where(bend > 0, bend, 1.0)
    lower_end = where(rise + bend * ((low + high) / 2 - z.centre) > 0, low, high)
    at_z = where(bend > 0, library.minimum(library.maximum(vertex, low), high), lower_end)
    return at_z, slope * at_z + intercept, low > high


def _best(candidates: Iterable[tuple[Any, ...]], library: Any) -> list[Any]:
    """Of tuples that start with a value, the rest of the lowest. NaN wins, and so is never lost."""
    best, *others = candidates
    for found in others:
        keep = (best[0] <= found[0]) | library.isnan(best[0])
        best = tuple(library.where(keep, old, new) for old, new in zip(best, found, strict=True))
    return [part if library is np else library.stop_gradient(part) for part in best[1:]]
