"""Transport against linear programs written out in full, and counterfactuals against geometry."""

import math
import random
import tracemalloc

import keras
import numpy as np
import pytest
from scipy import optimize, sparse, stats
from sklearn.datasets import make_moons
from support import functional, normal

import deel_style_lip as lip
from deel_style_lip import transport


def distances(a, b):
    a, b = (np.reshape(x, (len(x), -1)).astype(np.float64) for x in (a, b))
    return np.linalg.norm(a[:, None] - b, axis=-1)


def primal(a, b, lam, margin=2.0):
    """min ⟨Π, C⟩ + margin·(1 − ΣΠ), with each marginal between 1 and 1 + lam times its weight."""
    n, m = len(a), len(b)
    sums = sparse.vstack(
        [sparse.kron(sparse.eye(n), np.ones((1, m))), sparse.kron(np.ones((1, n)), sparse.eye(m))]
    )
    weights = np.r_[np.full(n, 1 / n), np.full(m, 1 / m)]
    limits = optimize.LinearConstraint(sums, weights, (1 + lam) * weights)
    return optimize.milp(distances(a, b).ravel() - margin, constraints=limits).fun + margin


def dual(a, b, lam, margin=2.0):
    """max Σ w(uF − lam·s), with s ≥ margin/2 − uF, s ≥ 0 and F 1-Lipschitz on *all* pairs."""
    points, sides = np.concatenate([a, b]), np.r_[np.ones(len(a)), -np.ones(len(b))]
    weights, eye = np.where(sides > 0, 1 / len(a), 1 / len(b)), np.eye(len(points))
    slopes = (eye[:, None] - eye).reshape(-1, len(points))
    result = optimize.linprog(
        np.r_[-weights * sides, lam * weights],
        np.block([[slopes, 0 * slopes], [-np.diag(sides), -eye]]),
        np.r_[distances(points, points).ravel(), np.full(len(points), -margin / 2)],
        bounds=[(None, None)] * len(points) + [(0, None)] * len(points),
    )
    return -result.fun


def check_solution(result, a, b, lam, margin=2.0):
    """A feasible plan and a feasible potential of equal value prove each other optimal."""
    n, f, plan = len(a), result.potential, result.plan
    points, costs = np.concatenate([a, b]), distances(a, b)
    close = {"abs": 1e-10 * (1 + lam) * max(costs.max(), margin)}
    assert plan.shape == costs.shape and plan.min() >= 0
    for moved in (plan.sum(axis=1) * n, plan.sum(axis=0) * len(b)):
        assert moved.min() >= 1 - 1e-12 * (1 + lam) and moved.max() <= (1 + lam) * (1 + 1e-12)
    assert (f[:, None] - f - distances(points, points)).max() <= 1e-14 * costs.max()
    scores = sum(np.mean(g - lam * np.maximum(margin / 2 - g, 0)) for g in (f[:n], -f[n:]))
    cost = np.sum(plan * costs) + margin * (1 - plan.sum())
    assert [scores, cost, result.dual_value] == pytest.approx([result.value] * 3, rel=0, **close)


def test_primal_equals_dual(case):
    rng = np.random.default_rng(case)
    shape = [(1,), (2,), (3, 2)][case % 3]
    a, b = (rng.normal(size=(rng.integers(1, 13), *shape)) for _ in range(2))
    b += rng.choice([0, 1, 5])
    if case % 2:  # ties, duplicates, and points in both samples
        a, b = a.round(), np.concatenate([b, a[:2], b[:1]]).round()
    lam, margin = rng.choice([0, 0.3, 1, 7, 100]), rng.choice([0, 0.5, 2, 50])
    result = transport.hinge_transport(a, b, lam, min_margin=margin)
    check_solution(result, a, b, lam, margin)
    expected = [primal(a, b, lam, margin), dual(a, b, lam, margin)]
    assert expected == pytest.approx([result.value] * 2, rel=1e-9, abs=1e-9)


