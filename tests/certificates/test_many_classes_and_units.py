"""Linear models, whose exact radii are known, with many classes or in extreme units."""

import tracemalloc

import keras
import numpy as np
import pandas
import pytest
import runtimes
from scipy.spatial.distance import pdist

import deel_style_lip as lip


def linear(kernel, *before, k=1.0):
    model = lip.Sequential(
        [keras.Input(kernel.shape[:1]), *before, keras.layers.Dense(kernel.shape[1])], k_coef_lip=k
    )
    model.layers[-1].set_weights([kernel, np.zeros(kernel.shape[1])])
    return model


def served_radii(model, x, folder):
    return [runtimes.served(kind, model, folder / kind)(x)["radius"] for kind in runtimes.FORMATS]


def exact_radii(kernel, x):
    vectors, logits = np.float64(kernel).T, np.float64(x) @ np.float64(kernel)
    distances = np.linalg.norm(vectors[logits.argmax(axis=1)][:, None] - vectors, axis=-1)
    with np.errstate(invalid="ignore"):
        return np.nanmin((logits.max(axis=1, keepdims=True) - logits) / distances, axis=1)


@pytest.mark.parametrize(("shared", "twins"), [(0, False), (3, False), (0, True)])
def test_many_classes_get_their_exact_radii(shared, twins, rng, tmp_path):
    kernel = (rng.normal(size=(12, 1500)) + shared).astype("float32")
    if twins:  # whose distances cancel in float32
        kernel[:, 1::2] = kernel[:, ::2] + 1e-3 * rng.normal(size=(12, 750))
    x, model = rng.normal(size=(40, 12)).astype("float32"), linear(kernel)
    exact, radii = exact_radii(kernel, x), lip.certify(model, x).radii
    assert (radii <= exact).all()
    assert np.median(radii / exact) > (0.2 if twins else 0.98)
    for served in served_radii(model, x, tmp_path):
        assert (served <= exact).all()
        assert np.median(served / radii.clip(1e-9)) > 0.95


def test_many_classes_need_no_table_of_pairs(rng):
    kernel = rng.normal(size=(4, 10_000)).astype("float32")
    x, y, model = rng.normal(size=(50, 4)), np.arange(50), linear(kernel)
    tracemalloc.start()
    lip.certify(model, x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # the table alone takes 400 MB


def test_the_widest_pair_of_many_classes(rng):
    kernel = rng.normal(size=(3, 2100)).astype("float32")
    kernel[:, -1] = 3 * kernel[:, -2]
    widest = pdist(np.float64(kernel).T).max()
    risk = lip.dro.robust_risk(linear(kernel), np.ones((1, 3)), [0], [0, 1]).value
    assert widest <= risk[1] - risk[0] < widest * 1.0001


@pytest.mark.parametrize("unit", [1e-30, 1e-12, 1e12, 1e30])
@pytest.mark.parametrize("scaled_back", [False, True])
def test_radii_hold_and_stay_tight_in_any_units(unit, scaled_back, rng, tmp_path):
    kernel = rng.normal(size=(5, 4)).astype("float32")
    model = linear(kernel, keras.layers.Rescaling(1 / unit), k=unit if scaled_back else 1.0)
    x = (unit * rng.normal(size=(30, 5))).astype("float32")
    exact = exact_radii(kernel, x)
    for radii in (lip.certify(model, x).radii, *served_radii(model, x, tmp_path)):
        assert (radii <= exact).all()
        assert np.median(radii / exact) > 0.999
    for far in (1e-7, 1e7):  # data at another scale than the model's is still safe
        other = (x * far).astype("float32")
        assert (lip.certify(model, other).radii <= exact_radii(kernel, other)).all()


def test_a_frame_of_floats_and_booleans(rng):
    frame = pandas.get_dummies(pandas.DataFrame({"size": rng.random(9), "kind": list("abc") * 3}))
    model = linear(rng.normal(size=(4, 3)))
    expected = lip.certify(model, frame.astype(float).to_numpy()).radii
    np.testing.assert_array_equal(lip.certify(model, frame).radii, expected)
    with pytest.raises(ValueError, match="some are str"):
        lip.certify(model, frame.assign(kind_c="yes"))
