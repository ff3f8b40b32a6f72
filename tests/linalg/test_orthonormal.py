import numpy as np
import oracles
import pytest
import tensorflow as tf
from support import normal

from deel_style_lip.linalg import bjorck, orthonormal


@pytest.mark.parametrize("order", [1, 2, 3, 4, 5, 8])
@pytest.mark.parametrize("shape", [(1, 1), (30, 7), (7, 30), (40, 40)])
def test_reaches_the_polar_factor_at_any_scale(order, shape, rng):
    matrix = normal(rng, *shape)
    for scale in (1e-25, 1, 1e25):
        np.testing.assert_allclose(bjorck(matrix * scale, order), oracles.polar(matrix), atol=2e-5)


@pytest.mark.parametrize("order", [1, 2, 3, 4, 5])
def test_one_step_is_the_series(order, rng):
    matrix = oracles.polar(normal(rng, 6, 4)) + 0.03 * normal(rng, 6, 4)
    residual = np.eye(4) - matrix.T @ matrix
    weights = [1, 1 / 2, 3 / 8, 5 / 16, 35 / 128, 63 / 256][: order + 1]
    series = sum(w * np.linalg.matrix_power(residual, i) for i, w in enumerate(weights))
    iteration = orthonormal.BjorckIteration(order, tolerance=1e-12, max_iterations=1)
    np.testing.assert_allclose(iteration.retract(tf.constant(matrix)), matrix @ series, atol=1e-14)


def test_noise_in_a_deficient_matrix_is_not_raised(rng):
    matrix = normal(rng, 64, 20) @ normal(rng, 20, 48)
    u, _, vt = np.linalg.svd(matrix.astype("float64"))
    for function in (bjorck, tf.function(bjorck, jit_compile=True)):
        np.testing.assert_allclose(function(matrix), u[:, :20] @ vt[:20], atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (4, 4)])
def test_the_gradient_is_exact_far_from_orthogonal(shape, rng):
    point, weights = 3 * rng.normal(size=shape), rng.normal(size=shape)
    matrix = tf.Variable(point)
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(bjorck(matrix) * weights)
    expected = oracles.central_differences(lambda m: (oracles.polar(m) * weights).sum(), point)
    np.testing.assert_allclose(tape.gradient(total, matrix), expected, atol=1e-7)


def test_stops_on_not_a_number():
    assert np.isnan(bjorck(np.array([[np.nan, 1], [0, 1]], "float32"))).any()
