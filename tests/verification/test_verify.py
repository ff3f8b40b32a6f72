import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits
from support import ON_JAX, ROOT, blobs, cnn, functional, mlp, normal, python

import deel_style_lip as lip
from deel_style_lip.verification import batches, verifying
from deel_style_lip_cli.main import main

SAVED = ROOT / "tests" / "saved" / "0.5"


@pytest.fixture(scope="module")
def ordinary():
    """A plain ReLU network on the digits, and some that it has not seen."""
    keras.utils.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    x, hidden = np.float32(x / 16), [layers.Dense(48, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(x[:1500], y[:1500], epochs=15, verbose=0)
    return model, x[1500:1540], y[1500:1540]


def assert_examples_hold(model, x, found, order=2):
    seen = model.predict(found.examples, batch_size=7, verbose=0)
    seen = seen.argmax(axis=1) if seen.shape[1] > 1 else seen[:, 0] > 0
    fooled = np.isfinite(found.distances)
    np.testing.assert_array_equal(seen != found.predictions, fooled)
    moves = np.float64(found.examples).reshape(len(x), -1) - x.reshape(len(x), -1)
    np.testing.assert_allclose(
        np.linalg.norm(moves, order, axis=1)[fooled], found.distances[fooled]
    )


@pytest.mark.parametrize("limits", [None, (0, 1)])
def test_an_ordinary_network_is_nearly_decided_and_foolbox_breaks_no_proof(ordinary, limits):
    model, x, y = ordinary
    found = lip.verify(model, x, y, 0.35, input_range=limits)
    assert found.certificate.certified_accuracy(0.35) < 0.2
    assert 0.4 < found.accuracy_ceiling - 0.06 < found.verified_accuracy <= found.accuracy_ceiling
    assert found.refuted.any() and not (found.proven & found.refuted).any()
    assert (found.radii >= lip.certify(model, x).radii * (1 - 1e-5)).all()
    assert_examples_hold(model, x, found)
    assert limits is None or 0 <= found.examples.min() <= found.examples.max() <= 1
    assert (lip.attacks.attack(model, x, bounds=limits).distances >= found.radii).all()


@pytest.mark.parametrize(("norm", "order", "share"), [("l2", 2, 0.9), ("linf", np.inf, 0.85)])
def test_without_epsilon_the_radius_is_close_to_the_attack(ordinary, norm, order, share):
    model, x, _ = ordinary
    found = lip.verify(model, x[:6], norm=norm)
    assert np.median(found.radii / found.distances) > share
    assert (found.radii > found.certificate.radii).all()
    assert_examples_hold(model, x[:6], found, order)
    assert found.at(0).proven.all() and "median radius" in repr(found)
    with pytest.raises(ValueError, match="epsilon"):
        _ = found.proven


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("unit", [1.0, 1e-20, 1e20])
def test_a_linear_model_in_any_units_gets_its_exact_distance(norm, unit, rng):
    stack = [layers.Rescaling(1 / unit), layers.Dense(5), layers.Dense(1)]
    model = lip.Sequential([keras.Input((4,)), *stack], k_coef_lip=unit)
    x, weights = (
        normal(rng, 5, 4) * np.float32(unit),
        np.float64(stack[1].kernel) @ stack[2].kernel.numpy(),
    )
    exact = np.abs(x @ weights)[:, 0] / np.linalg.norm(weights[:, 0], 1 if norm == "linf" else 2)
    found = lip.verify(model, x, norm=norm)
    assert (0.97 * exact < found.radii).all() and (found.radii <= exact).all()
    assert (exact <= found.distances).all() and (found.distances < 1.02 * exact).all()


def test_our_own_layers_and_a_free_size(rng):
    model, x = cnn(), normal(rng, 3, 8, 8, 2)
    found = lip.verify(model, x, effort=0.3)
    assert (lip.attacks.attack(model, x).distances >= found.radii).all()
    free = functional(
        lambda x: layers.GlobalMaxPooling1D()(layers.Conv1D(2, 2, activation="tanh")(x)), (None, 1)
    )
    x = normal(rng, 3, 9, 1)
    found = lip.verify(free, x, effort=0.5)
    assert (found.radii > 1.05 * found.certificate.radii).any()
    assert_examples_hold(free, x, found)


def test_a_stream_several_radii_a_budget_and_progress(ordinary, monkeypatch, capsys):
    model, x, y = ordinary
    monkeypatch.setattr(batches, "_ROWS_PER_PART", 16)
    monkeypatch.setattr(verifying, "_SECONDS_BETWEEN_LINES", 0)
    found = lip.verify(
        model, tf.data.Dataset.from_tensor_slices((x, y)).batch(7), epsilon=[0.15, 0.4]
    )
    assert "40 inputs done" in capsys.readouterr().out
    assert found.at(0.15).verified_accuracy > found.at(0.4).verified_accuracy > 0.3
    assert np.isfinite(found.distances).all()
    assert_examples_hold(model, x, found)
    hurried = lip.verify(model, x, y, 0.4, seconds=0, verbose=False)
    np.testing.assert_array_equal(hurried.radii, hurried.certificate.radii)
    assert capsys.readouterr().out == ""


def test_saved_proofs_are_checked_alone_and_a_corrupted_one_is_rejected(
    ordinary, tmp_path, monkeypatch
):
    model, x, _ = ordinary
    found = lip.verify(model, x[:4], epsilon=0.3, input_range=(0, 1), proof_dir=tmp_path / "all")
    with pytest.raises(FileExistsError, match="not empty"):
        lip.verify(model, x, proof_dir=tmp_path / "all")
    monkeypatch.delattr(verifying, "Prover")
    radii = lip.check_proofs(model, x[:4], tmp_path / "all", input_range=(0, 1))
    np.testing.assert_array_equal(radii, found.radii)
    file = sorted((tmp_path / "all").iterdir())[0]
    good = dict(np.load(file))
    (tmp_path / "one").mkdir()
    for key, change in [
        ("q0", lambda v: v * 0.8),
        ("p1", lambda v: v * 1.5),
        ("p0", lambda v: -v),
        ("mu0", lambda v: -v),
        ("g0", lambda v: v + 1e30),
        ("m1", lambda v: v * np.nan),
        ("q1", lambda v: v[1:]),
        ("radius", lambda v: 30 * v),
        ("reference", lambda v: v + 1),
    ]:
        np.savez(tmp_path / "one" / file.name, **{**good, key: change(good[key])})
        with pytest.raises(ValueError, match="does not prove"):
            lip.check_proofs(model, x[:4], tmp_path / "one", input_range=(0, 1))
    with pytest.raises(ValueError, match="does not prove"):
        lip.check_proofs(model, x[4:8], tmp_path / "all", input_range=(0, 1))
    file.write_bytes(file.read_bytes()[:99])
    with pytest.raises(ValueError, match="damaged"):
        lip.check_proofs(model, x[:4], tmp_path / "all", input_range=(0, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": -1}, "`epsilon`"),
        ({"epsilon": []}, "`epsilon`"),
        ({"norm": "l1"}, "`norm`"),
        ({"input_range": (1, 0)}, "rising"),
        ({"input_range": (0, 0.5)}, "outside"),
        ({"effort": 0}, "`effort`"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        lip.verify(mlp(), np.ones((1, 6)), **options)


def test_the_command_gates_on_it_and_the_report_draws_its_band(ordinary, tmp_path, capsys):
    model, x, y = ordinary
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    gate = f"certify {tmp_path}/model.keras --data {tmp_path}/data.npz --require 0.5@0.3".split()
    assert main(gate) == 3
    assert main([*gate, "--input-range", "0", "1"]) == 1
    outputs = f"--report {tmp_path}/out.html --plot {tmp_path}/out.png --attacked 0".split()
    assert main([*gate, "--verify", "--input-range", "0", "1", *outputs]) == 0
    assert "Met: 50% verified at radius 0.3" in capsys.readouterr().out
    data = json.loads((tmp_path / "out.json").read_text())
    low, middle, high = (
        np.array(data["curve"][key]["value"]) for key in ("certified", "verified", "not_refuted")
    )
    assert (low <= middle).all() and (middle <= high).all() and (middle - low).max() > 0.3
    assert data["requirements"][0]["measured"] == data["table"]["verified"]["value"][0]
    assert "from 0.0 to 1.0" in (tmp_path / "out.html").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="other data"):
        lip.audit(model, x[::-1], y, verification=lip.verify(model, x, y, 0.1, seconds=0))


def test_fine_tuning_makes_an_ordinary_network_verifiable(ordinary):
    trained, x_test, y_test = ordinary
    model = keras.models.clone_model(trained)
    model.set_weights(trained.get_weights())
    x, y = load_digits(return_X_y=True)
    trainer = lip.VerifiableModel(model, 0.7, input_range=(0, 1))
    trainer.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    trainer.fit(x[:1500] / 16, y[:1500], epochs=15, verbose=0)
    before, after = (lip.verify(m, x_test, y_test, 0.6).verified_accuracy for m in (trained, model))
    assert after > before + 0.2


@pytest.mark.parametrize(("outputs", "norm"), [(1, "l2"), (3, "l2"), (3, "linf")])
def test_the_training_loss_of_a_linear_model(outputs, norm, rng):
    """The attack on one output is exact. That on three is made too short to count."""
    model = functional(layers.Dense(outputs, "sigmoid" if outputs == 1 else None), (4,))
    x, y, w = normal(rng, 8, 4), np.arange(8) % max(outputs, 2), np.float64(model.layers[-1].kernel)
    epsilon = 0.5 if outputs == 1 else 1e-6
    trainer = lip.VerifiableModel(model, epsilon, 0.2 / epsilon, norm=norm)
    logits = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    trainer.compile(keras.optimizers.SGD(0.0), "binary_crossentropy" if outputs == 1 else logits)
    w = np.c_[0 * w, w] if outputs == 1 else w
    added = (0.2 * (4**0.25 if norm == "linf" else 1) + epsilon) * np.linalg.norm(
        w.T[y, None] - w.T, axis=-1
    )
    assert trainer.train_on_batch(x, y) == pytest.approx(float(logits(y, x @ w + added)), rel=1e-4)
    assert trainer.test_on_batch(x, y) < float(logits(y, x @ w + added))
    with pytest.raises(ValueError, match="cross-entropy"):
        trainer.compile("sgd", "mae")


def test_the_verified_recipe_on_images_resumes_and_verifies(rng, tmp_path):
    x, y = blobs(rng, 120, (16, 16))

    def interrupt(done, *_):
        if done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lip.recipes.train(x, y, 2.0, "verified", epochs=12, backup_dir=tmp_path, progress=interrupt)
    trained, unbroken = (
        lip.recipes.train(x, y, 2.0, "verified", epochs=12, backup_dir=tmp_path) for _ in "ab"
    )
    np.testing.assert_equal(trained.model.get_weights(), unbroken.model.get_weights())
    assert trained.plan.stages == 1 and trained.verification.verified_accuracy > 0.9


def test_saved_trainers_proofs_and_reports_open_whole(tmp_path):
    expected, trainer = (
        np.load(SAVED / "verifiable.npz"),
        lip.load_model(SAVED / "verifiable.keras"),
    )
    x, y = expected["x"], expected["y"]
    radii = lip.check_proofs(trainer.model, x, shutil.copytree(SAVED / "proofs", tmp_path / "p"))
    np.testing.assert_allclose(radii, expected["radii"], rtol=1e-4)
    assert "Not refuted" in lip.Report.load(SAVED / "report.json").html()
    assert trainer.train_on_batch(x, y) == pytest.approx(expected["loss"], rel=1e-4)


def test_on_jax():
    program = """
import keras, numpy as np, deel_style_lip as lip
trainer, saved = lip.load_model("verifiable.keras"), np.load("verifiable.npz")
found = lip.verify(trainer.model, saved["x"], saved["y"], float(saved["epsilon"]))
np.testing.assert_allclose(found.radii, saved["radii"], rtol=1e-4)
print(abs(trainer.train_on_batch(saved["x"], saved["y"]) / saved["loss"] - 1) < 1e-4)
"""
    assert python("-c", program, cwd=SAVED, **ON_JAX).stdout.split()[-1] == "True"


@pytest.mark.parametrize("floatx", ["float32", "float64"])
def test_a_float64_model_is_verified_as_far_as_its_float32_twin(floatx, ordinary):
    model, x, y = ordinary
    expected = lip.verify(model, x[:10], y[:10], 0.3).proven
    keras.config.set_floatx(floatx)
    stack = [layers.Dense(old.units, old.activation, dtype="float64") for old in model.layers]
    wide = keras.Sequential([keras.Input((64,), dtype="float64"), *stack])
    wide.set_weights(model.get_weights())
    np.testing.assert_array_equal(lip.verify(wide, x[:10], y[:10], 0.3).proven, expected)


def test_a_float64_padding_is_not_rounded():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")

    def body(x):
        padded = keras.ops.pad(x, [(0, 0), (0, 1)], constant_values=2.0**20 + 0.06)
        hidden = layers.Dense(1, "relu", True, "ones", keras.initializers.Constant(-(2.0**20)))
        return 0.01 - hidden(padded)

    found = lip.verify(functional(body, (1,)), [[-0.075]], epsilon=[0.02, 0.05])
    assert 0.02 < found.radii[0] <= 0.025


def test_a_layer_without_a_gradient_is_not_attacked(rng):
    resized = layers.Resizing(2, 2, "area")
    model = functional(lambda x: layers.Dense(2)(layers.Flatten()(resized(x))), (4, 4, 1))
    assert not lip.verify(model, normal(rng, 2, 4, 4, 1), epsilon=9.0, effort=0.1).refuted.any()
