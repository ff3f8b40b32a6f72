import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from support import normal

from deel_style_lip import backend
from deel_style_lip.linalg import power, power_iteration

SHAPES = [(1, 1), (1, 9), (9, 1), (5, 3), (17, 33), (130, 64), (2100, 1024)]


def test_converges_from_below(rng, path):
    matrices = [normal(rng, *shape) + 0.5 for shape in SHAPES]
    truths = np.array([oracles.singular_values(matrix)[0] for matrix in matrices])
    assert (power_iteration(matrices, iterations=1)[0] <= truths * (1 + 1e-5)).numpy().all()
    sigmas, vectors = power_iteration(matrices, iterations=60)
    np.testing.assert_allclose(sigmas, truths, rtol=1e-5)
    reached = [np.linalg.norm(m @ v.numpy()) for m, v in zip(matrices, vectors, strict=True)]
    np.testing.assert_allclose(reached, truths, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_op_equals_its_twin(dtype, rng, monkeypatch):
    matrices = [normal(rng, *shape).astype(dtype) for shape in SHAPES]
    matrices += [matrices[3] * 1e30, matrices[3] * 1e-30, matrices[3] * 0]
    sigmas, vectors = power_iteration(matrices, 3)
    monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "off")
    twin_sigmas, twin_vectors = power_iteration(matrices, 3)
    tolerance = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(sigmas, twin_sigmas, rtol=tolerance)
    np.testing.assert_allclose(
        np.concatenate(vectors), np.concatenate(twin_vectors), atol=tolerance
    )
    assert sigmas.dtype == dtype and sigmas[-1] == 0 and sigmas[-2] > 0


def test_a_warm_start_continues(rng, path):
    matrices = [normal(rng, 20, 12)]
    _, vectors = power_iteration(matrices, 2)
    np.testing.assert_allclose(
        power_iteration(matrices, 3, vectors)[0], power_iteration(matrices, 5)[0], rtol=1e-6
    )


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)])
def test_gradient(wrap, rng, path):
    points = [rng.normal(size=shape) + 1 for shape in [(4, 3), (2, 5)]]

    def gradients(matrices):
        with tf.GradientTape() as tape:
            tape.watch(matrices)
            total = tf.reduce_sum(power_iteration(matrices, 60)[0] * [1, 2])
        return tape.gradient(total, matrices)

    for weight, point, found in zip(
        (1, 2), points, wrap(gradients)([tf.constant(p) for p in points]), strict=True
    ):
        expected = oracles.central_differences(lambda m: oracles.singular_values(m)[0], point)
        np.testing.assert_allclose(found, weight * expected, atol=1e-7)


def test_not_a_number_stays_visible(path):
    sigmas, _ = power_iteration([np.array([[np.nan, 1.0]]), np.array([[np.inf, 1.0]]), np.eye(2)])
    np.testing.assert_array_equal(np.isfinite(sigmas), [False, False, True])


def test_the_ceiling_is_above_the_norm_and_close(rng, path):
    matrices = [normal(rng, *rng.integers(1, 40, 2)) for _ in range(10)]
    for matrix in [*matrices, np.diag([1, 10]).astype("float32"), np.eye(30, dtype="float32")]:
        truth = oracles.singular_values(matrix)[0]
        for tolerance in (0.1, 1e-6):
            estimate, ceiling = power.spectral_norm(tf.constant(matrix), tolerance, 1)
            assert estimate / truth - 1 <= 1e-6
            assert -1e-6 <= ceiling / truth - 1 <= 1.2 * tolerance + 2e-6


@pytest.mark.parametrize("stack", [(), (2,)])
def test_an_estimate_stays_below_the_norm_where_products_are_tf32(stack, rng, monkeypatch):
    exact = keras.ops.matmul

    def rounded_up(a, b):
        return exact(a, b) * (1.0003 if a.dtype == tf.float32 else 1)

    monkeypatch.setattr(keras.ops, "matmul", rounded_up)
    monkeypatch.setattr(backend, "tf32_possible", lambda: True)
    monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "off")
    matrices = normal(rng, *stack, 30, 20)
    estimates, _ = power.spectral_norm(tf.constant(matrices), 1e-6, 3)
    truths = oracles.singular_values(matrices)[..., 0]
    np.testing.assert_allclose(estimates[..., 0, 0], truths, rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "empty"),
        (([np.ones(3)],), r"matrices\[0\]"),
        (([np.ones((0, 3))],), "above 0"),
        (([np.eye(2)], 0), "`iterations`"),
        (([np.eye(2)], 1, [np.ones(3)]), "`vectors`"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        power_iteration(*arguments)
