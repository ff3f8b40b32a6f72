"""What docs/porting.md promises to a program that was written for deel-lip."""

import keras
import numpy as np
import pytest
from support import normal

import deel_style_lip as lip


@pytest.mark.parametrize(("kind", "n"), [(lip.layers.GroupSort2, 2), (lip.layers.FullSort, 4)])
def test_a_sorting_layer_takes_the_config_of_deel_lip(kind, n, rng):
    config = {"name": "sort", "dtype": "float32", "data_format": "channels_last", "k_coef_lip": 1.0}
    layer, x = kind.from_config({**config, "n": n}), normal(rng, 3, 4)
    np.testing.assert_array_equal(layer(x), np.sort(x.reshape(-1, n)).reshape(3, 4))


def test_pairs_are_not_sorted_in_place_of_another_size():
    with pytest.raises(ValueError, match="For `n=3`, use `GroupSort`"):
        lip.layers.GroupSort2(n=3)


def test_the_names_of_deel_lip():
    assert lip.vanillaModel is lip.vanilla_export
    assert isinstance(lip.layers.SpectralDense(2), lip.layers.LipschitzLayer)


def test_the_replacement_for_set_klip_factor():
    layer = lip.layers.SpectralDense(2)
    layer = type(layer).from_config({**layer.get_config(), "k_coef_lip": 3})
    layer.build((None, 4))
    assert np.linalg.norm(layer.effective_kernel(), 2) == pytest.approx(3, 1e-5)


def test_weights_load_from_an_h5_file_of_stock_layers(rng, tmp_path):
    stock = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, None, True, "orthogonal")])
    stock.save(tmp_path / "vanilla.h5")
    model, x = lip.Sequential([keras.Input((4,)), lip.layers.SpectralDense(2)]), normal(rng, 3, 4)
    model.load_weights(tmp_path / "vanilla.h5")
    np.testing.assert_allclose(model(x), stock(x), atol=1e-5)


def test_down_sampling_orders_channels_as_deel_lip_1_5(rng):
    x = normal(rng, 2, 4, 6, 3)
    expected = np.concatenate([x[:, i::2, j::3] for i in range(2) for j in range(3)], axis=-1)
    np.testing.assert_array_equal(lip.layers.InvertibleDownSampling((2, 3))(x), expected)
