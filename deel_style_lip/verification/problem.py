"""What the search needs to know of one input and rival: where to start, and at what scale."""

import math
from typing import Any, NamedTuple

import numpy as np

from deel_style_lip.verification import checker
from deel_style_lip.verification.checker import Ranges, Region
from deel_style_lip.verification.network import Anchor, Layer, Network


class Problem(NamedTuple):
    """What stays fixed for one input and rival. Each array is a column, or one number.

    Attributes:
        lead: its weights on the sources of the logits, and its constant.
        ball: the input, and the squared L2 radius.
        start: the attack's best point, where the centres start.
        slopes, steepest: of each unit: a typical one, and the square of the largest in the region.
        attacked, drop: the lead at that point, and about how far it falls in the region.
        moves: for each node, about how far the input of its unit moves.
    """

    lead: tuple[Any, Any]
    ball: tuple[Any, Any]
    start: Any
    anchors: list[Any]
    ranges: Ranges
    slopes: list[Any]
    steepest: list[Any]
    attacked: Any
    drop: Any
    moves: list[Any]


def problem_of(
    network: Network,
    region: Region,
    classes: tuple[int, int],
    clean_anchors: list[Anchor],
    start: np.ndarray,
    anchors: list[Anchor],
) -> Problem:
    """Scales the search by what happens between the clean input and the attack's point, `start`."""
    ranges, lead = checker.ranges_in(network, region, anchors), network.lead(*classes)
    (before, clean), (after, attacked) = (
        network.run(region.centre, clean_anchors),
        network.run(start, anchors),
    )
    leads = [
        float(np.sum(lead[0] * network.logits.gathered(y))) + lead[1] for y in (clean, attacked)
    ]
    constants = [1.0, *(layer.constant for layer in network.layers)]
    slopes, steepest, moves = [], [], [region.l2_radius]
    for layer, z0, z1, (low, high) in zip(network.layers, before, after, ranges.inner, strict=True):
        typical, secants = zip(*(_slopes(layer, z, low, high) for z in (z0, z1)), strict=True)
        slopes.append(np.mean(typical, axis=0))
        steepest.append(np.max(secants, axis=0) ** 2)
        # The attack may happen not to move a layer, and an opaque unit's output can move any way.
        after_opaque = any(s and network.layers[s - 1].is_opaque for s in layer.affine.sources)
        most = layer.affine.norm * math.hypot(
            *(moves[s] * constants[s] for s in layer.affine.sources)
        )
        moves.append(max(float(np.linalg.norm(z1 - z0)), (1 if after_opaque else 0.1) * most, 1e-9))
    drop = max(leads[0] - leads[1], 0.05 * abs(leads[0]), 1e-12)
    ball = region.centre, region.l2_radius**2
    return Problem(
        lead,
        ball,
        start,
        [a or () for a in anchors],
        ranges,
        slopes,
        steepest,
        leads[1],
        drop,
        moves,
    )


def _slopes(layer: Layer, z: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[Any, Any]:
    """For each input of a unit, the slope at z and the steepest secant from there in its range.

    A ReLU that is off, or an entry far below a maximum, must go some way before the output moves.
    """
    if not layer.pieces:
        slopes = np.broadcast_to(layer.slopes or 0.0, (len(z), 2))
        return slopes.mean(axis=1, keepdims=True), np.abs(slopes).max(axis=1, keepdims=True)
    z, low, high = (layer.grouped(values) for values in (z, low, high))
    top = z.max(axis=1, keepdims=True)

    def secant(end: np.ndarray) -> np.ndarray:
        moved = np.where(z < top, np.maximum(end, top), end).swapaxes(0, 1)
        change = (layer.along_pieces(moved) - layer.along_pieces(top[:, 0])).swapaxes(0, 1)
        return change / np.where(end == z, 1, end - z)

    nearby = [secant(z + side * 1e-6 * (high - low)) for side in (-1, 1)]
    knots = (np.clip(np.reshape(piece.low, (-1, 1, 1)), low, high) for piece in layer.pieces)
    steepest = np.abs([*nearby, secant(high), *map(secant, knots)]).max(axis=0)
    shares = 1 / (z == top).sum(axis=1, keepdims=True)
    return (shares * np.mean(nearby, axis=0)).reshape(-1, 1), steepest.reshape(-1, 1)
