"""Files that earlier releases saved. Add a folder for a new format; never rewrite one."""

import zipfile

import keras
import numpy as np
import pandas as pd
import pytest
from support import ROOT

import deel_style_lip as lip
from deel_style_lip.data import Encoding
from deel_style_lip.data.record import TrainingData
from deel_style_lip_cli.main import main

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


def test_every_layer_gives_what_it_gave():
    expected = np.load(SAVED / "0.4" / "expected.npz")
    model = lip.load_model(SAVED / "0.4" / "layers.keras")
    features = keras.Model(model.input, model.layers[-2].output)(expected["x"])
    np.testing.assert_allclose(features, expected["features"], atol=1e-5)
    np.testing.assert_allclose(model(expected["x"]), expected["logits"], atol=1e-5)


def test_every_loss_and_metric_gives_what_it_gave_and_trains_on():
    expected = np.load(SAVED / "0.4" / "expected.npz")
    model = lip.load_model(SAVED / "0.4" / "losses.keras")
    x, targets = expected["x"], [expected["y"]] * len(model.outputs)
    scores = dict(zip(expected["score_names"], expected["scores"], strict=True))
    found = model.evaluate(x, targets, verbose=0, return_dict=True)
    assert found == pytest.approx(scores, abs=1e-5)
    model.train_on_batch(x, targets)
    np.testing.assert_allclose(model(x), expected["after_a_step"], atol=1e-5)


def test_adversarial_training_goes_on_with_its_attack():
    expected = np.load(SAVED / "0.4" / "expected.npz")
    model = lip.load_model(SAVED / "0.4" / "adversarial.keras")
    loss = model.train_on_batch(expected["x"], expected["y"])
    assert loss == pytest.approx(expected["adversarial_loss"], abs=1e-5)


def test_the_samples_hold_every_class_that_can_be_saved():
    configs = "".join(
        zipfile.Path(file, "config.json").read_text() for file in SAVED.glob("*/*.keras")
    )
    ours = [name for name in keras.saving.get_custom_objects() if name.startswith("deel_style_lip")]
    assert len(ours) > 80
    assert [name for name in ours if f'"{name}"' not in configs] == []


def test_a_model_from_the_command_knows_its_data_and_its_scale(capsys):
    certify = ["certify", str(SAVED / "0.5" / "trained.keras"), "--data", "digits"]
    assert main([*certify, "--split", "train", "--require", "0.5@0.01"]) == 0
    assert "This is the training data" in capsys.readouterr().out
    record = TrainingData.from_metadata(lip.load_model(certify[1]).metadata)
    assert (record.low, record.high, round(record.magnitude, 1)) == (0, 1, 0.3)


def test_a_model_of_a_table_knows_its_columns_and_tolerances():
    folder, frame = SAVED / "0.5", pd.read_csv(SAVED / "0.5" / "table.csv")
    found = lip.certify(lip.load_model(folder / "table.keras"), frame)
    np.testing.assert_allclose(found.radii, frame["radius"], rtol=1e-3, atol=1e-2)
    np.testing.assert_allclose(found.confidences, frame["probability"], atol=1e-4)
    assert (found.names, found.norm, found.tolerance[0]) == (["leak", "none"], "linf", 0.25)
    assert "One of <bdi>north, south" in lip.Report.load(folder / "table-report.json").html()


def test_recurrent_models_give_what_they_gave():
    expected = np.load(SAVED / "0.5" / "recurrent.npz")
    model = lip.load_model(SAVED / "0.5" / "recurrent.keras")
    np.testing.assert_allclose(model(expected["x"]), expected["outputs"], atol=1e-5)
    padded = lip.load_model(SAVED / "0.5" / "padded.keras")
    found = padded.predict([expected["x"][0, :2], expected["x"][1]], verbose=0)
    np.testing.assert_allclose(found, expected["of_unequal"], atol=1e-5)
