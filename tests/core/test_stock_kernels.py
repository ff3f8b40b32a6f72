"""Constraints, initializers and regularizers for stock layers."""

import keras
import numpy as np
import oracles
import pytest
from keras import layers
from support import awkward_weights, functional, normal, scramble

import deel_style_lip as lip
from deel_style_lip import constraints, initializers, regularizers

BOUNDING = {
    "bjorck": lambda **kw: constraints.SpectralConstraint(0.5, **kw),
    "spectral": lambda **kw: constraints.SpectralConstraint(0.5, eps_bjorck=None, **kw),
    "frobenius": lambda **kw: constraints.FrobeniusConstraint(k_coef_lip=0.5, **kw),
    "clipping": lambda **kw: constraints.AutoWeightClipConstraint(2, **kw),
}
HOSTS = {
    "dense": lambda make: layers.Dense(3, kernel_constraint=make()),
    "convolution": lambda make: layers.Conv2D(4, 3, kernel_constraint=make(), groups=2),
    "strided": lambda make: layers.Conv2D(3, 3, (2, 3), kernel_constraint=make(strides=(2, 3))),
    "transposed": lambda make: layers.Conv2DTranspose(1, 3, 2, kernel_constraint=make(strides=2)),
    "depthwise": lambda make: layers.DepthwiseConv2D(3, depthwise_constraint=make()),
}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("name", BOUNDING)
def test_a_constraint_bounds_the_layer_and_not_only_its_matrix(name, host, rng):
    model = functional(HOSTS[host](BOUNDING[name]), (6, 6, 2))
    kernel, x = model.weights[0], normal(rng, 16, 6, 6, 2)
    for value in awkward_weights(kernel.shape, rng):
        kernel.assign(kernel.constraint(value))
        assert lip.lipschitz_bound(model).value <= 0.5 * (1 + 1e-5)
    model.compile(keras.optimizers.Adam(0.5), "mse")
    model.fit(x + 1, 50 + 0 * model(x), batch_size=4, verbose=0)
    assert 0.05 < oracles.norm_at(model, x[0]) <= 0.5 * (1 + 1e-5)
    np.testing.assert_allclose(kernel.constraint(kernel), kernel, atol=1e-5)


def test_a_constraint_has_the_numerics_of_the_layer(rng):
    layer = scramble(functional(lip.layers.SpectralConv1D(4, 3, 2), (8, 3)), rng).layers[-1]
    constrained = constraints.SpectralConstraint(strides=2)(layer.kernel)
    np.testing.assert_allclose(constrained, layer.effective_kernel(), atol=1e-6)


def test_the_initializer_starts_a_layer_at_its_constant():
    def kernel():
        start = initializers.SpectralInitializer(k_coef_lip=2, base_initializer="he_normal")
        return functional(layers.Dense(9, kernel_initializer=start)).weights[0]

    np.testing.assert_allclose(oracles.singular_values(kernel()), 2, rtol=1e-5)
    assert np.abs(kernel() - kernel()).max() > 0.1


@pytest.mark.parametrize(
    ("shape", "stride"),
    [
        ((3, 3, 2, 3), 1),
        ((3, 2, 4, 2), 1),
        ((3, 3, 1, 6), 2),
        ((4, 3, 2, 3), (2, 1)),
        ((5, 2, 2), 3),
    ],
)
def test_lorth_is_the_distance_of_the_singular_values_from_one(shape, stride, rng):
    kernel, rank = 0.3 * normal(rng, *shape), len(shape) - 2
    strides = np.broadcast_to(stride, rank)
    matrix = oracles.convolution_matrix(kernel, 6 * strides, strides, [1] * rank, "circular")
    expected = ((oracles.singular_values(matrix) ** 2 - 1) ** 2).sum() / 6**rank
    actual = regularizers.LorthRegularizer(stride=stride, lambda_lorth=3)(kernel)
    assert float(actual) == pytest.approx(3 * expected, 1e-5)


@pytest.mark.parametrize("shape", [(7, 3), (3, 7), (2, 2, 2, 3)])
def test_the_dense_penalty(shape, rng):
    kernel = normal(rng, *shape)
    expected = ((oracles.singular_values(kernel.reshape(-1, shape[-1])) ** 2 - 1) ** 2).sum()
    assert float(regularizers.OrthDenseRegularizer(2)(kernel)) == pytest.approx(2 * expected, 1e-5)


def test_a_penalty_alone_makes_a_stock_convolution_orthogonal(rng):
    layer = layers.Conv2D(4, 3, 2, kernel_regularizer=regularizers.LorthRegularizer(stride=2))
    model, x = functional(layer, (6, 6, 3)), np.zeros((300, 6, 6, 3))
    model.compile(keras.optimizers.SGD(0.05), "mse")
    model.fit(x, model(x), batch_size=1, verbose=0)
    found = lip.singular_values(model)[layer.name]
    np.testing.assert_allclose(found.values, 1, atol=0.02)


def test_everything_is_saved_with_its_model(tmp_path):
    model = keras.Sequential([keras.Input((8, 8, 2))])
    for make in BOUNDING.values():
        start = initializers.SpectralInitializer(strides=(1, 2), maxiter_bjorck=9)
        penalty = regularizers.LorthRegularizer(stride=(1, 2), lambda_lorth=0.1)
        options = {"kernel_initializer": start, "kernel_regularizer": penalty}
        model.add(layers.Conv2D(2, 1, (1, 2), kernel_constraint=make(strides=(1, 2)), **options))
    clip, penalty = constraints.WeightClipConstraint(0.1), regularizers.OrthDenseRegularizer(3)
    model.add(layers.Dense(2, kernel_constraint=clip, kernel_regularizer=penalty))
    model.save(tmp_path / "model.keras")
    copy = keras.models.load_model(tmp_path / "model.keras")
    for first, second in zip(model.layers, copy.layers, strict=True):
        assert first.get_config() == second.get_config()
    plain, x = lip.vanilla_export(model), np.ones((1, 8, 8, 2))
    assert "deel_style_lip" not in plain.to_json()
    np.testing.assert_array_equal(plain(x), model(x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: constraints.SpectralConstraint()(np.ones(3)), "shape .3,."),
        (lambda: constraints.SpectralConstraint(strides=(1, 1))(np.ones((3, 1, 1))), "`strides`"),
        (lambda: constraints.FrobeniusConstraint(strides=0), "`strides`"),
        (lambda: constraints.WeightClipConstraint(-1), "`c`"),
        (lambda: initializers.SpectralInitializer(eps_bjorck=3), "`eps_bjorck`"),
        (lambda: regularizers.OrthDenseRegularizer(-1), "`lambda_orth`"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
