"""Exact transport returns the right value or an error, however far apart the distances are."""

import numpy as np
import pytest
from scipy import optimize, spatial

from deel_style_lip import transport
from deel_style_lip.transport import simplex


@pytest.mark.parametrize("far", [1e6, 1e9, 1e12, 1e15, 1e30, 1e200])
@pytest.mark.parametrize("lam", [0, 2])
def test_a_shared_distant_point_costs_nothing(far, lam, rng):
    first, second = rng.normal(size=(20, 2)), rng.normal(size=(20, 2)) + 1
    costs = spatial.distance.cdist(first, second)
    # With no margin, extra mass earns nothing, but may still spare a long move.
    expected = costs[optimize.linear_sum_assignment(costs)].sum() / 21
    if lam:
        expected = transport.hinge_transport(first, second, lam, min_margin=0).value * 20 / 21
    sides = [np.vstack([side, [far, 0]]) for side in (first, second)]
    found = transport.hinge_transport(*sides, lam, min_margin=0)
    assert [found.value, found.dual_value] == pytest.approx([expected] * 2, rel=1e-8)


def test_samples_that_nearly_or_fully_coincide(rng):
    points = np.append(rng.integers(0, 1000, 30), 1e15)
    assert transport.wasserstein(points, points[::-1]).value == 0
    found = transport.wasserstein(points[:-1], points[:-1] + 2.0**-40)
    assert [found.value, found.dual_value] == pytest.approx([2.0**-40] * 2, rel=1e-8, abs=0)


def test_a_plan_that_the_dual_does_not_confirm_is_an_error(monkeypatch):
    solve = simplex.solve
    monkeypatch.setattr(simplex, "solve", lambda *args: (np.full((2, 2), 0.25), solve(*args)[1]))
    with pytest.raises(ArithmeticError, match="between 1 and 2.5"):
        transport.wasserstein([0.0, 4.0], [1.0, 5.0])
