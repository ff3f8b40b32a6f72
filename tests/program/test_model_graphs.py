"""Whole models that never heard of this library: random ones, and Keras's applications."""

import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from keras import layers, ops
from support import blobs, functional, normal

import deel_style_lip as lip

SHAPE = (4, 4, 2)


def keeping_shape(rng):
    """Makers of operations that take `SHAPE` to `SHAPE`."""
    sizes = lambda: tuple(rng.integers(1, 4, 2).tolist())  # noqa: E731
    activation = lambda: str(rng.choice(["linear", "relu", "gelu", "tanh", "selu", "hard_silu"]))  # noqa: E731
    constant = normal(rng, 2)
    return [
        lambda: layers.Dense(2, activation()),
        lambda: layers.Conv2D(2, sizes(), padding="same", activation=activation()),
        lambda: layers.DepthwiseConv2D(sizes(), padding="same"),
        lambda: layers.SeparableConv2D(2, sizes(), padding="same", activation=activation()),
        lambda: chain(layers.AveragePooling2D(sizes(), 2, "same"), layers.UpSampling2D(2)),
        lambda: chain(layers.MaxPooling2D(3, 2, "same"), layers.Conv2DTranspose(2, 3, 2, "same")),
        lambda: chain(layers.ZeroPadding2D((0, 1)), layers.Cropping2D((0, (2, 0)))),
        lambda: layers.MaxPooling2D(sizes(), 1, "same"),
        lambda: layers.BatchNormalization(),
        lambda: layers.PReLU(),
        lambda: layers.Permute((2, 1, 3)),
        lambda: layers.Dropout(0.5),
        lambda: layers.Rescaling(float(rng.normal()), 1.0),
        lambda: lambda x: x * constant - 1,
        lambda: lambda x: x - ops.mean(x, (1, 2), keepdims=True),
        lambda: lip.layers.SpectralConv2D(2, sizes(), padding="symmetric"),
        lambda: lip.layers.OrthoConv2D(2, sizes(), activation=lip.layers.Householder()),
        lambda: lip.layers.SLLConv2D(3, sizes()),
        lambda: lip.layers.GroupSort2(k_coef_lip=2),
    ]


def chain(first, second):
    return lambda x: second(first(x))


MERGES = [
    layers.Add,
    layers.Subtract,
    layers.Average,
    layers.Maximum,
    lip.layers.ResidualMerge,
    lambda: chain(layers.Concatenate(), layers.Dense(2)),
    lambda: lambda pair: pair[0] + pair[1][..., :1],
]


def random_model(rng, depth=0):
    tensors, used = [keras.Input(SHAPE)], []
    pick = lambda items: items[rng.integers(len(items))]  # noqa: E731
    for _ in range(rng.integers(1, 6 - 2 * depth)):
        roll = rng.random()
        if roll < 0.3:
            tensors.append(pick(MERGES)()([tensors[-1], pick(tensors)]))
            continue
        if roll < 0.4 and depth < 2:
            used.append(random_model(rng, depth + 1))
        else:
            used.append(pick(used) if roll < 0.55 and used else pick(keeping_shape(rng))())
        tensors.append(used[-1](tensors[-1] if rng.random() < 0.8 else pick(tensors)))
    return lip.Model(tensors[0], tensors[-1], k_coef_lip=pick([1, 1, 1.5]))


def test_random_graph(case):
    rng = np.random.default_rng(case)
    model, one_sign = random_model(rng), rng.random() < 0.5  # which comes closer to the bound
    for weight in model.weights:
        value = rng.normal(size=weight.shape)
        weight.assign(np.abs(value) if one_sign or "variance" in weight.name else value)
    x = normal(rng, 4, *SHAPE) * np.float32([0.01, 1, 1, 10]).reshape(4, 1, 1, 1)
    truth = max(oracles.norm_at(model, sample) for sample in x)
    assert truth * (1 - 1e-6) <= lip.lipschitz_bound(model).value  # the oracle's slopes are float32
    expected = np.array(model(x))
    tolerance = 1e-5 * max(1, np.abs(expected).max())
    np.testing.assert_allclose(lip.vanilla_export(model)(x), expected, atol=tolerance)


def test_an_ordinary_cnn_is_certified_and_served(rng, tmp_path):
    def network(x):
        x = layers.RandomFlip()(layers.Rescaling(0.5)(x))
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.5)(layers.Conv2D(8, 3)(x)))
        x = x + layers.SeparableConv2D(8, 3, padding="same", activation="silu")(x)
        x = layers.Dropout(0.1)(layers.GlobalMaxPooling2D()(x))
        return ops.softmax(layers.Dense(3)(x))

    model, (x, y) = functional(network, (None, None, 1)), blobs(rng, shape=(6, 6, 1))
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=8, verbose=0)
    certificate = lip.certify(model, x, y)
    assert certificate.certified_accuracy(0.01) > 0.9
    np.testing.assert_array_equal(certificate.predictions, model.predict(x, verbose=0).argmax(1))
    lip.export_saved_model(model, tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve(x)["radius"], certificate.radii, rtol=1e-4)


def test_the_rounding_of_a_large_mean_is_allowed_for():
    """The mean and the offset cancel, but float32 then sees the input in steps of 1/16."""
    model = functional(layers.BatchNormalization(epsilon=1e-12), (1,))
    model.set_weights(np.float32([[1], [1e6], [1e6], [1]]))
    assert lip.certify(model, [[0.03]]).radii == [0]
    assert lip.certify(model, [[1000.0]]).radii > 990


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("MobileNetV2", {"input_shape": (96, 96, 3), "classes": 5}),
        ("ResNet50", {"input_shape": (None, None, 3), "include_top": False, "pooling": "avg"}),
    ],
)
def test_keras_applications_get_a_bound_and_radii(name, arguments, rng):
    model, x = (
        getattr(keras.applications, name)(weights=None, **arguments),
        normal(rng, 1, 96, 96, 3),
    )
    certificate = lip.certify(model, x)
    assert 0 < lip.estimate_lipschitz(model, x, iterations=2).value < certificate.bound.value
    assert np.isfinite(certificate.bound.value) and np.isfinite(certificate.radii).all()


def test_one_output_is_certified_at_the_threshold_of_its_probability():
    for name in ("sigmoid", "hard_sigmoid", "sparse_sigmoid", "log_sigmoid"):
        certificate = lip.certify(functional(getattr(ops, name), (1,)), [[-0.25], [0.5]])
        assert certificate.predictions.tolist() == [0, 1]
        np.testing.assert_allclose(certificate.radii, [0.25, 0.5], rtol=1e-5)
    with pytest.raises(ValueError, match="threshold"):
        lip.certify(functional(lambda x: ops.softmax(x)[:, 1:], (2,)), [[0.0, 1.0]])
