"""The guarantee under every way to train."""

import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from support import blobs

import deel_style_lip as lip
from deel_style_lip import layers

OPTIMIZERS = [
    name
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type)
    and issubclass(kind, keras.optimizers.Optimizer)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]


def network(orthogonal=True):
    """Its first `SpectralDense` is called twice. The orthogonal layer is slow to trace."""
    inputs, twice = keras.Input((6,)), layers.SpectralDense(6, name="twice")
    x = twice(layers.Householder()(twice(inputs)))
    convolution = layers.OrthoConv1D if orthogonal else layers.SpectralConv1D
    x = convolution(2, 2, name="first")(keras.layers.Reshape((3, 2))(x))
    x = layers.SLLDense(4)(layers.BatchCentering()(keras.layers.Flatten()(x)))
    return lip.Model(inputs, layers.SpectralDense(3, eps_bjorck=None)(x))


def assert_sound(model, x):
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    plain, bound = lip.vanilla_export(model), lip.lipschitz_bound(model).value
    assert max(oracles.norm_at(plain, sample) for sample in x[:4]) <= bound * (1 + 1e-6)
    assert bound <= 1 + 1e-5
    return plain


def assert_learns_and_stays_sound(model, optimizer, rng, epochs=2):
    x, y = blobs(rng, 64)
    before = model.get_weights()
    model.compile(optimizer, lip.losses.MulticlassHKR())
    model.fit(x, y, batch_size=8, epochs=epochs, verbose=0)
    assert not np.array_equal(model.get_weights()[0], before[0])
    plain = assert_sound(model, x)
    np.testing.assert_allclose(model.predict(x, verbose=0), plain(x), atol=1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_at_a_reckless_rate(name, rng):
    model = network(orthogonal=name in ("SGD", "Muon"))
    assert_learns_and_stays_sound(model, getattr(keras.optimizers, name)(0.5), rng)


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 3},
        {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 5},
        {"weight_decay": 5.0, "global_clipnorm": 0.1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_an_optimizer(options, rng):
    assert_learns_and_stays_sound(network(), keras.optimizers.Adam(0.2, **options), rng)


def test_accumulated_gradients_make_the_step_of_one_large_batch(rng):
    (x, y), outputs = blobs(rng, 32), []
    for size, options in [(32, {}), (8, {"gradient_accumulation_steps": 4})]:
        keras.utils.set_random_seed(0)
        model = lip.Sequential([keras.Input((6,)), layers.SpectralDense(3)])
        model.compile(keras.optimizers.SGD(0.1, **options), lip.losses.RadiusLoss(1, gamma=0))
        model.fit(x, y, size, epochs=2, shuffle=False, verbose=0)
        outputs.append(model(x))
    np.testing.assert_allclose(*outputs, atol=1e-4)


def test_a_frozen_layer_keeps_its_weights_and_its_constant(rng):
    model = network()
    frozen = model.get_layer("first")
    frozen.set_weights([10 * weight + 1 for weight in frozen.get_weights()])
    frozen.trainable, before = False, frozen.get_weights()
    assert_learns_and_stays_sound(model, keras.optimizers.Adam(0.1), rng)
    assert all(map(np.array_equal, frozen.get_weights(), before))


def test_a_layer_that_is_called_twice_gets_both_gradients(rng):
    layer, x = layers.SpectralDense(4, use_bias=False, dtype="float64"), rng.normal(size=(5, 4))
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(layer(tf.sin(layer(x))))
    point = oracles.polar(layer.kernel)

    def oracle(kernel):
        return (np.sin(x @ oracles.polar(kernel)) @ oracles.polar(kernel)).sum()

    expected = oracles.central_differences(oracle, point)
    np.testing.assert_allclose(tape.gradient(total, layer.kernel), expected, atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_loop_that_knows_nothing_of_constraints(wrap, rng):
    model, loss, (x, y) = network(), lip.losses.RadiusLoss(0.5), blobs(rng, 64)

    @wrap
    def step():
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        weights = model.trainable_weights
        for weight, gradient in zip(weights, tape.gradient(value, weights), strict=True):
            weight.assign_sub(0.3 * gradient)
        return value

    values = [float(step()) for _ in range(15)]
    assert values[-1] < 0.3 * values[0]
    assert_sound(model, x)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
@pytest.mark.parametrize("loss", [lip.losses.MulticlassSoftHKR, lambda: lip.losses.RadiusLoss(1)])
def test_each_precision_trains_saves_and_certifies(policy, loss, rng, tmp_path):
    keras.config.set_dtype_policy(policy)
    model, (x, y) = network(), blobs(rng)
    watched = [lip.metrics.CategoricalProvableRobustAccuracy(0.3), lip.metrics.MulticlassKR()]
    model.compile(keras.optimizers.Adam(0.03), loss(), metrics=watched)
    history = model.fit(x, y, epochs=12, verbose=0).history
    assert history["CategoricalProvableRobustAccuracy"][-1] > 0.9
    assert_sound(model, x)
    model.save(tmp_path / "model.keras")
    copy = keras.models.load_model(tmp_path / "model.keras")
    assert lip.certify(copy, x, y, float32=True).certified_accuracy(0.3) > 0.9