def test_the_primal_as_printed_is_not_the_dual():
    a, b = np.array([[0.5]]), np.array([[0.0]])
    assert transport.hinge_transport(a, b, 3).value == pytest.approx(dual(a, b, 3)) == -4
    assert primal(a, b, 3, margin=-2.0) == pytest.approx(0.5)


def test_without_a_hinge_it_is_the_wasserstein_distance(rng):
    import ot

    a, b = rng.normal(size=(60, 3)), rng.normal(size=(45, 3)) + 0.5
    expected = ot.emd2([], [], distances(a, b))
    assert transport.hinge_transport(a, b, 0).value == pytest.approx(expected, rel=1e-12)
    assert transport.hinge_transport(a, b, 1e-13).value == pytest.approx(expected, rel=1e-11)
    on_a_line = transport.wasserstein(a[:, 0], list(b[:, 0]))
    assert float(on_a_line) == pytest.approx(stats.wasserstein_distance(a[:, 0], b[:, 0]))
    assert transport.wasserstein(a, a[::-1]).value == 0


def test_the_value_is_minus_the_hkr_loss_of_the_potential(rng):
    result = transport.hinge_transport(normal(rng, 20, 2) + 1, normal(rng, 20, 2), 3, min_margin=1)
    loss = lip.losses.HKR(alpha=6, min_margin=1)(np.repeat([1, 0], 20), result.potential[:, None])
    assert -float(loss) == pytest.approx(result.value, rel=1e-5)


def test_a_thousand_points_a_side(rng):
    a, b = rng.normal(size=(1000, 2)) + 1, rng.normal(size=(1000, 2))
    check_solution(transport.hinge_transport(a, b, 10), a, b, 10)


@pytest.mark.parametrize("scale", [1e-200, 1e-12, 1e12, 1e200])
@pytest.mark.parametrize("lam", [0, 2.5])
def test_the_units_do_not_matter(scale, lam, rng):
    a, b = rng.normal(size=(9, 2)), rng.normal(size=(14, 2))
    result = transport.hinge_transport(scale * a, scale * b, lam, min_margin=scale)
    values = np.array([result.value, result.dual_value]) / scale
    np.testing.assert_allclose(values, primal(a, b, lam, 1.0), rtol=1e-9)


def test_a_margin_that_dwarfs_the_data_leaves_the_plan_optimal(rng):
    a, b = rng.normal(size=(9, 2)), rng.normal(size=(14, 2))
    for lam in (0, 4):
        result = transport.hinge_transport(1e-20 * a, 1e-20 * b, lam)
        assert np.sum(result.plan * distances(a, b)) == pytest.approx((1 + lam) * primal(a, b, 0))
        assert result.value == pytest.approx(1e-20 * primal(a, b, 0) - 2 * lam, rel=1e-9, abs=0)


@pytest.mark.parametrize("lam", [1e30, math.inf])
def test_an_infinite_hinge_is_a_hard_margin(lam, rng):
    a, b = rng.normal(size=(9, 2)) + 4, rng.normal(size=(14, 2))
    margin = 0.999 * distances(a, b).min()
    result = transport.hinge_transport(a, b, lam, min_margin=margin)
    assert [result.value, result.dual_value] == pytest.approx([primal(a, b, np.inf, margin)] * 2)
    assert min(result.potential[:9].min(), -result.potential[9:].max()) >= margin / 2 - 1e-12
    with pytest.raises(ValueError, match="Positive 3 and negative 14 are 0 apart"):
        transport.hinge_transport(a, np.concatenate([b, a[3:4]]), lam)


def test_extreme_but_valid_problems(rng):
    a, b = rng.normal(size=(30, 2)), rng.normal(size=(41, 2))
    check_solution(transport.hinge_transport(a, b, 1e6), a, b, 1e6)
    same = np.ones((3, 2))
    check_solution(transport.hinge_transport(same, same[:2], 5), same, same[:2], 5)
    images = rng.integers(0, 256, (11, 4, 4, 3), dtype=np.uint8)
    check_solution(transport.hinge_transport(images[:5], images[5:], 2), images[:5], images[5:], 2)


