"""Files that earlier releases saved. Add a folder for a new format; never rewrite one."""

import keras
import numpy as np
import pytest
from support import ROOT

from deel_style_lip.datasets import Encoding

SAVED = ROOT / "tests" / "saved"


@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in SAVED.glob("*/model.keras")), ids=lambda f: f.name
)
def test_they_open_whole(folder):
    expected, model = (
        np.load(folder / "expected.npz"),
        keras.models.load_model(folder / "model.keras"),
    )
    clone = type(model).from_config(model.get_config())
    clone.load_weights(folder / "model.weights.h5")
    np.testing.assert_allclose(model(expected["x"]), expected["logits"], atol=1e-5)
    np.testing.assert_allclose(clone(expected["x"]), expected["logits"], atol=1e-5)
    scores = model.evaluate(expected["x"], expected["y"], verbose=0)
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-5)
    assert Encoding.from_metadata(model.metadata) == Encoding(
        ("a", "b", "c"), 255, "pixels up to 255"
    )


def test_a_robust_model_goes_on_training():
    expected = np.load(SAVED / "0.3" / "expected.npz")
    robust = keras.models.load_model(SAVED / "0.3" / "robust.keras")
    np.testing.assert_allclose(robust(expected["x"]), expected["outputs"], atol=1e-5)
    robust.train_on_batch(expected["x"], expected["y"])
    np.testing.assert_allclose(robust(expected["x"]), expected["after_a_step"], atol=1e-5)
