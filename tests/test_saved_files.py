"""Files that earlier releases saved. Add a folder for a new format; never rewrite one."""

import keras
import numpy as np
import pytest
from support import ROOT

from deel_style_lip.datasets import Encoding


@pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests" / "saved").iterdir()), ids=lambda f: f.name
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
