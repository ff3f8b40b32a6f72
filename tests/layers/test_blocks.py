"""Learnt activations, centring and residual blocks."""

import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from support import blobs, functional, normal, scramble

import deel_style_lip as lip
from deel_style_lip import layers


def test_householder_reflects_to_one_side_of_its_line(rng):
    layer, x = layers.Householder(theta_initializer="random_uniform"), normal(rng, 50, 2)
    layer.build(x.shape)
    layer.theta.assign([2.0])
    turned = (x[:, 0] + 1j * x[:, 1]) * np.exp(-1j)
    expected = (turned.real + 1j * np.abs(turned.imag)) * np.exp(1j)
    np.testing.assert_allclose(layer(x), np.stack([expected.real, expected.imag], 1), atol=1e-6)


def test_a_slope_that_training_pushes_out_stays_in_range_and_comes_back(rng):
    model, x = functional(layers.ConstPReLU(), (2,)), normal(rng, 64, 2)
    model.compile(keras.optimizers.SGD(0.3), "mse")
    for slopes, learnt in [([5, -5], [1, -1]), ([0.5, 0.25], [0.5, 0.25])]:
        model.fit(x, np.where(x < 0, x * slopes, x), epochs=40, verbose=0)
        np.testing.assert_allclose(model.weights[0], learnt, atol=1e-3)


ACTIVATIONS = ["MaxMin", "CReLU", "Householder", "ConstPReLU", "Abs", "FullSort"]


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("host", [layers.SpectralDense, keras.layers.Dense])
def test_each_activation_works_as_an_argument(host, name, rng, tmp_path):
    first, (x, y) = host(8, getattr(layers, name)()), blobs(rng)
    model = lip.Sequential([keras.Input((6,)), first, layers.FrobeniusDense(3)])
    if name == "CReLU" and host is keras.layers.Dense:
        with pytest.raises(ValueError, match="changes the shape"):
            lip.lipschitz_bound(model)
        return
    lip.lipschitz_bound(model)
    start = [np.array(weight) for weight in first.activation.weights]
    model.compile(keras.optimizers.Adam(0.03), lip.losses.MulticlassHKR())
    model.fit(x, y, epochs=5, verbose=0)
    assert not any(map(np.array_equal, start, first.activation.weights))
    assert lip.certify(model, x, y).certified_accuracy(0.1) > 0.9
    assert oracles.norm_at(model, x[0]) <= lip.lipschitz_bound(model).value
    np.testing.assert_allclose(lip.vanilla_export(model)(x), model(x), atol=1e-5)
    if host is layers.SpectralDense:
        model.save(tmp_path / "model.keras")
        np.testing.assert_array_equal(
            keras.models.load_model(tmp_path / "model.keras")(x), model(x)
        )


def test_an_activation_class_is_no_activation():
    with pytest.raises(TypeError, match=r"GroupSort2\(\)"):
        layers.SpectralDense(4, layers.GroupSort2)


def test_batch_centering_follows_the_data_and_inference_changes_nothing(rng):
    model, x = functional(layers.BatchCentering(), (3, 2)), normal(rng, 64, 3, 2) + [5, -2]
    x = x.astype("float32")
    np.testing.assert_allclose(model(x, training=True), x - x.mean((0, 1)), atol=1e-5)
    np.testing.assert_allclose(model(x[:1]), x[:1] - x.mean((0, 1)), atol=1e-5)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(x + 1, x, epochs=60, batch_size=64, verbose=0)
    np.testing.assert_allclose(model.predict(x + 1, verbose=0).mean((0, 1)), 0, atol=0.01)
    state = model.get_weights()
    model(x * np.inf, training=True)
    np.testing.assert_array_equal(model.layers[-1].moving_mean, state[1])
    model.trainable = False
    np.testing.assert_array_equal(model(x, training=True), model(x))


def test_batch_centering_keeps_its_constant_on_a_whole_training_batch(rng):
    layer, x = layers.BatchCentering(), tf.constant(normal(rng, 4, 3))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True)
    values = oracles.singular_values(np.reshape(tape.jacobian(y, x), (12, 12)))
    np.testing.assert_allclose(values, [1] * 9 + [0] * 3, atol=1e-6)


def test_batch_centering_that_is_held_in_training_has_no_bound():
    model = functional(lambda x: layers.BatchCentering(name="held")(x, training=True))
    for function in (lip.lipschitz_bound, lip.vanilla_export):
        with pytest.raises(ValueError, match="'held'.*training=True"):
            function(model)


def test_layer_centering(rng):
    x = normal(rng, 2, 3, 4, 5)
    for axis, axes in [(None, 1), ((2, 3), (2, 3)), ((-1, 1), (1, 3))]:
        layer = layers.LayerCentering(axis, data_format="channels_first")
        np.testing.assert_allclose(layer(x), x - x.mean(axes, keepdims=True), atol=1e-6)
    with pytest.raises(ValueError, match="`axis`"):
        layers.LayerCentering(0)(x)


