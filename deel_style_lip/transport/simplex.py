"""Transport between uniform weights, for a matrix of costs, by POT's network simplex."""

from typing import Any

import numpy as np
from scipy import sparse


def solve(costs: np.ndarray, lam: float, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns an optimal plan, and an optimal potential: on the rows, then on the columns.

    Args:
        costs: the distances from n positives to m negatives.
        lam: a finite weight of the hinge.
        margin: what each unit of mass beyond the first earns.
    """
    rows, columns = costs.shape
    unit = float(costs.max()) or 1.0  # the solver's tolerances suit costs near 1
    # Any margin above every cost fills all points, with one plan and one potential. A vast one
    # would only round the costs away.
    margin = min(margin, 2 * unit) if lam else 0.0
    supply, demand = np.full(rows, 1 / rows), np.full(columns, 1 / columns)
    if lam:
        # Masses are divided by 1 + lam, for the same tolerances.
        spare = lam / (1 + lam)
        flow, prices = _network_simplex(
            np.concatenate([supply, spare * demand, [spare]]),
            np.concatenate([demand, spare * supply, [spare]]),
            _network(costs / unit, margin / unit),
        )
        plan = (1 + lam) * flow.tocsr()[:rows, :columns].toarray()
    else:
        plan, prices = _network_simplex(supply, demand, costs / unit)
    plan[plan < 2.0**-48 * (1 + lam)] = 0  # rounding, which a vast distance would turn into a cost

    # Two c-transforms. They keep the optimum, and leave on each side an extreme of 1-Lipschitz
    # functions, whatever the solver's tolerance let through.
    on_rows = np.min(costs - unit * (prices[:columns] - prices[:columns].max()), axis=1)
    on_columns = np.max(on_rows[:, None] - costs, axis=0)
    shift = _best_shift(on_rows, on_columns, margin)
    return plan, np.concatenate([on_rows, on_columns]) + shift


def _network(costs: np.ndarray, margin: float) -> sparse.coo_array:
    """The arcs of a balanced problem that is equivalent to the hinge form.

    Each point sends or receives its most, 1 + lam times its weight. It has a twin on the other
    side that can absorb the optional part, at half the margin that this mass would have earned.
    A dummy node on each side settles for free what is left of the twins.

    Sources are the positives, the negatives' twins and a dummy; sinks are the reverse.
    """
    rows, columns = costs.shape
    i, j = np.arange(rows, dtype=np.int32), np.arange(columns, dtype=np.int32)
    dummy = np.int32(rows + columns)
    arcs: list[tuple[Any, Any, Any]] = [  # source, sink, cost
        (i[:, None], j, costs),
        (i, columns + i, margin / 2),
        (rows + j, j, margin / 2),
        (dummy, columns + i, 0.0),
        (rows + j, dummy, 0.0),
        (dummy, dummy, 0.0),
    ]
    groups = [np.broadcast_arrays(*group) for group in arcs]
    sources, sinks, prices = (np.concatenate(part, axis=None) for part in zip(*groups, strict=True))
    return sparse.coo_array((prices, (sources, sinks)))


def _network_simplex(supply: np.ndarray, demand: np.ndarray, arcs: Any) -> tuple[Any, np.ndarray]:
    """The optimal flow, and the dual variables of the sinks."""
    import ot  # slow to import, and it imports every array framework that it finds

    pivots = 100 * len(supply) * len(demand) + 100_000  # far more than any problem has needed
    flow, log = ot.emd(supply, demand, arcs, numItermax=pivots, log=True)
    if log["warning"] is not None:
        raise RuntimeError(f"POT found no optimal plan: {log['warning']}")
    return flow, log["v"]


def _best_shift(on_rows: np.ndarray, on_columns: np.ndarray, margin: float) -> float:
    """The constant to add for the least hinge: a weighted median of where each hinge bends.

    Where a whole interval is best this is its middle, so that 0 is halfway between the sides.
    """
    bends = np.concatenate([margin / 2 - on_rows, -margin / 2 - on_columns])
    counts = [len(on_rows), len(on_columns)]
    order = np.argsort(bends)
    passed = np.cumsum(np.repeat(counts[::-1], counts)[order])  # in integers, so ties are exact
    half = passed[-1] // 2
    ends = [np.searchsorted(passed, half, "left"), np.searchsorted(passed, half, "right")]
    return float(bends[order[ends]].mean())
