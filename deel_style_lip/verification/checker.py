"""Turns multipliers into a proven lower bound on one class's lead over another, in float64.

Nothing here trusts the search: any multipliers give a true bound, or are rejected.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deel_style_lip.verification.network import Anchor, Layer, Network, Segment
from deel_style_lip.verification.units import Side, least, least_of_maxima

_IDENTITY = (Segment(1.0),)
_WIDENING = 2.0**-26  # of an interval, for the rounding of sums of up to 2²⁵ terms


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """The inputs within `radius` of `centre` in this norm, and within `limits`."""

    centre: np.ndarray
    radius: float
    norm: str
    limits: tuple[Any, Any] = (-math.inf, math.inf)

    @property
    def l2_radius(self) -> float:
        return self.radius * (math.sqrt(self.centre.size) if self.norm == "linf" else 1)


class Multipliers(NamedTuple):
    """Lists of columns, with the letters of docs/verify.md.

    Attributes:
        m: the centre of each node.
        mu: for each node, one number: the weight of the input's ball, or of an opaque unit's.
        g, p: for each layer, a slope and a weight for each input of its unit.
        q: for each layer, a weight for each input of its affine map.
    """

    m: list[Any]
    mu: list[Any]
    g: list[Any]
    p: list[Any]
    q: list[Any]


class Ranges(NamedTuple):
    """The least and the greatest values in a region: of each unit's input, and of each node."""

    inner: list[tuple[Any, Any]]
    nodes: list[tuple[Any, Any]]


def lower_bound(
    network: Network,
    region: Region,
    anchors: list[Anchor],
    classes: tuple[int, int],
    given: Multipliers,
) -> float:
    """A bound on the lead of the first class over the second; −∞ if the multipliers fail."""
    inner_sizes = [layer.affine.matrix.shape for layer in network.layers]
    sizes = network.sizes, [1] * len(network.sizes), *[[rows for rows, _ in inner_sizes]] * 2
    shapes = [[(size, 1) for size in part] for part in (*sizes, [n for _, n in inner_sizes])]
    m, mu, g, p, q = parts = [[np.asarray(v, np.float64) for v in part] for part in given]
    if [[v.shape for v in part] for part in parts] != shapes or not np.min(mu) >= 0:
        return -math.inf

    weights, constant = network.lead(*classes)
    linear, curvature = ([np.zeros((size, 1)) for size in network.sizes] for _ in range(2))
    network.add_by_source(linear, network.logits, weights)
    for layer, slopes, source_weights in zip(network.layers, g, q, strict=True):
        network.add_by_source(linear, layer.affine, layer.affine.matrix.T @ slopes)
        network.add_by_source(curvature, layer.affine, source_weights)
    inner = [Side(-g[k], p[k], layer.affine(m)) for k, layer in enumerate(network.layers)]
    nodes = [Side(*side) for side in zip(linear, (-c for c in curvature), m, strict=True)]

    with np.errstate(all="ignore"):
        ranges = ranges_in(network, region, anchors)
        value = constant + np.sum(weights * network.logits.gathered(m))
        ball = region.centre, region.l2_radius**2 * (1 + _WIDENING)
        value += least_terms(network.layers, ball, anchors, ranges, inner, nodes, mu)[0]
        value -= _rounding(network, ball, anchors, ranges, Multipliers(*parts), classes)
        pairs = zip(network.layers, p, q, strict=True)
        holds = (layer.affine.inequality.holds(a[:, 0], b[:, 0]) for layer, a, b in pairs)
        return float(value) if math.isfinite(value) and all(holds) else -math.inf


def least_terms(
    layers: Sequence[Layer],
    ball: tuple[Any, Any],
    anchors: list[Anchor],
    ranges: Ranges,
    inner: list[Side],
    nodes: list[Side],
    mu: list[Any],
    library: Any = np,
) -> Any:
    """The Lagrangian's minimum less its value at the centres, for each column.

    The search maximises this very function, in float32, with `keras.ops` as the `library`.
    """
    centre, squared_radius = ball
    total = least(_IDENTITY, ranges.nodes[0], Side(0.0, mu[0], centre), nodes[0], library)
    total -= mu[0][0] * squared_radius / 2
    for k, (layer, anchor) in enumerate(zip(layers, anchors, strict=True)):
        if layer.group > 1:
            total += least_of_maxima(layer, ranges.inner[k], inner[k], nodes[k + 1], library)
            continue
        if anchor is None or not layer.is_opaque:
            total += least(layer.segments(anchor), ranges.inner[k], inner[k], nodes[k + 1], library)
            continue
        # ‖y − y*‖² ≤ K²‖z − z*‖² has the multiplier mu, and so z and y are free of each other.
        before = Side(0.0, -mu[k + 1] * layer.constant**2, anchor[0])
        total += least(_IDENTITY, ranges.inner[k], inner[k], before, library)
        after = Side(0.0, mu[k + 1], anchor[1])
        total += least(_IDENTITY, ranges.nodes[k + 1], after, nodes[k + 1], library)
    return total