def test_a_residual_merge_keeps_the_constant_and_weighs_its_branches(rng):
    def block(branch):
        return functional(lambda x: layers.ResidualMerge(0.75)([x, branch(x)]))

    assert lip.lipschitz_bound(block(layers.SpectralDense(4))).value == pytest.approx(1, 1e-5)
    model, x = block(lambda x: 9 * x), normal(rng, 2, 4)
    np.testing.assert_allclose(model(x), 3 * x, rtol=1e-6)
    assert 3 <= lip.lipschitz_bound(model).value <= 3 * (1 + 1e-5)


def test_a_residual_merge_never_broadcasts(rng):
    with pytest.raises(ValueError, match="one shape"):
        layers.ResidualMerge()([keras.Input((4,)), keras.Input((1,))])
    inputs = [keras.Input((None, 2)) for _ in range(2)]
    plain = lip.vanilla_export(keras.Model(inputs, layers.ResidualMerge()(inputs)))
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError)):
        plain([normal(rng, 1, 5, 2), normal(rng, 1, 1, 2)])


def test_sll_is_the_formula_of_the_paper(rng):
    model, x = scramble(functional(layers.SLLDense(7), (5,)), rng), normal(rng, 9, 5)
    w, bias, q = (np.asarray(weight, np.float64) for weight in model.weights)
    t = np.abs(w.T @ w) @ np.exp(q) / np.exp(q)
    expected = x - 2 * (np.maximum(x @ w + bias * np.sqrt(t), 0) / t) @ w.T
    np.testing.assert_allclose(model(x), expected, atol=1e-5)


@pytest.mark.parametrize("padding", ["same", "circular"])
@pytest.mark.parametrize(("kernel_size", "dilation"), [(3, (1, 1)), ((2, 4), (1, 1)), (2, (3, 2))])
def test_an_sll_convolution_returns_through_its_adjoint(padding, kernel_size, dilation, rng):
    layer = layers.SLLConv2D(3, kernel_size, padding=padding, dilation_rate=dilation)
    model, x = scramble(functional(layer, (5, 4, 2)), rng), normal(rng, 3, 5, 4, 2)
    v = oracles.convolution_matrix(layer.effective_kernel(), (5, 4), (1, 1), dilation, padding)
    flat = x.reshape(3, -1)
    expected = flat - 2 * np.maximum(flat @ v.T + np.tile(layer.bias, 20), 0) @ v
    np.testing.assert_allclose(np.reshape(model(x), (3, -1)), expected, atol=1e-5)
    np.testing.assert_allclose(layer.vanilla_export()(x), model(x), atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 3, 1024, 2), (3, 3, 2, 512), (20011, 3), (3, 4099)])
def test_sll_keeps_its_constant_over_long_sums_of_equal_terms(shape):
    layer = layers.SLLDense(shape[-1]) if len(shape) == 2 else layers.SLLConv2D(shape[-1], 3)
    layer.build((None, *shape[:-1]))
    kernel = np.full(shape, 0.3)
    kernel.flat[0] = 1
    layer.kernel.assign(kernel)
    effective = np.asarray(layer.effective_kernel(), np.float64)
    norm = oracles.singular_values(effective.reshape(-1, *shape[-2:]).sum(axis=0))[0]
    assert 2 * norm**2 - 1 <= lip.lipschitz_bound(layer).value <= 1 + 1e-5


def test_a_deep_residual_network_trains_and_its_radii_hold(rng):
    def network(x):
        x = layers.OrthoConv2D(8, 3, strides=2)(x)
        for _ in range(2):
            branch = layers.OrthoConv2D(8, 3, activation=layers.Householder())(x)
            x = layers.ResidualMerge()([x, layers.BatchCentering()(branch)])
        x = layers.InvertibleDownSampling()(layers.SLLConv2D(8, 3)(x))
        return layers.FrobeniusDense(3)(layers.SLLDense(16)(keras.layers.Flatten()(x)))

    model, (x, y) = functional(network, (8, 8, 1)), blobs(rng, shape=(8, 8, 1))
    model.compile(keras.optimizers.Adam(0.01), lip.losses.MulticlassHKR(alpha=10))
    model.fit(x, y, epochs=10, verbose=0)
    certificate = lip.certify(model, x, y)
    assert certificate.certified_accuracy(3) > 0.9
    assert certificate.bound.shares[-2].cumulative <= 1 + 1e-4

    point = tf.constant(x)
    for _ in range(10):
        with tf.GradientTape() as tape:
            tape.watch(point)
            top = tf.math.top_k(model(point), 2).values
            margin = top[:, 0] - top[:, 1]
        step = np.array(point - tape.gradient(margin, point) - x).reshape(len(x), -1)
        step *= certificate.radii[:, None] / np.linalg.norm(step, axis=1, keepdims=True)
        point = tf.constant(x + step.reshape(x.shape))
        np.testing.assert_array_equal(np.argmax(model(point), axis=1), certificate.predictions)
