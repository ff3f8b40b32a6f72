"""Each task goes the whole way: recipe, certificate, verifier, attack, report and served files."""

import dataclasses
import json

import numpy as np
import pytest
import runtimes
import tables
from sklearn.datasets import load_breast_cancer
from support import normal

import deel_style_lip as lip
from deel_style_lip import recipes

TARGETS = {"classes": "fault", "labels": ["hot", "tight"], "regression": "wear"}


@pytest.fixture(scope="module", params=TARGETS)
def table_model(request, tmp_path_factory):
    target, path = TARGETS[request.param], tmp_path_factory.mktemp("table") / "model.keras"
    trained = recipes.train(tables.for_target(target), target, tolerance={"heat": 0.25}, epochs=25)
    trained.model.save(path)
    return request.param, lip.load_model(path), tables.for_target(target, count=80, seed=1)


def test_a_model_knows_its_table(table_model):
    task, model, frame = table_model
    found = lip.certify(model, frame.iloc[:, ::-1])
    assert found.task == task
    np.testing.assert_allclose(found.tolerance, [0.25, 0, 200, 0, 0], rtol=0.15)
    outputs = model.predict(frame.iloc[:, ::-1], verbose=0)
    if task == "regression":
        assert found.r2 > found.certified_r2(1) > 0.85
        np.testing.assert_allclose(found.predictions, outputs, rtol=1e-5)
    else:
        assert found.accuracy >= found.certified_accuracy(1) > 0.8
        np.testing.assert_array_equal(
            found.predictions, outputs > 0 if task == "labels" else outputs.argmax(1)
        )
        assert abs(found.confidences.mean() - found.accuracy) < 0.12
    again = lip.certify(model, frame.drop(columns=TARGETS[task]), frame[TARGETS[task]])
    assert repr(again) == repr(found)


def test_the_verifier_lies_between_the_certificate_and_the_attack(table_model, tmp_path):
    task, model, frame = table_model
    if task == "regression":
        found = lip.verify(model, frame[:3], epsilon=3, norm="linf")
        (lower, upper), (least, most) = found.interval, found.reached
        assert ((lower <= least) & (least < most) & (most <= upper)).all()
        assert (
            found.attacked_error() <= found.verified_error() < found.certificate.certified_error(3)
        )
        return
    found = lip.verify(model, frame[:12], epsilon=5, norm="linf", proof_dir=tmp_path)
    assert found.proven.any() and found.refuted.any() and found.undecided.mean() < 0.1
    checked = lip.check_proofs(model, frame[:12], tmp_path, norm="linf")
    np.testing.assert_allclose(checked, found.radii)
    for row, *label in np.argwhere(found.refuted):
        example = found.examples[(row, *label)]
        (outputs,) = model(example[None]).numpy()
        assert (outputs[label[0]] > 0 if label else outputs.argmax()) != found.predictions[
            (row, *label)
        ]
        move = np.abs(example - lip.Schema.of_model(model).encode(frame)[row])
        assert (move <= 5 * found.certificate.tolerance).all()


def test_the_report_names_the_columns(table_model):
    task, model, frame = table_model
    need = {"classes": "leak=0.5@1", "labels": "hot=0.5@1", "regression": "error=30@1"}[task]
    report = lip.audit(model, frame, require=need, attacked=3)
    page = report.html()
    assert report.passed and "pressure" in page and "±0.25" in page and "north" in page
    assert ('id="confusion"' in page) == (task != "regression")
    assert json.loads(json.dumps(report.data, allow_nan=False)) == report.data


@pytest.mark.parametrize("kind", runtimes.FORMATS)
def test_a_served_file_takes_the_columns(table_model, kind, tmp_path):
    task, model, frame = table_model
    rows = np.stack([frame.heat, frame.pressure, frame.line == "south"], axis=1, dtype="float32")
    assert np.isnan(rows).any()
    serve, expected = runtimes.served(kind, model, tmp_path / "served"), lip.certify(model, frame)
    found, unknown = (
        serve(rows),
        serve(np.float32([[70, 1e5, 2], [70, 1e5, 0.5], [np.inf, 1e5, 0]])),
    )
    if task == "regression":
        np.testing.assert_allclose(
            [found["lower"], found["upper"]], expected.interval(1), rtol=1e-5
        )
        assert (unknown["lower"] < -1e38).all() and (unknown["upper"] > 1e38).all()
    else:
        np.testing.assert_allclose(found["radius"], expected.radii, atol=1e-3)
        np.testing.assert_array_equal(found["prediction"], expected.predictions)
        assert not unknown["radius"].any()
        assert found["probabilities"].shape == (80, 2)


