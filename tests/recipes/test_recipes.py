import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_diabetes
from support import blobs

import deel_style_lip as lip
from deel_style_lip import recipes
from deel_style_lip.data import rows

SMALL = {"width": 16, "depth": 1, "epochs": 12, "batch_size": 32}


@pytest.mark.parametrize(
    ("shape", "epsilon", "recipe", "network", "shifted"),
    [
        ((28, 28), 1.0, "quick", "mlp", False),
        ((28, 28), 1.0, "best", "convnet", True),
        ((3, 20, 20), 8.0, "best", "mlp", True),
        ((8, 8, 8, 2), 1.0, "best", "convnet", False),
        ((200,), 0.1, "best", "mlp", False),
        ((28, 28, 1), 1.0, "paper", "table4", False),
        ((32, 32, 3), 1.0, "paper", "table5", False),
        ((200,), 1.0, "paper", "table3", False),
    ],
)
def test_the_plan_follows_the_shape_and_the_radius(shape, epsilon, recipe, network, shifted, rng):
    plan = recipes.plan(rng.normal(size=(30, *shape)), epsilon, recipe)
    assert (plan.network, plan.shifted > 0) == (network, shifted)


def test_a_rare_class_of_signals_is_learnt(rng):
    x, y = blobs(rng, 400, (64, 2), classes=2)
    kept = (y == 0) | (np.arange(400) < 16)
    plan = dataclasses.replace(recipes.plan(x, 0.5, "best"), network="convnet", rivals=(), **SMALL)
    trained = recipes.train(x[kept], 2 * y[kept] - 1, 0.5, plan)
    assert np.bincount(trained.validation.labels).tolist() == [20, 1]
    assert (trained.model.predict(x[~kept], verbose=0).argmax(axis=1) == 1).mean() > 0.95


def test_an_interrupted_run_ends_where_an_unbroken_one_does(rng, tmp_path):
    x, y = blobs(rng, 96, (16, 16))
    plan = dataclasses.replace(recipes.plan(x, 9.0, "best"), **{**SMALL, "epochs": 4})
    assert plan.shifted

    def interrupt(done, total, certificate):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recipes.train(x, y, 9.0, plan, backup_dir=tmp_path, progress=interrupt)
    with pytest.raises(ValueError, match="another run"):
        recipes.train(x, y, 8.0, plan, backup_dir=tmp_path)
    seen = []
    resumed = recipes.train(
        x, y, 9.0, plan, backup_dir=tmp_path, progress=lambda done, *_: seen.append(done)
    ).model
    assert seen == [3, 4]
    assert not any(tmp_path.iterdir())
    np.testing.assert_equal(
        resumed.get_weights(), recipes.train(x, y, 9.0, plan).model.get_weights()
    )
    np.testing.assert_array_equal(resumed(x), resumed(x))  # it does not go on shifting


def test_the_papers_recipe(rng):
    x, y = blobs(rng, 128)
    trained = recipes.train(x, np.eye(3)[y], 0.5, "paper")
    assert trained.model.loss.name == "MulticlassHKR"
    assert trained.validation.certified_accuracy(0.5) > 0.8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": [1] * 6}, "two classes"),
        ({"y": list("ababab")}, "must be numbers"),
        ({"y": [0, 1, 2, 0, 1, -3]}, "class numbers"),
        ({"y": [0, 1, 0, 1, 0, 10**9]}, "At most 10000"),
        ({"y": [0, 1]}, "one label for each"),
        ({"x": np.ones((6, 2))}, "are equal"),
        ({"x": np.full((6, 2), np.nan)}, "NaN"),
        ({"epsilon": -1}, "`epsilon`"),
        ({"recipe": "fast"}, "`recipe`"),
        ({"validation_data": (np.ones((2, 5)), [0, 1])}, "shape"),
    ],
)
def test_what_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        recipes.train(**{"x": np.eye(6)[:, :2], "y": [0, 1] * 3, "epsilon": 0.1, **changes})


def small(x, y=None, epsilon=0.5, **options):
    plan = recipes.Plan("mlp", learning_rate=0.01, **SMALL)
    return recipes.train(x, y, epsilon, plan, **options)


def test_a_dataset_trains_the_model_that_its_arrays_do(rng, tmp_path, monkeypatch):
    x, y = blobs(rng, 200, (5, 3))
    x = (20 * x + 128).clip(0, 255).astype("uint8")
    expected = small(x.astype("float32"), y, 10.0)
    monkeypatch.setattr(rows, "_MOST_BYTES_IN_MEMORY", 1000)
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(48)
    for given in ([x, y], [data], [data.as_numpy_iterator()]):
        found = small(*given, epsilon=10.0, backup_dir=tmp_path / "new")
        np.testing.assert_equal(found.model.get_weights(), expected.model.get_weights())
        assert found.model.metadata == expected.model.metadata
    assert len(small(data, epochs=1, validation_data=data.take(2)).validation.radii) == 96
    assert lip.audit(expected.model, data, attacked=0).data["confidence"] is None
    for bad, message in [
        (data.repeat(), "never ends"),
        (data.map(lambda x, y: x), "needs labels"),
        (data.unbatch(), "must be batched"),
        (data.take(0), "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            small(bad)


def test_the_weights_of_a_dataset_count(rng):
    x, y = blobs(rng, 300, classes=2)
    lies = np.arange(300) % 3 > 0
    trained = small(iter([(x, np.where(lies, 1 - y, y), 1.0 - lies)]))
    assert lip.certify(trained.model, x, y).accuracy > 0.95


@pytest.mark.parametrize("network", ["mlp", "table3"])
def test_any_units_give_the_same_certificates(network, rng, tmp_path):
    x, y = blobs(rng, 200)
    plan, found = recipes.Plan(network, learning_rate=0.01, **{**SMALL, "epochs": 40}), []
    for unit in (1, 1e-9, 1e-30, 1e30):
        recipes.train(x * unit, y, 0.5 * unit, plan).model.save(tmp_path / "model.keras")
        model = lip.load_model(tmp_path / "model.keras")
        found.append(lip.certify(model, x * unit, y))
        assert found[-1].certified_accuracy(0.5 * unit) > 0.95
        assert 0.8 < found[-1].median_radius / unit / found[0].median_radius < 1.25
        lip.export_saved_model(model, tmp_path / "served", overwrite=True)
        served = tf.saved_model.load(tmp_path / "served").serve(x * unit)
        np.testing.assert_allclose(served["radius"], found[-1].radii, atol=1e-3 * unit)
    with pytest.raises(ValueError, match="limits of float32"):
        recipes.train(x * 1e-36, y, None, plan)


def test_an_offset_that_float32_cannot_afford_is_named(rng):
    x, y = blobs(rng, 60)
    with pytest.warns(UserWarning, match="float32.*Subtract"):
        small(x + 101325, y, epochs=1)


def test_a_continuous_target_is_no_set_of_classes():
    x, y = load_diabetes(return_X_y=True)
    for target in (y, y / 7):
        with pytest.raises(ValueError, match="regression"):
            recipes.train(x, target)
    assert small(x, y, classes=347, epochs=1).model.output_shape == (None, 347)


def test_large_samples_come_in_smaller_batches(rng):
    assert recipes.plan(rng.random((4, 224, 224, 3)), 1.0).batch_size == 55