def test_the_potential_extends_to_new_points(rng):
    a, b = rng.normal(size=(12, 2, 2)) + 1, rng.normal(size=(20, 2, 2))
    result = transport.hinge_transport(a, b, 2)
    points = np.concatenate([a, b, 2 * rng.normal(size=(200, 2, 2))])
    a[:] = 0  # the result has its own copy
    f = result.potential_at(iter([points[:50], points[50:]]))
    np.testing.assert_allclose(f[:32], result.potential, atol=1e-12)
    assert (f[:, None] - f - distances(points, points)).max() < 1e-12


@pytest.mark.parametrize(
    ("counts", "lam", "remedy"),
    [((4001, 4000), 0, "estimate_wasserstein"), ((1, 50_000), 1, "estimate_hinge_transport")],
)
def test_a_large_problem_is_refused_before_anything_is_allocated(counts, lam, remedy):
    a, b = (np.broadcast_to(np.uint8(0), (count, 28, 28)) for count in counts)
    tracemalloc.start()
    with pytest.raises(ValueError, match=remedy):
        transport.hinge_transport(a, b, lam)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000


@pytest.mark.parametrize("solver", [transport.hinge_transport, transport.estimate_hinge_transport])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"positives": np.zeros((0, 2))}, ValueError, "`positives` must hold at least one"),
        ({"positives": [[0, 1], [2]]}, ValueError, "`positives` must hold points of one shape"),
        ({"positives": [[0, 1, 2]]}, ValueError, r"shape \(1, 3\) and `negatives`"),
        ({"negatives": [[0, 1], [np.nan, 0]]}, ValueError, "`negatives`: Input 1 holds NaN"),
        ({"negatives": [["a", "b"]]}, ValueError, "`negatives`: Inputs must be real"),
        ({"negatives": iter([])}, TypeError, "`negatives` must be an array"),
        ({"lam": -1}, ValueError, "`lam`"),
        ({"lam": math.nan}, ValueError, "`lam`"),
        ({"min_margin": math.inf}, ValueError, "`min_margin`"),
    ],
)
def test_bad_problems_are_refused(solver, change, error, message):
    with pytest.raises(error, match=message):
        solver(**{"positives": [[0, 1]], "negatives": [[2, 3]], "lam": 1, **change})


def linear(kernel, bias=0.0, **options):
    kernel = np.array(kernel, "float32")
    layer = keras.layers.Dense(kernel.shape[1], **options)
    model = keras.Sequential([keras.Input(kernel.shape[:1]), layer])
    layer.set_weights([kernel, np.full(kernel.shape[1], bias, "float32")])
    return model


@pytest.fixture(scope="module")
def moons():
    """Two samples in awkward units, their exact solution, and a critic trained on them."""
    x, y = make_moons((150, 120), noise=0.08, random_state=0)
    a, b = (1000 * x[y == side] + 5000 for side in (1, 0))
    exact = transport.hinge_transport(a, b, 1, min_margin=500)
    check_solution(exact, a, b, 1, 500)
    return a, b, exact, transport.estimate_hinge_transport(a, b, 1, min_margin=500, steps=400)


def test_a_trained_network_comes_within_two_percent(moons):
    a, b, exact, estimate = moons
    assert 0.98 * exact.value <= estimate.value <= exact.value
    assert estimate.bound.value == pytest.approx(1, abs=1e-4)
    f, g = (np.float64(estimate.critic(x)) / estimate.bound.value for x in (a, b))
    scores = sum(np.mean(h - np.maximum(250 - h, 0)) for h in (f, -g))
    assert 0.995 * scores <= estimate.value <= scores

    x = np.concatenate([a, b])
    slopes = [estimate.critic(x + step) - estimate.critic(x - step) for step in np.eye(2)]
    norms = np.linalg.norm(np.float64(slopes) / 2, axis=0)
    assert norms.mean() > 0.97 and norms.max() < 1.001


