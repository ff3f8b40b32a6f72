"""The native ops, and their gradients, under TensorFlow's vectorisation."""

import numpy as np
import pytest
import tensorflow as tf
from support import needs_op, normal

import deel_style_lip as lip
from deel_style_lip import layers

pytestmark = needs_op


def in_training(layer):
    return lambda x: layer(x, training=True)


def largest_singular_value(x):
    return lip.linalg.power_iteration([x[0]], 30)[0][None]


FUNCTIONS = {
    "sort": (lambda: in_training(layers.GroupSort2()), (2, 3, 4)),
    "pool": (lambda: in_training(layers.ScaledL2NormPooling2D()), (2, 4, 4, 2)),
    "power": (lambda: largest_singular_value, (1, 4, 3)),
    "dense": (lambda: in_training(layers.SpectralDense(4, activation=layers.GroupSort2())), (2, 5)),
}


def jacobians(function, x, **options):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = tf.sin(function(x))
    return [tape.jacobian(y, x, **options), tape.batch_jacobian(y, x, **options)]


def gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.sin(function(x))
    return tape.gradient(y, x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jacobians_are_those_of_the_twin(name, rng, monkeypatch):
    make, shape = FUNCTIONS[name]
    function, x = make(), tf.constant(normal(rng, *shape))
    function(x)
    found = [
        jacobians(function, x),
        tf.function(lambda x: jacobians(function, x))(x),
        jacobians(tf.function(function), x),  # traced for the op, before any vectorisation
    ]
    monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "off")
    expected = jacobians(function, x, experimental_use_pfor=False)
    for pair in found:
        for got, wanted in zip(pair, expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_for_each_sample_need_no_loop(name, rng):
    make, shape = FUNCTIONS[name]
    function, stack = make(), tf.constant(normal(rng, 3, *shape))
    expected = [gradient(function, x) for x in stack]
    found = tf.vectorized_map(lambda x: gradient(function, x), stack, fallback_to_while_loop=False)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_second_derivative_vectorises(rng, monkeypatch):
    sort, pool = layers.GroupSort2(), layers.ScaledL2NormPooling1D()
    x = tf.constant(normal(rng, 2, 4, 2))

    def slopes(x):
        return gradient(lambda x: pool(sort(x, training=True), training=True), x)

    found = jacobians(slopes, x)
    monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "off")
    np.testing.assert_allclose(found[0], jacobians(slopes, x)[0], atol=1e-5)
