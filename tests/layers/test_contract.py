"""The guarantee, checked on every public layer."""

import functools
import json

import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from support import normal

import deel_style_lip as lip

SLACK = 1 + 1e-5
K = 0.5

# For each layer: (arguments, shape of one sample). A public layer without a row fails below.
EXAMPLES = {
    "SpectralDense": [
        ({"units": 5}, (9,)),
        ({"units": 12, "bjorck_order": 1, "use_bias": False}, (2, 4)),
        ({"units": 6, "eps_bjorck": None}, (6,)),
        ({"units": 6, "eps_bjorck": 0.3, "maxiter_bjorck": 1, "activation": "relu"}, (7,)),
    ],
    "FrobeniusDense": [({"units": 4}, (7,)), ({"units": 4, "disjoint_neurons": False}, (7,))],
    "SpectralConv2D": [
        ({"filters": 4, "kernel_size": 3}, (6, 6, 2)),
        ({"filters": 9, "kernel_size": (2, 3), "strides": (2, 1), "padding": "valid"}, (6, 5, 1)),
        (
            {
                "filters": 2,
                "kernel_size": 3,
                "dilation_rate": 2,
                "data_format": "channels_first",
                "eps_bjorck": None,
            },
            (3, 6, 7),
        ),
    ],
    "GroupSort": [({"n": 3}, (4, 4, 6)), ({"n": 4, "data_format": "channels_first"}, (8, 3, 3))],
    "GroupSort2": [({}, (8,)), ({"data_format": "channels_first"}, (4, 3, 3))],
    "FullSort": [({}, (2, 5))],
    "ScaledAveragePooling2D": [({}, (4, 5, 2)), ({"pool_size": 3, "strides": 2}, (7, 7, 1))],
    "ScaledL2NormPooling2D": [
        ({"pool_size": (2, 3)}, (4, 6, 2)),
        ({"pool_size": 3, "strides": 1, "data_format": "channels_first"}, (2, 6, 6)),
    ],
}


@pytest.fixture(
    params=[(name, i) for name in lip.layers.__all__ for i in range(len(EXAMPLES.get(name, "?")))],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def model(request):
    name, index = request.param
    arguments, shape = EXAMPLES[name][index]
    layer = getattr(lip.layers, name)(**arguments, k_coef_lip=K)
    return lip.Sequential([keras.Input(shape), layer])


def test_every_public_layer_has_examples():
    public = {n for n, v in vars(lip.layers).items() if isinstance(v, type)}
    assert public == set(lip.layers.__all__) == set(EXAMPLES)


def assert_keeps_its_constant(model, rng):
    layer, shape = model.layers[0], model.input_shape[1:]
    per_output = getattr(layer, "disjoint_neurons", False)
    bound = lip.lipschitz_bound(model).value
    assert bound <= K * SLACK * (np.sqrt(layer.units) if per_output else 1)
    for training in (False, True):
        for sample in (normal(rng, *shape), np.ones(shape, "float32"), np.zeros(shape, "float32")):
            jacobian = oracles.jacobian(functools.partial(model, training=training), sample)
            norm = oracles.singular_values(jacobian)[0]
            assert (np.linalg.norm(jacobian, axis=1).max() if per_output else norm) <= K * SLACK
            assert norm <= bound * (1 + 1e-6 * (not layer.weights))  # the oracle's float32 slopes
    x, y = normal(rng, 2, 50, *shape)
    moved = np.asarray(model(x), np.float64) - np.asarray(model(y), np.float64)
    ratios = np.linalg.norm(moved.reshape(50, -1), axis=1) / np.linalg.norm(
        (x - y).reshape(50, -1), axis=1
    )
    assert ratios.max() <= bound * SLACK


def awkward_kernels(shape, rng):
    rows, columns = int(np.prod(shape[:-1])), shape[-1]
    hollow = normal(rng, rows, columns)
    hollow[:, 0] = 0
    lopsided = np.eye(rows, columns)
    lopsided[1, 1] = 10
    orthogonal = oracles.polar(normal(rng, rows, columns))
    matrices = [scale * normal(rng, rows, columns) for scale in (10, 1e-21, 1e30)]
    matrices += [factor * orthogonal for factor in (1.00002, 1.01, 1.8)]
    matrices += [np.outer(normal(rng, rows), normal(rng, columns)), hollow, lopsided]
    matrices += [np.ones((rows, columns)), np.zeros((rows, columns))]
    return [matrix.reshape(shape).astype("float32") for matrix in matrices]


def test_keeps_its_constant_fresh_and_under_any_weights(model, rng):
    assert_keeps_its_constant(model, rng)
    x = normal(rng, 3, *model.input_shape[1:])
    for kernel in awkward_kernels(model.weights[0].shape, rng) if model.weights else []:
        model.set_weights([kernel, *model.get_weights()[1:]])
        assert_keeps_its_constant(model, rng)
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(model(x, training=True))
        assert np.isfinite(tape.gradient(total, model.weights[0])).all()


def test_keeps_its_constant_after_training_that_pushes_against_it(model, rng):
    if model.weights:
        x = normal(rng, 64, *model.input_shape[1:])
        before = model(x)
        model.compile(keras.optimizers.Adam(0.05), "mse")
        model.fit(x, 20 * before + 1, batch_size=8, epochs=3, verbose=0)
        assert np.abs(model(x) - before).max() > 1e-2
    assert_keeps_its_constant(model, rng)


def test_is_one_function_everywhere(model, rng, tmp_path):
    weights = [10 * normal(rng, *w.shape) for w in model.weights]
    model.set_weights(weights)
    x = normal(rng, 5, *model.input_shape[1:])
    expected = model(x)
    model.save(tmp_path / "model.keras")
    lip.vanilla_export(model).save(tmp_path / "plain.keras")
    plain = keras.models.load_model(tmp_path / "plain.keras")
    assert "deel_style_lip" not in plain.to_json()
    for actual in (
        model(x, training=True),
        model.predict(x, verbose=0),
        tf.function(model, jit_compile=True)(x),
        keras.models.load_model(tmp_path / "model.keras")(x),
        plain(x),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    lip.lipschitz_bound(model)
    for now, earlier in zip(model.get_weights(), weights, strict=True):
        np.testing.assert_array_equal(now, earlier)
    assert tuple(expected.shape[1:]) == model.output_shape[1:]


def test_config_survives_two_round_trips(model):
    layer = copy = model.layers[0]
    for _ in range(2):
        text = json.dumps(keras.saving.serialize_keras_object(copy))
        copy = keras.saving.deserialize_keras_object(json.loads(text))
    assert type(copy) is type(layer)
    assert copy.get_config() == layer.get_config()
    assert copy.k_coef_lip == K
