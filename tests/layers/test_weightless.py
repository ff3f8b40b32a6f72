import keras
import numpy as np
import oracles
import pytest
from support import normal

import deel_style_lip as lip
from deel_style_lip import layers


@pytest.mark.parametrize("n", [1, 2, 3, 12, None])
def test_group_sort_sorts_adjacent_channels(n, rng):
    x = normal(rng, 3, 2, 12)
    expected = np.sort(x.reshape(3, 2, -1, n or 12)).reshape(x.shape)
    np.testing.assert_array_equal(layers.GroupSort(n)(x), expected)


@pytest.mark.parametrize("layer", [layers.GroupSort2(), layers.GroupSort(3), layers.FullSort()])
def test_the_gradient_at_equal_values_is_a_permutation(layer):
    jacobian = oracles.jacobian(layer, np.zeros(6, "float32"))
    assert set(jacobian.ravel()) == {0, 1}
    np.testing.assert_array_equal(jacobian @ jacobian.T, np.eye(6))


def test_group_sort_names_the_layer_whose_channels_do_not_divide():
    with pytest.raises(ValueError, match="divisible by 2.*'odd'.*5 channels"):
        layers.GroupSort2(name="odd")(keras.Input((5,)))


def test_pooling_values(rng):
    x = normal(rng, 2, 4, 6, 3)
    windows = x.reshape(2, 2, 2, 2, 3, 3)
    average, l2 = layers.ScaledAveragePooling2D((2, 3)), layers.ScaledL2NormPooling2D((2, 3))
    np.testing.assert_allclose(average(x), windows.sum((2, 4)) / np.sqrt(6), atol=1e-6)
    np.testing.assert_allclose(l2(x), np.sqrt((windows**2).sum((2, 4))), rtol=1e-6)


def test_l2_pooling_of_a_black_image():
    layer, black = layers.ScaledL2NormPooling2D(), np.zeros((4, 4, 1), "float32")
    assert not np.any(layer(black[None]))
    assert np.isfinite(oracles.jacobian(layer, black)).all()


def test_l2_pooling_does_not_overflow_float16():
    layer = layers.ScaledL2NormPooling2D(dtype="mixed_float16")
    assert layer(np.full((1, 2, 2, 1), 300.0)).numpy().ravel() == [600]


def test_layers_built_without_a_size_run_and_export_at_every_size(rng):
    model = lip.Sequential(
        [
            keras.Input((None, None, 2)),
            layers.SpectralConv2D(6, 3),
            layers.GroupSort2(),
            layers.ScaledL2NormPooling2D(),
            layers.GroupSort(3),
            layers.ScaledAveragePooling2D(),
        ]
    )
    plain, bound = lip.vanilla_export(model), lip.lipschitz_bound(model).value
    for size in [(4, 4), (9, 12)]:
        x = normal(rng, 2, *size, 2)
        np.testing.assert_allclose(plain(x), model.predict(x, verbose=0), atol=1e-6)
        assert oracles.norm_at(model, x[0]) <= bound <= 1 + 1e-5


def test_folding_activations(rng):
    x = normal(rng, 3, 2, 4)
    np.testing.assert_array_equal(layers.Abs()(x), np.abs(x))
    np.testing.assert_array_equal(layers.CReLU()(x), np.maximum(np.concatenate([x, -x], -1), 0))
    np.testing.assert_array_equal(layers.MaxMin()(x), layers.GroupSort2()(x))


@pytest.mark.parametrize("layer", [layers.Abs(), layers.CReLU(), layers.Householder()])
def test_folding_keeps_the_gradient_on_a_blank_input(layer):
    values = oracles.singular_values(oracles.jacobian(layer, np.zeros(6, "float32")))
    np.testing.assert_allclose(values, 1, atol=1e-6)


@pytest.mark.parametrize("p", [1, 1.5, 2, 3, 100, np.inf])
def test_p_norm_pooling_has_a_constant_of_exactly_one(p, rng):
    layer, x = layers.ScaledPNormPooling2D((2, 3), p=p), normal(rng, 2, 4, 6, 3)
    windows = x.reshape(2, 2, 2, 2, 3, 3).transpose(0, 1, 3, 5, 2, 4).reshape(2, 2, 2, 3, 6)
    expected = np.linalg.norm(windows.astype(float), p, axis=-1) / max(1, 6 ** (1 / p - 0.5))
    for scale in (1, 1e30, 1e-30):
        np.testing.assert_allclose(layer(scale * x), scale * expected, rtol=1e-5)
    steepest = np.ones((2, 3, 1), "float32") if p < 2 else np.eye(6, 1, dtype="f").reshape(2, 3, 1)
    assert oracles.norm_at(layer, steepest) == pytest.approx(1, 1e-6)


@pytest.mark.parametrize("size", [16, 4, 1])
def test_global_pooling_built_on_one_size_has_constant_one_at_each(size, rng):
    for layer in (layers.ScaledGlobalAveragePooling2D(), layers.ScaledGlobalL2NormPooling2D()):
        layer(keras.Input((16, 16, 2)))
        values = oracles.singular_values(oracles.jacobian(layer, normal(rng, size, size, 2)))
        np.testing.assert_allclose(values, 1, atol=1e-6)


def test_invertible_sampling(rng):
    x = normal(rng, 2, 4, 6, 3)
    down = layers.InvertibleDownSampling((2, 3))(x)
    phases = [x[:, i::2, j::3] for i in range(2) for j in range(3)]
    np.testing.assert_array_equal(down, np.concatenate(phases, axis=-1))
    np.testing.assert_array_equal(layers.InvertibleUpSampling((2, 3))(down), x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.ScaledPNormPooling1D(p=0.5), "`p` must be at least 1"),
        (lambda: layers.InvertibleDownSampling(name="d")(keras.Input((5, 4, 1))), "'d'.*5, 4"),
        (lambda: layers.InvertibleDownSampling((2, 2))(keras.Input((4, 1))), "`pool_size`"),
        (lambda: layers.InvertibleUpSampling()(keras.Input((4, 4, 6))), "divisible by 4"),
        (lambda: layers.Householder()(keras.Input((5,))), "divisible by 2"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
