"""Metrics with a threshold, under a loss of ours, against scikit-learn."""

import keras
import numpy as np
import pytest
from keras import layers, metrics
from sklearn import metrics as oracle
from support import ROOT

import deel_style_lip as lip
from deel_style_lip.losses import HKR, MulticlassHKR, RadiusLoss

Z = np.array([0.1, 0.3, 0.2, -0.15, -0.1, -0.3, 0.05, -0.2], "float32")[:, None]
Y = np.array([1, 1, 1, 1, 0, 0, 0, 0])


def identity(width=1):
    inputs = keras.Input((width,))
    return lip.Model(inputs, layers.Identity(name="out")(inputs))


def scores(model, *data, **options):
    return model.evaluate(*data, return_dict=True, verbose=0, **options)


@pytest.mark.parametrize(
    "loss", [HKR, HKR(), [HKR()], (HKR(),), {"out": HKR()}, {"out": RadiusLoss(0.1)}]
)
def test_any_spelling_of_the_loss(loss):
    model = identity()
    model.compile(loss=loss, metrics={"out": ["Accuracy", "Recall", "AUC"]}, run_eagerly=True)
    found = scores(model, Z, 2 * Y - 1)
    assert (found["Accuracy"], found["Recall"]) == (0.75, 0.75)
    assert found["AUC"] == pytest.approx(oracle.roc_auc_score(Y, Z))


@pytest.mark.parametrize("unit", [1e-12, 1e-3, 1, 1e6])
def test_a_perfect_model_scores_one_in_any_units(unit):
    model, names = identity(), ["acc", "binary_accuracy", "Recall", "Precision", "AUC", "F1Score"]
    objects = [
        metrics.AUC(curve="PR", name="pr"),
        metrics.BinaryIoU(),
        metrics.BinaryAccuracy(name="object"),
        metrics.FBetaScore(beta=2.0, threshold=0.5),
        metrics.PrecisionAtRecall(0.9),
        metrics.RecallAtPrecision(0.9),
        metrics.SensitivityAtSpecificity(0.9),
        metrics.SpecificityAtSensitivity(0.9),
    ]
    model.compile(loss=HKR(), metrics=[*names, *objects, metrics.Recall], run_eagerly=True)
    found = scores(model, unit * Z, np.sign(Z))
    del found["loss"]
    assert len(found) == 15
    assert {k: float(np.squeeze(v)) for k, v in found.items()} == pytest.approx(
        dict.fromkeys(found, 1)
    )


def test_weighted_metrics_and_counts_also_after_loading(tmp_path):
    model, weights, decided = identity(), np.arange(1.0, 9), Z[:, 0] > 0
    model.compile(
        "sgd",
        {"out": HKR()},
        metrics=["TruePositives", "FalsePositives", "TrueNegatives", "FalseNegatives"],
        weighted_metrics=["accuracy", metrics.Precision(name="precision"), "Recall"],
    )
    scores(model, Z, Y)
    model.save(tmp_path / "m.keras")
    counts = oracle.confusion_matrix(Y, decided).ravel()
    names = ["TrueNegatives", "FalsePositives", "FalseNegatives", "TruePositives"]
    expected = {
        **dict(zip(names, counts, strict=True)),
        "accuracy": oracle.accuracy_score(Y, decided, sample_weight=weights),
        "precision": oracle.precision_score(Y, decided, sample_weight=weights),
        "Recall": oracle.recall_score(Y, decided, sample_weight=weights),
    }
    for same in (model, lip.load_model(tmp_path / "m.keras"), keras.models.clone_model(model)):
        found = scores(same, Z, 2 * Y - 1, sample_weight=weights, batch_size=3)
        assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("as_dict", [False, True])
def test_each_output_goes_by_its_own_loss(as_dict):
    inputs = keras.Input((1,))
    outputs = {
        "z": layers.Identity(name="z")(inputs),
        "p": layers.Rescaling(1, 0.5, name="p")(inputs),
    }
    model = lip.Model(inputs, outputs if as_dict else list(outputs.values()))
    model.compile(
        loss={"p": "binary_crossentropy", "z": HKR()},
        metrics={name: ["accuracy", "Recall"] for name in outputs},
    )
    found = scores(model, Z, dict.fromkeys(outputs, Y) if as_dict else [Y, Y])
    assert [found[f"{o}_{m}"] for o in outputs for m in ("accuracy", "Recall")] == [0.75] * 4


def test_a_threshold_is_a_probability_unless_the_metric_is_set_up_for_logits():
    model = identity()
    given = [
        metrics.Recall(0.56, name="probability"),  # the sigmoid of 0.24
        metrics.Recall(0, name="zero"),
        metrics.BinaryAccuracy("negative", threshold=-0.17),
        metrics.AUC(from_logits=True, name="auc"),
    ]
    model.compile(loss=HKR(), metrics=given)
    found = scores(model, Z, 2 * Y - 1)
    assert [found[metric.name] for metric in given] == pytest.approx([0.25, 0.75, 0.75, 14 / 16])


def test_under_a_multiclass_loss_the_largest_output_is_the_prediction(rng):
    model, z, y = identity(3), 5 + rng.normal(size=(40, 3)) / 100, np.arange(40) % 3
    given = ["accuracy", metrics.Recall(class_id=1, name="r"), metrics.F1Score("macro", name="f")]
    model.compile(loss=[MulticlassHKR()], metrics=given)
    found, decided = scores(model, z, y), z.argmax(axis=1)
    assert found["accuracy"] == pytest.approx(oracle.accuracy_score(y, decided))
    assert found["r"] == pytest.approx(oracle.recall_score(y, decided, average=None)[1])
    assert found["f"] == pytest.approx(oracle.f1_score(y, decided, average="macro"))


def test_a_metric_between_two_kinds_of_loss_is_refused():
    with pytest.raises(ValueError, match="not clear which one the metric 'Recall'"):
        identity().compile(loss=[HKR(), "binary_crossentropy"], metrics=["Recall"])


def test_labels_are_checked_before_fit_for_any_spelling_of_the_loss():
    model = identity()
    model.compile(loss={"out": HKR()})
    with pytest.raises(ValueError, match="received the values 0, 2"):
        model.fit(Z, 2 * Y, verbose=0)


def test_a_saved_sample_scores_what_it_scored():
    found = scores(lip.load_model(ROOT / "tests" / "saved" / "0.5" / "thresholds.keras"), Z, Y)
    assert (found["Recall"], found["AUC"]) == (0.75, 14 / 16)