def test_an_array_in_mixed_units_gets_the_tolerances_of_a_table(capsys):
    x, y = load_breast_cancer(return_X_y=True)
    trained = recipes.train(x, y, epochs=20)
    assert "Radii count in tolerances" in capsys.readouterr().out
    np.testing.assert_allclose(trained.validation.tolerance, x.std(axis=0) / 10, rtol=0.05)
    assert trained.validation.certified_accuracy(1) > 0.9


def test_a_regression_of_any_shape(rng):
    x = normal(rng, 200, 3)
    y = (x[:, :2, None] * [1e4, 1e-3] + [5e4, 0]).reshape(200, 2, 2)
    plan = dataclasses.replace(recipes.plan(x, 0.1, task="regression"), constant=0.3, epochs=40)
    found = recipes.train(x, y, 0.1, plan, task="regression").validation
    assert found.interval(0.1)[0].shape == (20, 2, 2) and found.certified_r2(0.1) > 0.85


def test_a_verifiable_table_in_mixed_units():
    trained = recipes.train(tables.for_target("fault"), "fault", recipe="verified", epochs=60)
    assert trained.verification.verified_accuracy > 0.8


def squares(rng, count):
    """A bright square on noise. The top row is unmarked."""
    y = np.zeros((count, 10, 10), int)
    for mask, (i, j) in zip(y, rng.integers(1, 6, (count, 2)), strict=True):
        mask[i : i + 4, j : j + 4] = 1
    x = y + 0.25 * normal(rng, count, 10, 10)
    y[:, 0] = 255
    return x.astype("float32"), y


def test_pixels(rng, tmp_path):
    (x, y), (new, truth) = squares(rng, 300), squares(rng, 10)
    plan = dataclasses.replace(
        recipes.plan(x, 1.0, task="pixels"), filters=8, epochs=25, batch_size=32
    )
    model = recipes.train(x, y, 1.0, plan, task="pixels", ignore_class=255).model
    found, attacked = lip.certify(model, new, truth), lip.attacks.attack(model, new, truth)
    assert found.radii.shape == truth.shape and found.accuracy > 0.95
    assert found.certified_accuracy(1, shared=False) + 0.2 < found.certified_accuracy(1)
    assert found.certified_accuracy(1) <= attacked.attacked_accuracy < found.accuracy
    verified = lip.verify(model, new[:1], truth[:1], 0.15, effort=0.3)
    assert verified.examples.shape == (1, 10, 10, 1)[: verified.examples.ndim]
    assert verified.verified_accuracy >= verified.certificate.certified_accuracy(0.15, shared=False)
    assert "By separate radii" in lip.audit(model, new, truth, epsilons=1, attacked=2).html()
    for kind in runtimes.FORMATS:
        served = runtimes.served(kind, model, tmp_path / kind)(new)
        np.testing.assert_allclose(served["radius"], found.radii, atol=1e-4)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("pressure", {}, "may be a quantity or classes"),
        ("faults", {}, "no column named 'faults'"),
        ("fault", {"tolerance": {"line": 1}}, "'line' holds categories"),
        ("fault", {"tolerance": {"haet": 1}}, "names the column 'haet'"),
        ("wear", {"recipe": "verified"}, "is for classes"),
        ("fault", {"task": "regression"}, "must hold numbers"),
        (None, {}, "needs a target"),
    ],
)
def test_mistakes_with_a_table_are_named(target, options, message):
    with pytest.raises(ValueError, match=message):
        recipes.train(tables.plant(), target, **options)


def test_a_target_that_is_still_in_the_frame_is_not_learned_from():
    frame = tables.for_target("fault")
    model = recipes.train(frame, frame["fault"], epochs=1).model
    assert [column.name for column in lip.Schema.of_model(model).columns] == [
        "heat",
        "pressure",
        "line",
    ]


def test_sequences_of_unequal_length_and_a_choice_of_network(rng, tmp_path):
    def drawn(count):
        y = rng.integers(2, size=count)
        return [5 + label + 0.3 * normal(rng, rng.integers(6, 12), 2) for label in y], y

    (x, y), (new, truth) = drawn(120), drawn(20)
    assert recipes.plan(normal(rng, 9, 11, 2), 0.5).rivals == ("convnet", "rnn")
    trained = recipes.train(x, y, 0.5, epochs=12)
    assert trained.plan.network in ("mlp", "convnet", "rnn") and not trained.plan.rivals
    found = lip.certify(trained.model, new, truth)
    assert found.certified_accuracy(0.5) > 0.85
    np.testing.assert_array_equal(
        trained.model.predict(new, verbose=0).argmax(1), found.predictions
    )
    with pytest.raises(ValueError, match="up to 11 steps"):
        lip.certify(trained.model, [normal(rng, 12, 2)])
    recurrent = recipes.train(
        x, y, 0.5, dataclasses.replace(trained.plan, network="rnn", width=8, epochs=1)
    )
    assert lip.export_step(recurrent.model, tmp_path / "step")["state_size"] == 8
