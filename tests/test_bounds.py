import keras
import numpy as np
import oracles
import pytest
from keras import layers
from support import mlp, normal, scramble

import deel_style_lip as lip


def functional(function, shape=(4,)):
    inputs = keras.Input(shape)
    return keras.Model(inputs, function(inputs))


def test_a_plain_dense_layer_has_its_true_norm(rng):
    model = scramble(functional(layers.Dense(7)), rng)
    truth = oracles.singular_values(model.weights[0])[0]
    assert truth <= lip.lipschitz_bound(model).value <= truth * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(25))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    rank, groups = 1 + seed % 2, 1 + (seed % 5 == 0)
    spacing = {"strides" if seed % 3 else "dilation_rate": tuple(rng.integers(1, 4, rank).tolist())}
    layer = (layers.Conv1D, layers.Conv2D)[rank - 1](
        groups * int(rng.integers(1, 3)),
        tuple(rng.integers(1, 5, rank).tolist()),
        padding=str(rng.choice(["same", "valid"])),
        groups=groups,
        **spacing,
    )
    shape = (*[(60,), (12, 13)][rank - 1], groups * int(rng.integers(1, 3)))
    model = scramble(functional(layer, shape), rng)
    truth = oracles.norm_at(model, np.zeros(shape, "float32"))
    assert truth <= lip.lipschitz_bound(model).value <= truth * (1.05, 2)[rank - 1]


def test_rounding_covers_a_part_of_a_kernel_that_is_larger_than_the_whole():
    kernel = np.array([1, 1, 1, -1, -1, -1, 1, -1, -1, 1, -1], "float32").reshape(-1, 1, 1)
    gain = lip.operators.Convolution(1, (11,), (1,), "same", "channels_last", (1,)).gain(kernel)
    largest_part = np.abs(kernel[kernel < 0].sum())  # the negative taps alone, on a flat input
    assert gain.constant < largest_part
    assert gain.roundings * gain.constant >= (len(kernel) + 5) * largest_part


def shared_twice(x):
    layer = layers.Dense(4)
    return layer(layer(x))