def ranges_in(network: Network, region: Region, anchors: list[Anchor]) -> Ranges:
    """Pushes a box and a ball through the network, and keeps what lies in both."""
    low, high = region.centre - region.radius, region.centre + region.radius
    low, high = np.nextafter(low, -math.inf), np.nextafter(high, math.inf)
    found = Ranges([], [(np.maximum(low, region.limits[0]), np.minimum(high, region.limits[1]))])
    centres, radii = [region.centre], [region.l2_radius]
    for layer, anchor in zip(network.layers, anchors, strict=True):
        affine = layer.affine
        low, high = np.split(affine.gathered([np.hstack(ends) for ends in found.nodes]), 2, axis=1)
        centre, radius = affine(centres), math.hypot(*(radii[s] for s in affine.sources))
        middle = affine.matrix @ ((low + high) / 2) + affine.bias
        sizes = np.abs(low) + np.abs(high) + np.abs(affine.gathered(centres))
        half, error = np.split(affine.magnitudes @ np.hstack([(high - low) / 2, sizes]), 2, axis=1)
        reach, error = affine.row_norms * radius, _WIDENING * (error + np.abs(affine.bias))
        low = np.maximum(middle - half, centre - reach * (1 + _WIDENING)) - error
        high = np.minimum(middle + half, centre + reach * (1 + _WIDENING)) + error
        found.inner.append((low, high))
        low, high = layer.greatest(low), layer.greatest(high)

        radius = affine.norm * radius + float(np.linalg.norm(error))
        radius += 0 if anchor is None else float(np.linalg.norm(centre - anchor[0]))
        centres.append(layer.value(centre, None) if anchor is None else anchor[1])
        radii.append(layer.constant * radius * (1 + _WIDENING))
        ends = [centres[-1] - radii[-1], centres[-1] + radii[-1]] if layer.is_opaque else []
        for slope, intercept, start, end in layer.segments(anchor):
            at = np.maximum(low, start), np.minimum(high, end)
            ends += [np.where(at[0] > at[1], np.nan, slope * z + intercept) for z in at]
        error = _WIDENING * np.fmax.reduce(np.abs(ends))
        found.nodes.append((np.fmin.reduce(ends) - error, np.fmax.reduce(ends) + error))
    return found


def _rounding(
    network: Network,
    ball: tuple[Any, Any],
    anchors: list[Anchor],
    ranges: Ranges,
    given: Multipliers,
    classes: tuple[int, int],
) -> float:
    """Bounds float64's error in the value, by all the terms with nothing cancelled."""
    sizes = [
        np.abs(a) + np.abs(b) + np.abs(m) for (a, b), m in zip(ranges.nodes, given.m, strict=True)
    ]
    total = np.sum(given.mu[0] * (sizes[0] + np.abs(ball[0])) ** 2) + given.mu[0].item() * ball[1]
    for k, (layer, anchor) in enumerate(zip(network.layers, anchors, strict=True)):
        affine, (low, high) = layer.affine, ranges.inner[k]
        read, centres = affine.gathered(sizes), affine.gathered(given.m)
        # The sizes of the sums in the centre ζ and in Wᵀg, and that of the unit's own numbers.
        sums = affine.magnitudes @ np.hstack([np.abs(centres), read]) + np.abs(affine.bias)
        z = (
            np.abs(low)
            + np.abs(high)
            + np.abs(affine(given.m))
            + np.abs(anchor[0] if anchor else 0)
        )
        z = np.repeat(layer.greatest(z), layer.group, axis=0)
        if layer.is_opaque:
            both = np.vstack([sizes[k + 1], z * layer.constant])
            total += given.mu[k + 1].item() * np.sum(both**2)
        else:
            sizes[k + 1] = sizes[k + 1] + layer.constant * layer.greatest(z)
        total += np.sum(np.abs(given.g[k]) * (z + sums[:, 1:]))
        total += np.sum(np.abs(given.p[k]) * z * (z + sums[:, :1])) + np.sum(
            np.abs(given.q[k]) * read**2
        )
    last = network.logits
    total += np.sum((last.magnitudes @ last.gathered(sizes) + np.abs(last.bias))[[*classes]])
    matrices = [last.matrix, *(layer.affine.matrix for layer in network.layers)]
    return float(total) * (max(max(matrix.shape) for matrix in matrices) + 256) * 2.0**-50
