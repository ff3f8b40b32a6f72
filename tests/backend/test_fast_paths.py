"""What training and `predict` do for speed gives what the plain way gives."""

import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from support import cnn, mlp, needs_op, normal, scramble

import deel_style_lip as lip
from deel_style_lip import layers
from deel_style_lip.linalg import orthonormal


def derivatives(layer, x, weights, training):
    """The output, the gradients of a function of it, and those of a penalty on one of them."""
    sources = [x, *layer.trainable_weights]
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = layer(x, training=training)
            loss = tf.reduce_sum(tf.sin(y) * weights)
        first = inner.gradient(loss, sources)
        penalty = tf.reduce_sum(first[0] ** 2 * tf.cos(x))
    return y, first, outer.gradient(penalty, sources, unconnected_gradients="zero")


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (layers.GroupSort2, (3, 5, 6)),
        (lambda: layers.GroupSort2("channels_first", k_coef_lip=2, dtype="float64"), (2, 4, 3)),
        (lambda: layers.ScaledL2NormPooling1D(3, 2), (2, 8, 3)),
        (layers.ScaledL2NormPooling2D, (2, 5, 7, 17)),
        (
            lambda: layers.ScaledL2NormPooling3D((1, 2, 3), (2, 1, 1), dtype="float64"),
            (2, 3, 3, 4, 2),
        ),
        (lambda: layers.SpectralConv2D(3, (2, 4), padding="circular"), (2, 5, 6, 2)),
        (lambda: layers.SpectralDense(12, k_coef_lip=3), (5, 12)),  # square
        (lambda: layers.SpectralDense(12), (2, 40)),  # tall, and a small batch
        (lambda: layers.SpectralDense(6), (9, 12)),
        (lambda: layers.SpectralDense(40, k_coef_lip=0.5), (2, 12)),  # wide
        (lambda: layers.SpectralDense(12), (9, 6)),
    ],
)
def test_training_has_the_values_and_two_derivatives_of_inference(make, shape, rng):
    layer = make()
    x = tf.constant(rng.integers(-2, 3, shape) / 2, layer.dtype)  # with ties, and empty windows
    weights = tf.constant(rng.normal(size=layer(x).shape), layer.dtype)
    expected = derivatives(layer, x, weights, False)
    for wrap in (lambda function: function, tf.function):
        found = wrap(lambda x: derivatives(layer, x, weights, True))(x)
        for got, wanted in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
            np.testing.assert_allclose(got, wanted, atol=2e-5 * (1 + np.abs(wanted).max()))


@needs_op
def test_the_fused_ops_are_in_training_graphs_alone(tmp_path):
    model, x = cnn(), tf.zeros((1, 8, 8, 2))
    graph = tf.function(lambda x: model(x, training=True)).get_concrete_function(x).graph
    assert all(op in graph.as_graph_def().SerializeToString() for op in (b"SortPairs", b"L2Pool"))
    model.predict(x, verbose=0)
    inputs = keras.Input((8, 8, 2))
    for exported in (model, keras.Model(inputs, model(inputs, training=True))):
        keras.Model.export(exported, tmp_path, verbose=False)
        assert b"DeelStyleLip" not in (tmp_path / "saved_model.pb").read_bytes()


@needs_op
def test_sorting_in_place_spares_an_input_that_is_still_needed(rng):
    x, sort = tf.constant(normal(rng, 64, 8)), layers.GroupSort2()
    before = x.numpy().copy()
    twice, _ = tf.function(lambda x: (2 * x, sort(2 * x, training=True)))(x)
    sort(x, training=True)
    np.testing.assert_array_equal(x, before)
    np.testing.assert_array_equal(twice, 2 * before)


def test_training_takes_an_empty_batch():
    for layer in (layers.GroupSort2(), layers.ScaledL2NormPooling1D(1)):
        assert layer(tf.ones((0, 4, 2)), training=True).shape == (0, 4, 2)


@pytest.mark.parametrize("shape", [(4, 3, 6), (34,), (None, 4)])
def test_an_export_sorts_pairs_to_rounding(shape, rng):
    plain = lip.vanilla_export(keras.Sequential([keras.Input(shape), layers.GroupSort2()]))
    x = normal(rng, 3, *(size or 5 for size in shape))
    expected = np.sort(x.reshape(-1, 2)).reshape(x.shape)
    np.testing.assert_allclose(plain(x), expected, atol=2.0**-22 * np.abs(x).max())


@pytest.mark.parametrize("shape", [(400, 8), (8, 400), (40, 40)])
@pytest.mark.parametrize("reach", [1e-3, 0.1, 0.3])
def test_a_retraction_converges_in_one_step(shape, reach, rng, monkeypatch):
    q = oracles.polar(rng.normal(size=shape))
    stretch = np.ones(min(shape))
    stretch[:2] = np.sqrt([1 - reach, 1 + reach])
    matrix = (q * stretch if shape[0] >= shape[1] else stretch[:, None] * q).astype("float32")
    steps, residual = [], orthonormal._residual
    monkeypatch.setattr(orthonormal, "_residual", lambda m: steps.append(1) or residual(m))
    result = orthonormal.BjorckIteration(4, 1e-4).retract(tf.constant(matrix))
    np.testing.assert_allclose(result, q, atol=2e-5)
    assert len(steps) == 1


def test_predict_never_uses_earlier_weights(rng):
    model, x = cnn(), normal(rng, 10, 8, 8, 2)
    for _ in range(2):
        np.testing.assert_allclose(model.predict(x, 4, verbose=0), model(x), atol=1e-5)
        scramble(model, rng)
    np.testing.assert_allclose(model.predict_on_batch(x), model(x), atol=1e-5)

    model, x = mlp(), normal(rng, 8, 6)
    change = keras.callbacks.LambdaCallback(
        on_predict_batch_begin=lambda batch, logs: batch == 1 and scramble(model, rng)
    )
    found = model.predict(x, 4, verbose=0, callbacks=[change])
    np.testing.assert_allclose(found[4:], model(x[4:]), atol=1e-5)
