"""The guarantee, checked on every public layer."""

import functools

import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from layer_examples import CASES, EXAMPLES, K, example
from support import awkward_weights, normal, scramble

import deel_style_lip as lip

SLACK = 1 + 1e-5

every_layer = pytest.mark.parametrize(("name", "index"), CASES)


def around(layer, shape):
    """A model of one input, which a layer of two gets the halves of."""
    if isinstance(shape, tuple):
        return lip.Sequential([keras.Input(shape), layer])
    inputs = keras.Input((len(shape), *shape[0]))
    return lip.Model(inputs, layer(keras.ops.unstack(inputs, axis=1)))


def test_every_public_layer_has_examples():
    public = {n for n, v in vars(lip.layers).items() if isinstance(v, type)} - {"LipschitzLayer"}
    assert public == set(lip.layers.__all__) == {*EXAMPLES, "LipschitzRNNCell"}


def assert_keeps_its_constant(model, constant, rng):
    layer, shape = model.layers[-1], model.input_shape[1:]
    bound = lip.lipschitz_bound(model).value
    assert bound <= constant * SLACK
    slopes = 1 if hasattr(layer, "operator") and "SLL" not in type(layer).__name__ else 1 + 1e-6
    samples = (normal(rng, *shape), np.ones(shape, "float32"), np.zeros(shape, "float32"))
    for training, sample in zip(
        (not layer.differs_in_training, False, False), samples, strict=True
    ):
        jacobian = oracles.jacobian(functools.partial(model, training=training), sample)
        assert np.linalg.norm(jacobian, axis=1).max() <= K * SLACK
        assert oracles.singular_values(jacobian)[0] <= bound * slopes  # the oracle's are float32


@every_layer
def test_keeps_its_constant_under_any_weights(name, index, rng):
    layer, shape, constant = example(name, index)
    model = around(layer, shape)
    assert_keeps_its_constant(model, constant, rng)
    x = normal(rng, 3, *model.input_shape[1:])
    free = [weight for weight in model.trainable_weights if weight.name != "bias"]
    for values in zip(*(awkward_weights(weight.shape, rng) for weight in free), strict=True):
        for weight, value in zip(free, values, strict=True):
            weight.assign(value)
        assert_keeps_its_constant(model, constant, rng)
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(model(x, training=True))
        assert all(np.isfinite(gradient).all() for gradient in tape.gradient(total, free))


@every_layer
def test_trains_under_xla_and_keeps_its_constant(name, index, rng):
    layer, shape, constant = example(name, index)
    model = around(layer, shape)
    x = normal(rng, 64, *model.input_shape[1:])
    before = model(x)
    if model.trainable_weights:
        model.compile(keras.optimizers.Adam(0.05), "mse", jit_compile=True)
        model.fit(x, 20 * np.array(before)[::-1] + 1, batch_size=8, epochs=3, verbose=0)
        assert np.abs(model(x) - before).max() > 1e-2
        before = model(x)
        model.condense()
    moved = np.linalg.norm(model(x) - before) / np.linalg.norm(x)
    constrained = layer.cell.dense if name == "LipschitzRNN" else layer
    assert moved <= (getattr(constrained, "eps_bjorck", None) or 1e-6)
    assert tuple(before.shape[1:]) == model.output_shape[1:]
    assert_keeps_its_constant(model, constant, rng)


@every_layer
def test_passes_the_public_check(name, index):
    layer, shape, constant = example(name, index)
    lip.testing.check_layer(layer, shape, constant=constant)


@every_layer
def test_exports_to_stock_keras_and_saved_model(name, index, rng, tmp_path):
    inner = scramble(around(*example(name, index)[:2]), rng)
    model = keras.Sequential([keras.Input(inner.input_shape[1:]), inner, keras.layers.Flatten()])
    x = normal(rng, 5, *model.input_shape[1:])
    lip.vanilla_export(model).save(tmp_path / "plain.keras")
    plain = keras.models.load_model(tmp_path / "plain.keras")
    assert "deel_style_lip" not in plain.to_json()
    lip.export_saved_model(model, tmp_path / "served")
    assert b"DeelStyleLip" not in (tmp_path / "served" / "saved_model.pb").read_bytes()
    served = tf.saved_model.load(tmp_path / "served")
    for actual in (plain(x), served.serve(x)["logits"], tf.function(model)(x)):
        np.testing.assert_allclose(actual, model(x), atol=1e-5)


@every_layer
def test_built_without_sizes_it_runs_and_exports_at_each(name, index, rng):
    layer, shape, _ = example(name, index)
    shapes = shape if isinstance(shape, list) else [shape]
    channels = 0 if getattr(layer, "data_format", "") == "channels_first" else len(shapes[0]) - 1
    free = [size if axis == channels else None for axis, size in enumerate(shapes[0])]
    inputs = [keras.Input(free) for _ in shapes]
    model = scramble(keras.Model(inputs, layer(inputs if len(inputs) > 1 else inputs[0])), rng)
    plain = lip.vanilla_export(model)
    signature = [[tf.TensorSpec((None, *free)) for _ in shapes]]
    traced = [tf.function(m, input_signature=signature) for m in (model, plain)]
    for factor in (1, 2):
        sizes = [wanted or factor * size for wanted, size in zip(free, shapes[0], strict=True)]
        x = [normal(rng, 2, *sizes) for _ in shapes]
        for other in (plain, *traced):
            np.testing.assert_allclose(other(x), model(x), atol=1e-5)


@every_layer
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_other_precisions_agree_with_float32(name, index, policy, rng):
    reference = scramble(around(*example(name, index)[:2]), rng)
    x = normal(rng, 4, *reference.input_shape[1:])
    keras.config.set_dtype_policy(policy)
    model = around(*example(name, index)[:2])
    model.set_weights(reference.get_weights())
    expected = np.array(reference(x))
    np.testing.assert_allclose(lip.vanilla_export(model)(x), expected, atol=0.03)
    with tf.GradientTape() as tape:
        outputs = model(x)
        total = tf.reduce_sum(model(x, training=True))
    assert outputs.dtype == policy.removeprefix("mixed_")
    np.testing.assert_allclose(np.asarray(outputs, np.float64), expected, atol=0.06)
    if model.trainable_weights:
        assert all(np.isfinite(g).all() for g in tape.gradient(total, model.trainable_weights))
