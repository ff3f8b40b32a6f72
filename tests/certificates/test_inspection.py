"""Estimates and singular values."""

import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from keras import layers
from support import cnn, functional, mlp, normal, scramble

import deel_style_lip as lip


def attention(x):
    return layers.MultiHeadAttention(1, 2)(x, x) * layers.Dropout(0.5)(x)


@pytest.mark.parametrize(
    "make",
    [
        mlp,
        cnn,
        lambda: functional(layers.Conv1D(3, 3, activation="relu"), (9, 2)),
        lambda: functional(attention, (3, 2)),
    ],
)
def test_the_estimate_approaches_each_jacobian_from_below(make, rng):
    model = scramble(make(), rng)
    x = normal(rng, 7, *model.input_shape[1:])
    truths = np.array([oracles.norm_at(model, sample) for sample in x])
    estimate = lip.estimate_lipschitz(model, x, iterations=60, batch_size=4)
    assert (estimate.norms <= truths).all() and (estimate.norms >= 0.99 * truths).all()
    assert float(estimate) == estimate.norms.max() and "proves nothing" in repr(estimate)


def test_the_estimate_takes_a_dataset_and_several_outputs(rng):
    model, x = functional(lambda x: [x * 3, x * 4]), normal(rng, 9, 4)
    dataset = tf.data.Dataset.from_tensor_slices((x, np.arange(9))).batch(2)
    np.testing.assert_allclose(lip.estimate_lipschitz(model, dataset).norms, [5] * 9, rtol=1e-4)
    assert lip.estimate_lipschitz(functional(layers.ReLU()), -np.ones((1, 4))).value == 0
    x[5] = np.nan
    with pytest.raises(ValueError, match="Input 5 holds NaN"):
        lip.estimate_lipschitz(model, x, batch_size=2)


def test_the_papers_factor_is_an_estimate_that_a_kernel_exceeds():
    factor = lip.estimate_convolution_factor(3, (28, 28))
    assert factor == pytest.approx((3 * 28 - 2) / 28)
    ones = oracles.convolution_matrix(np.ones((3, 3, 1, 1)) / 3, (28, 28), (1, 1), (1, 1), "same")
    assert oracles.singular_values(ones)[0] / factor == pytest.approx(1.016, abs=1e-3)
    assert lip.estimate_convolution_factor(7, [9], 2) ** 2 == pytest.approx((4 + 6 + 7 + 6 + 4) / 9)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (layers.Dense(3), (5,)),
        (layers.Conv2D(4, 1, groups=2), (2, 2, 6)),
        (lip.layers.SpectralConv2D(3, 3, 2, "circular"), (6, 4, 2)),
        (lip.layers.SpectralConv1D(2, 5, padding="circular", dilation_rate=2), (6, 2)),
        (lip.layers.SpectralConv1DTranspose(2, 3, 2, "circular"), (5, 3)),
        (lip.layers.SpectralDepthwiseConv2D(3, padding="circular"), (3, 4, 2)),
    ],
)
def test_exact_singular_values_are_those_of_the_jacobian(layer, shape, rng):
    model = scramble(functional(layer, shape), rng)
    truth = oracles.singular_values(oracles.jacobian(model, np.zeros(shape, "float32")))
    found = lip.singular_values(model)[layer.name]
    gaps = np.abs(found.values[:, None] - truth)
    assert found.exact and gaps.min(axis=0).max() < 1e-5 and gaps.min(axis=1).max() < 1e-5
    assert found.largest == pytest.approx(truth[0]) and found.smallest == pytest.approx(truth[-1])


def test_singular_values_name_nested_layers_and_need_no_bound():
    inner = keras.Sequential([keras.Input((4, 2)), layers.Conv1D(2, 3, name="conv")], name="inner")
    found = lip.singular_values(functional(lambda x: inner(x * x), (4, 2)))
    assert list(found) == ["inner/conv"] and "sampled" in repr(found["inner/conv"])