GRAPHS = {
    "residual": lambda x: x + lip.layers.SpectralDense(4)(x),
    "bare ops": lambda x: -(x * 3 + x / 0.5) - np.ones(4, "float32"),
    "shared": shared_twice,
    "nested": lambda x: functional(lambda y: mlp(k_coef_lip=2)(y), (6,))(layers.Dense(6)(x)),
    "merges": lambda x: layers.Concatenate()([x, layers.Average()([x, layers.Dense(4)(x)])]),
    "broadcast": lambda x: layers.Add()([x * 1e-3, layers.Dense(1)(x)]),
    "broadcast constant": lambda x: layers.Dense(1)(x) * np.ones(9, "float32"),
    "broadcast offset": lambda x: layers.Rescaling(2, np.ones(9))(layers.Dense(1)(x)),
    "normalised": lambda x: layers.Normalization(mean=[0] * 4, variance=[1, 0.01, 4, 1])(x),
    "one variance": lambda x: layers.Normalization(axis=None, mean=1, variance=0.25)(x),
    "leaky": lambda x: layers.ReLU(negative_slope=3)(layers.LeakyReLU(2)(layers.Dropout(0.5)(x))),
    "pools": lambda x: layers.AveragePooling1D(3, 1, "same")(
        layers.MaxPooling1D(3, 1)(layers.Reshape((4, 1))(x))
    ),
    "layer as activation": lambda x: layers.Dense(4, lip.layers.GroupSort2(k_coef_lip=5))(x),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graphs_are_bounded_and_exported(name, rng):
    model = scramble(functional(GRAPHS[name]), rng)
    x = normal(rng, 20, 4)
    bound = lip.lipschitz_bound(model).value
    assert max(oracles.norm_at(model, sample) for sample in x) <= bound < 100
    np.testing.assert_allclose(lip.vanilla_export(model)(x), model(x), atol=1e-5)


def test_known_values():
    assert lip.lipschitz_bound(functional(GRAPHS["residual"])).value == pytest.approx(2, 1e-5)
    assert lip.lipschitz_bound(functional(GRAPHS["bare ops"])).value == pytest.approx(5, 1e-5)
    two_outputs = functional(lambda x: [x * 3, x * 4])
    assert lip.lipschitz_bound(two_outputs).value == pytest.approx(5, 1e-5)


@pytest.mark.parametrize(
    "name",
    "gelu silu selu elu tanh sigmoid softplus softsign leaky_relu relu relu6".split(),  # noqa: SIM905
)
def test_activations_have_their_true_slope(name):
    grid = np.linspace(-8, 8, 160_001)
    slope = np.abs(np.diff(keras.activations.get(name)(grid)) / np.diff(grid)).max()
    model = functional(lip.layers.SpectralDense(4, activation=name))
    assert slope * (1 - 1e-5) <= lip.lipschitz_bound(model).value <= slope * (1 + 1e-3)


def test_global_pooling_built_on_one_size_and_run_on_another():
    inner = keras.Sequential([keras.Input((None, None, 1)), layers.GlobalAveragePooling2D()])
    assert lip.lipschitz_bound(inner).value == pytest.approx(1)
    assert lip.lipschitz_bound(functional(inner, (4, 4, 1))).value == pytest.approx(0.25)


class Doubled(lip.layers.SpectralDense):
    def call(self, inputs):
        return 2 * super().call(inputs)


class DoubledInside(lip.layers.SpectralDense):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


class DoubledSequential(keras.Sequential):
    def call(self, inputs, training=None, mask=None):
        return 2 * super().call(inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: layers.Lambda(lambda y: y * y, name="culprit")(x),
        lambda x: layers.Multiply(name="culprit")([x, x]),
        lambda x: layers.Dense(4, "exponential", name="culprit")(x),
        lambda x: Doubled(4, name="culprit")(x),
        lambda x: DoubledInside(4, name="culprit")(x),
        lambda x: DoubledSequential([layers.Dense(2)], name="culprit")(x),
        lambda x: functional(layers.LayerNormalization(name="culprit"))(x),
    ],
)
def test_the_unknown_is_refused_by_name_with_the_remedy(function):
    with pytest.raises(lip.UnboundedError, match="culprit.*register_rule"):
        lip.lipschitz_bound(functional(function))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x, "product"),
        (lambda x: 1 / x, "divisor"),
        (lambda x: layers.ReLU(threshold=1)(x), "jumps"),
        (lambda x: layers.Softmax(axis=0)(x), "batch"),
        (lambda x: layers.Concatenate(axis=0)([x, x]), "batch"),
        (lambda x: x + np.ones((3, 4), "float32"), "batch"),
        (lambda x: layers.Dropout(0.5)(x, training=True), "training=True"),
        (lambda x: functional(layers.Dropout(0.5))(x, training=True), "training=True"),
        (layers.Dense(2, kernel_initializer=keras.initializers.Constant(np.nan)), "not finite"),
    ],
)
def test_what_has_no_constant_is_refused(function, reason):
    with pytest.raises(lip.UnboundedError, match=reason):
        lip.lipschitz_bound(functional(function))


def test_a_registered_rule_serves_bound_and_certificate():
    class Scale(keras.Layer):
        def __init__(self, factor, **kwargs):
            super().__init__(**kwargs)
            self.factor = factor

        def call(self, x):
            return self.factor * x

    lip.register_rule(Scale, lambda layer: abs(layer.factor))
    model = functional(Scale(-3.0), (1,))
    assert lip.lipschitz_bound(model).value == pytest.approx(3)
    np.testing.assert_allclose(lip.certify(model, [[2.0]]).radii, 2, rtol=1e-4)


def test_printing_shows_each_share():
    model = mlp()
    text = str(lip.lipschitz_bound(model))
    assert all(layer.name in text for layer in model.layers)
    assert float(text.splitlines()[0].split()[-1]) >= lip.lipschitz_bound(model).value


def test_an_unbuilt_model_says_so():
    with pytest.raises(ValueError, match="keras.Input"):
        lip.lipschitz_bound(lip.Sequential([lip.layers.SpectralDense(2)]))