def test_counterfactuals_follow_the_plan(moons):
    a, b, exact, estimate = moons
    x, plan = np.concatenate([a, b]), exact.plan
    partners = np.r_[plan @ b / plan.sum(axis=1)[:, None], plan.T @ a / plan.sum(axis=0)[:, None]]
    found = transport.counterfactuals(estimate.critic, x)
    right = found.predictions == (np.arange(len(x)) < len(a))
    moves = found.points - x
    wanted = np.where(right[:, None], partners - x, x - partners)  # a mistake goes back up its ray
    cosines = np.sum(moves * wanted, axis=1) / np.prod(np.linalg.norm([moves, wanted], axis=2), 0)
    assert np.median(cosines) > 0.99 and cosines.mean() > 0.95


@pytest.mark.parametrize("offset", [0, 1e3, 1e5])
def test_rounding_never_lifts_the_estimate_above_the_distance(offset, rng):
    """The critic is exactly optimal here, so there is no slack to hide an error in."""
    b = rng.normal(size=(5, 2)) + offset
    estimate = transport.estimate_wasserstein(b + [3, 4], b, critic=linear([[21], [28]]), steps=0)
    assert estimate.bound.value == pytest.approx(35)
    assert 5 - 1e-4 * (1 + offset / 10) < estimate.value <= 5


def test_a_critic_that_proves_nothing_gives_zero():
    backwards = transport.estimate_wasserstein([1.0], [0.0], critic=linear([[-1]]), steps=0)
    assert backwards.value == 0
    with pytest.warns(UserWarning, match="rounding"):
        far = transport.estimate_wasserstein([1e8 + 1], [1e8], critic=linear([[1]], -1e8), steps=0)
    assert far.value == 0


def test_a_users_critic_is_trained_in_place_and_repeatably(rng):
    b = normal(rng, 40, 2, 2)
    a = b[::-1] + 1

    def estimate():
        head = lip.layers.FrobeniusDense(1, kernel_initializer=keras.initializers.Identity())
        critic = lip.Sequential(
            [keras.Input((2, 2, 1)), keras.layers.Flatten(), head], k_coef_lip=3
        )
        options = {"steps": 60, "batch_size": 16, "learning_rate": 0.1}
        result = transport.estimate_wasserstein(a, b, critic=critic, **options)
        assert result.critic is critic and not critic.compiled
        return result.value

    assert 0.98 * 2 < estimate() == estimate() <= primal(a, b, 0)


def test_the_seed_is_private(rng):
    a, b = 1e-12 * rng.normal(size=(2, 6, 3, 3, 2)) + np.reshape([1e-9, 0], (2, 1, 1, 1, 1))
    keras.config.set_image_data_format("channels_first")
    keras.config.set_dtype_policy("mixed_float16")
    before = random.getstate(), np.random.get_bit_generator().state["state"]["pos"]
    critics = [transport.estimate_wasserstein(a, b, steps=0, seed=s).critic for s in (1, 1, 2)]
    assert before == (random.getstate(), np.random.get_bit_generator().state["state"]["pos"])
    first, again, other = (np.asarray(critic(a)) for critic in critics)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"critic": linear([[1, 2]])}, "one output, but .* has 2"),
        (lambda: {"critic": linear([[1]], activation="sigmoid")}, "sigmoid"),
        (lambda: {"critic": linear([[1], [2]])}, r"takes batches of shape \(None, 2\)"),
        (lambda: {"critic": functional(keras.ops.square, (1,))}, "Cannot bound"),
        (lambda: {"critic": functional(lambda x: 2 * x, (1,))}, "no trainable weights"),
        (lambda: {"positives": [1e-40]}, "too little for a float32"),
        (lambda: {"positives": [1e40]}, "infinity in float32"),
        (lambda: {"lam": math.inf}, "`lam` must be a finite"),
        (lambda: {"steps": -1}, "`steps`"),
    ],
)
def test_bad_estimates_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        transport.estimate_hinge_transport(
            **{"positives": [1.0], "negatives": [0.0], "lam": 0, **options()}
        )


