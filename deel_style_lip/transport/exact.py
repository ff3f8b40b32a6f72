"""Exact optimal transport between two samples, plain and hinge-regularised."""

import dataclasses
import math
from typing import Any

import numpy as np
from scipy.spatial import distance

from deel_style_lip.data import batches
from deel_style_lip.transport import objective, samples, simplex
from deel_style_lip.user_io import arguments

MOST_PAIRS = 16_000_000  # the hinge form takes about 130 bytes for each
MOST_POINTS = 50_000  # the simplex slows with the square of this, however few the pairs
_LARGEST_LAM = 1e6  # beyond it, a point's own weight drowns in the rounding of its optional mass
_DISTANCES_PER_BATCH = 2**22
_LARGEST_GAP = 1e-8  # between the primal and the dual, relative to the terms of the primal


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Transport:
    """The solution of a transport problem between n positives and m negatives, in float64.

    Attributes:
        value: the optimum, as the objective of `plan`.
        dual_value: the objective of `potential`. The true optimum lies between the two, which
            are checked to agree to 1e-8 of the cost.
        plan: the mass that goes from each positive to each negative, of shape (n, m).
        potential: an optimal 1-Lipschitz function at the positives, then at the negatives. It
            falls by the full distance along every pair that the plan uses.
        points: a copy of the positives, then the negatives.
    """

    value: float
    dual_value: float
    plan: np.ndarray
    potential: np.ndarray
    points: np.ndarray

    def potential_at(self, x: Any) -> np.ndarray:
        """Extends `potential` to any points, as a 1-Lipschitz function.

        It is the mean of the cones that rise from the negatives and fall from the positives.

        Args:
            x: an array or a batched dataset of points, of the samples' shape.

        >>> wasserstein([3.0], [1.0]).potential_at([1.0, 2.0, 2.5])
        array([-1. ,  0. ,  0.5])
        """
        count, size = len(self.plan), max(1, _DISTANCES_PER_BATCH // len(self.points))
        size = min(size, samples.batch_size(self.points))
        values: list[np.ndarray] = []
        done = 0
        for inputs, *_ in batches.stream(x, None, (None, *self.points.shape[1:]), lambda _: size):
            lengths = _distances(batches.finite(inputs, "float64", done), self.points)
            lower = np.max(self.potential[:count] - lengths[:, :count], axis=1)
            upper = np.min(self.potential[count:] + lengths[:, count:], axis=1)
            values.append((lower + upper) / 2)
            done += len(inputs)
        return np.concatenate(values)

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        rows, columns = self.plan.shape
        return (
            f"<Exact transport from {rows} to {columns} points: value {self.value:.6g}, "
            f"mass {self.plan.sum():.6g}>"
        )


def wasserstein(positives: Any, negatives: Any) -> Transport:
    """The exact Wasserstein-1 distance between two samples: `hinge_transport` at `lam=0`.

    >>> wasserstein([[0.0, 0.0]], [[3.0, 4.0], [0.0, 1.0]]).value
    3.0
    """
    return hinge_transport(positives, negatives, 0.0)


def hinge_transport(
    positives: Any, negatives: Any, lam: float, *, min_margin: float = 2.0
) -> Transport:
    """Solves hinge-regularised transport (Serrurier et al., 2021, Appendix A.2, corrected).

    With C the L2 distances, it minimises ⟨Π, C⟩ + `min_margin`·(1 − ΣΠ) over the plans Π in which
    each point moves between 1 and 1 + `lam` times its weight. Each sample weighs 1 in all, in
    equal parts. For samples of one size, the value is minus the least loss that any 1-Lipschitz
    function has under `HKR(alpha=2 * lam, min_margin=min_margin)`.

    Args:
        positives: an array of n points, each of any shape.
        negatives: an array of m points of that shape.
        lam: the weight of the hinge. Infinity makes the margin a constraint.
        min_margin: as for `losses.HingeMargin`, in the units of the points. The paper's is 2.

    Raises:
        ValueError: past `MOST_PAIRS` or `MOST_POINTS`, or if `lam` is above a million and two
            points of different samples are closer than `min_margin`.
        ArithmeticError: if the distances span more than float64 can resolve, so that the primal
            and the dual do not agree.

    >>> result = hinge_transport([[0.5]], [[0.0]], lam=3)
    >>> result.value, result.plan, result.potential
    (-4.0, array([[4.]]), array([ 0.25, -0.25]))
    """
    lam = arguments.positive_number("lam", lam, zero=True, infinite=True)
    min_margin = arguments.positive_number("min_margin", min_margin, zero=True)
    sides = samples.pair(positives, negatives)
    count = len(sides[0])
    _check_size(count, len(sides[1]), lam)
    for name, side in zip(samples.NAMES, sides, strict=True):
        samples.check_finite(name, side, "float64")
    points = np.concatenate(sides, dtype=np.float64)
    costs = _distances(points[:count], points[count:])

    lam = _solvable_lam(costs, lam, min_margin)
    least = float(costs.min(where=costs > 0, initial=costs.max()))
    ceiling = float(costs.max())
    while True:
        # Capped distances are a metric too, so any ceiling gives a valid plan and potential.
        plan, potential = simplex.solve(np.minimum(costs, ceiling), lam, min_margin)
        # No mass is extra at lam=0, and next to tiny costs a sum's rounding must not count as any.
        cost, earned = np.vdot(plan, costs), min_margin * np.clip(plan.sum() - 1, 0, lam)
        value = float(cost - earned)
        dual = objective.dual_value(potential[:count], potential[count:], lam, min_margin)
        size = max(float(cost + earned), least)
        if abs(value - dual) + 2.0**-52 * np.abs(potential).max() <= _LARGEST_GAP * size:
            return Transport(value, dual, plan, potential, points)
        # The solver resolves costs only relative to the largest, so cap those that no good plan
        # uses: moving one point that far would cost more than this whole plan.
        lower = 2 * sum(costs.shape) * size
        if not lower < ceiling / 2:
            raise ArithmeticError(
                f"The optimum is only known to lie between {dual:.9g} and {value:.9g}: the "
                f"distances reach from {least:.3g} to {costs.max():.3g}, which float64 cannot "
                "resolve. Remove the outlying points."
            )
        ceiling = lower


def _check_size(rows: int, columns: int, lam: float) -> None:
    if rows * columns > MOST_PAIRS or rows + columns > MOST_POINTS:
        estimate = "estimate_hinge_transport" if lam else "estimate_wasserstein"
        raise ValueError(
            f"The exact solver takes at most {MOST_PAIRS:,} pairs and {MOST_POINTS:,} points, but "
            f"received {rows:,} positives and {columns:,} negatives. Take a subsample, or use "
            f"`deel_style_lip.transport.{estimate}`, which trains a network."
        )


def _solvable_lam(costs: np.ndarray, lam: float, min_margin: float) -> float:
    """A weight of moderate size that has the same solution as `lam`."""
    row, column = np.unravel_index(costs.argmin(), costs.shape)
    if costs[row, column] >= min_margin:
        # No pair earns anything, so no point needs to move more than the whole other side. A
        # limit above that is never reached.
        return min(lam, max(costs.shape) + 1.0)
    if lam > _LARGEST_LAM:
        raise ValueError(
            f"Positive {row} and negative {column} are {costs[row, column]:.6g} apart, less than "
            f"min_margin={min_margin:g}, so the value falls without limit as `lam` grows. Lower "
            f"`min_margin`, or use a `lam` of at most {_LARGEST_LAM:g} instead of {lam:g}."
        )
    return lam


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """L2 distances, from differences that are scaled so that their squares stay in range."""
    peak = max(max(x.max(), -x.min()) for x in (first, second))
    if peak > 1e300:
        raise ValueError(f"Coordinates must be below 1e300 in size, but one is {peak:g}.")
    # A power of two rounds nothing. With the largest square near 2⁹⁶⁰, small ones fit too.
    shift = 480 - math.frexp(peak)[1]
    moved = (np.ldexp(x.reshape(len(x), -1), shift) for x in (first, second))
    return np.ldexp(distance.cdist(*moved), -shift)
