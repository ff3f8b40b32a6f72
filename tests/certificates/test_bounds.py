import keras
import numpy as np
import oracles
import pytest
from keras import layers, ops
from support import functional, mlp, normal, scramble

import deel_style_lip as lip
from deel_style_lip.program.primitives.affine import Linear


def test_a_plain_dense_layer_has_its_true_norm(rng):
    model = scramble(functional(layers.Dense(7)), rng)
    truth = oracles.singular_values(model.weights[0])[0]
    assert truth <= lip.lipschitz_bound(model).value <= truth * (1 + 1e-9)


def test_rounding_covers_a_part_of_a_kernel_that_is_larger_than_the_whole():
    kernel = np.array([1, 1, 1, -1, -1, -1, 1, -1, -1, 1, -1], "float32").reshape(-1, 1, 1)
    linear = Linear(lip.layers.SpectralConv1D(1, 11).operator, kernel)
    gain, rounding = linear.gain((None, 40, 1)), linear.rounding((None, 40, 1))
    largest_part = np.abs(kernel[kernel < 0].sum())  # the negative taps alone, on a flat input
    assert gain.constant < largest_part
    assert rounding.count * rounding.of_input >= (len(kernel) + 5) * largest_part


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
    "layer in an Activation": layers.Activation(lip.layers.Householder(k_coef_lip=5)),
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
        lambda x: layers.MultiHeadAttention(1, 2, name="culprit")(x[:, None], x[:, None]),
        lambda x: Doubled(4, name="culprit")(x),
        lambda x: DoubledInside(4, name="culprit")(x),
        lambda x: DoubledSequential([layers.Dense(2)], name="culprit")(x),
        lambda x: functional(layers.LayerNormalization(name="culprit"))(x),
    ],
)
def test_the_unknown_is_refused_by_name_with_the_remedy(function):
    with pytest.raises(lip.UnboundedError, match="culprit.*register_rule"):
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


def test_printing_names_the_layers_that_cost_the_most():
    def network(x):
        x = layers.Rescaling(3.0, name="second")(layers.Rescaling(0.1)(x))
        faint = layers.Rescaling(1e-6)(layers.Rescaling(100.0, name="large_but_faint")(x))
        return layers.Rescaling(7.0, name="first")(layers.Add(name="sum")([x, x, faint]))

    bound = lip.lipschitz_bound(functional(network))
    assert str(bound).endswith("Costliest: first (x7), second (x3), sum (x2)")


def test_a_bound_past_float64_is_infinite_and_gives_radius_zero():
    model = keras.Sequential([keras.Input((2,)), *(layers.Rescaling(1e30) for _ in range(11))])
    assert "Infinity" in str(lip.lipschitz_bound(model))
    assert lip.certify(model, [[1e-30, 0.0]]).radii == [0]


def conv(kernel_size, strides=1, padding="same", channels=2):
    return layers.Conv1D(channels, kernel_size, strides, padding)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + conv(3)(layers.ReLU()(conv(5)(x))),
        lambda x: layers.Add()([conv(3, 2)(x), conv(1, 2, "valid")(x)]),
        lambda x: conv(3, 1, "valid")(layers.ZeroPadding1D(1)(x)) - x,
        lambda x: (
            conv(3, 4)(x) + lip.layers.OrthoConv1D(2, 3, 2)(layers.MaxPool1D(3, 2, "same")(x))
        ),
        lambda x: layers.UpSampling1D(2)(x) + layers.Conv1DTranspose(2, 3, 2, "same")(x),
    ],
)
def test_sums_of_unknown_but_equal_sizes_are_bounded(function, rng):
    model = scramble(functional(function, (None, 2)), rng)
    truth = max(oracles.norm_at(model, normal(rng, size, 2)) for size in (3, 4, 16))
    assert truth <= lip.lipschitz_bound(model).value


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + conv(3, 1, "valid")(x),
        lambda x: layers.Maximum()([x, conv(1, 2)(x)]),
        lambda x: conv(2, 2, "valid")(x) + conv(2, 2)(x),
        lambda x: x + layers.UpSampling1D(2)(conv(1, 2)(x)),
        lambda x: x + layers.GlobalAveragePooling1D(keepdims=True)(x),
        lambda x: x + layers.ZeroPadding1D((3, 0))(x[:, 3:]),
        lambda x: x + x[:, :1],
        lambda x: x[:, None] + x[:, :, None],
        lambda x: x + ops.concatenate([x, x], 1),
    ],
)
def test_sums_of_unknown_sizes_that_may_broadcast_are_refused(function):
    with pytest.raises(lip.UnboundedError, match="broadcast"):
        lip.lipschitz_bound(functional(function, (None, 2)))


def test_a_sum_with_its_own_transpose_of_unknown_size_is_refused():
    model = functional(lambda x: x + layers.Permute((2, 1, 3))(x), (None, None, 1))
    with pytest.raises(lip.UnboundedError, match="broadcast"):
        lip.lipschitz_bound(model)


def test_an_unbuilt_model_says_so():
    with pytest.raises(ValueError, match="keras.Input"):
        lip.lipschitz_bound(lip.Sequential([lip.layers.SpectralDense(2)]))