@pytest.mark.parametrize(("scale", "activation"), [(1, None), (1e-25, None), (100, "sigmoid")])
def test_one_output_is_mirrored_in_its_boundary(scale, activation, rng):
    x, w = normal(rng, 9, 2), np.array([0.6, 0.8])
    model, f = linear(scale * w[:, None], scale * 0.1, activation=activation), x @ w + 0.1
    for t in (1, 2):
        found = transport.counterfactuals(model, x, t, batch_size=4)
        np.testing.assert_allclose(found.points, x - t * f[:, None] * w, atol=1e-5)
        np.testing.assert_allclose(found.distances, t * np.abs(f), atol=1e-5)
    assert found.reached.all()
    assert found.predictions.tolist() == (f > 0).tolist() == (1 - found.targets).tolist()
    downwards = transport.counterfactuals(model, x, target=-1).points
    np.testing.assert_allclose(downwards, x - 2 * np.maximum(f, 0)[:, None] * w, atol=1e-5)


def test_many_classes_go_to_the_nearest_or_the_chosen_rival(rng):
    x, w = normal(rng, 40, 3), np.float64(normal(rng, 3, 5) * [0.2, 1, 3, 1, 0.5])
    model, z, rows = linear(w, activation="softmax"), x @ w, np.arange(40)
    normals = w.T[z.argmax(axis=1), None] - w.T
    lengths = np.maximum(np.linalg.norm(normals, axis=2), 1e-30)
    reach = (z.max(axis=1, keepdims=True) - z) / lengths
    nearest = np.where(reach > 0, reach, np.inf).argmin(axis=1)
    assert (nearest != np.argsort(z)[:, -2]).any()  # it is not always the runner-up

    each = rows % 5
    for target, wanted in [(None, nearest), (2, rows * 0 + 2), (np.eye(5)[each], each)]:
        dataset = ((x[i : i + 7], rows[i : i + 7]) for i in range(0, 40, 7))
        found = transport.counterfactuals(model, dataset, 1.01, target=target, batch_size=16)
        expected = x - 1.01 * (normals * (reach / lengths)[..., None])[rows, wanted]
        np.testing.assert_array_equal(found.targets, wanted)
        np.testing.assert_allclose(found.points, expected, atol=1e-5)
        np.testing.assert_array_equal(found.reached, (expected @ w).argmax(axis=1) == wanted)
    assert not found.reached.all()  # a third class can lie in the way


def test_a_flat_model_moves_nothing_and_clipping_is_reported():
    flat = transport.counterfactuals(linear([[0]], 1), [[0.5]])
    assert (flat.points.tolist(), flat.reached.tolist()) == ([[0.5]], [False])
    clipped = transport.counterfactuals(linear([[1]], 1), [[0.5]], clip=(0, 1))
    assert (clipped.points[0, 0], clipped.distances[0], clipped.reached[0]) == (0, 0.5, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 3}, "`target`.* from 0 to 2"),
        ({"target": [0]}, "1 labels, but there are more"),
        ({"target": [0, 1, 2]}, "3 labels, but there are 2"),
        ({"t": -1}, "`t`"),
        ({"clip": (1, 0)}, "`clip`"),
        ({"x": [[0.0], [np.inf]]}, "Input 1 holds NaN"),
        ({"x": [[0.0], [3e38]]}, "logits of input 1"),
    ],
)
def test_bad_counterfactuals_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        transport.counterfactuals(linear([[1, 2, 3]]), **{"x": [[0.0], [1.0]], **options})
