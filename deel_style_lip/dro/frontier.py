"""The exact worst case for every budget at once, as a fractional knapsack.

An adversary buys moves, each of which adds a gain at a cost, best rate first. What is left of the
budget earns a fixed rate. That is the primal of the convex, piecewise linear problem in λ.
"""

import dataclasses
from typing import Any

import numpy as np

from deel_style_lip.user_io import arguments

Moves = tuple[np.ndarray, np.ndarray]  # gains and costs


class Frontier:
    """The mean over `count` samples that a mean cost of ρ^`order` can buy.

    Args:
        total: the sum over the samples before any move.
        moves: each has a better rate than `slope`.
        slope: the rate at which any budget can be spent.
    """

    def __init__(
        self, total: float, moves: list[Moves], count: int, slope: float, order: float = 1.0
    ) -> None:
        gains, costs = (np.concatenate([np.zeros(0), *(m[i] for m in moves)]) for i in (0, 1))
        with np.errstate(divide="ignore"):
            rates = gains / costs
        ranking = np.argsort(-rates)
        self.slope, self._order = slope, order
        self._rates = np.append(rates[ranking], slope)
        self._spent = np.append(0.0, np.cumsum(costs[ranking])) / count
        self._values = (total + np.append(0.0, np.cumsum(gains[ranking]))) / count

    def at(self, rho: Any) -> "WorstCase":
        radii = checked_radii(rho)
        with np.errstate(over="ignore"):
            budgets = np.minimum(radii**self._order, np.finfo(np.float64).max)
        bought = np.searchsorted(self._spent, budgets, side="right") - 1
        rates, left = self._rates[bought], budgets - self._spent[bought]
        values = self._values[bought] + np.where(left > 0, rates, 0.0) * left
        plain = float if radii.ndim == 0 else np.asarray
        return WorstCase(plain(values), plain(radii), float(self._values[0]), plain(rates), self)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class WorstCase:
    """An upper bound on a mean, over all distributions within distance `rho` of the sample.

    Attributes:
        value: the bound: a float, or an array if `rho` is one.
        rho: the radius of the Wasserstein ball.
        empirical: the mean on the sample itself.
        multiplier: the best λ, which is what one more unit of budget would add.
    """

    value: Any
    rho: Any
    empirical: float
    multiplier: Any
    _frontier: Frontier

    def at(self, rho: Any) -> "WorstCase":
        """The same for other radii, without running the model again."""
        return self._frontier.at(rho)

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        value, rho = (np.array2string(np.asarray(x), precision=6) for x in (self.value, self.rho))
        return f"<Worst case: {value} at rho={rho}; {self.empirical:.6g} on the sample>"


def checked_radii(rho: Any) -> np.ndarray:
    for radius in np.ravel(rho).tolist():
        arguments.positive_number("rho", radius, zero=True)
    return np.array(rho, dtype=np.float64)


def label_moves(table: np.ndarray, costs: np.ndarray, slope: float) -> list[Moves]:
    """The changes of label that pay better than `slope`.

    For each sample they are the edges of the upper hull of its points (cost, loss), from its own
    label on. All samples walk their hulls together.

    Args:
        table: each sample's loss under each label.
        costs: the cost of giving it that label, which is 0 for its own alone.
    """
    moves, current = [], costs.argmin(axis=1)
    while len(current):
        rows = np.arange(len(current))
        gains, steps = (x - x[rows, current][:, None] for x in (table, costs))
        rates = np.divide(gains, steps, out=np.zeros_like(gains), where=steps > 0)
        best = rates.argmax(axis=1)
        pays = rates[rows, best] > slope
        moves.append((gains[rows, best][pays], steps[rows, best][pays]))
        table, costs, current = table[pays], costs[pays], best[pays]
    return moves
