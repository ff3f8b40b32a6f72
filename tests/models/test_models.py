import keras
import numpy as np
import pytest
from support import ROOT, blobs, normal

import deel_style_lip as lip
from deel_style_lip import models


@pytest.mark.parametrize("family", [models.mlp, models.convnet])
@pytest.mark.parametrize(
    "shape", [(7,), (5000,), (33, 2), (3, 40), (9, 11), (3, 9, 10), (70, 70, 1), (5, 6, 7, 2)]
)
def test_a_family_takes_any_shape_and_keeps_its_radii_in_the_units_of_the_data(family, shape, rng):
    x, radii = normal(rng, 6, *shape), []
    for unit in (1, 300):
        keras.utils.set_random_seed(0)
        data = unit * (x + 2)
        model = family(shape, 3, width=4, depth=1, data=data)
        found = lip.certify(model, data)
        assert found.bound.value <= np.sqrt(3) * (1 + 1e-4)
        radii.append(found.radii / unit)
    assert radii[0].max() > 0
    np.testing.assert_allclose(*radii, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "weights"),
    [("table3", 269_322), ("table4", 162_710), ("table5", 9_038_986), ("table6", 4_330_378)],
)
def test_the_architectures_have_the_sizes_of_the_tables(name, weights):
    assert models.from_paper(name, "adv").count_params() == weights


@pytest.mark.parametrize("method", models.METHODS)
def test_each_method_learns_and_reloads(method, rng, tmp_path):
    classes = 1 if method in ("1lip", "hkr") else 3
    x, y = blobs(rng, 128, (4, 4, 1), classes=max(classes, 2))
    model = models.from_paper(
        "table3", method, input_shape=(4, 4, 1), classes=classes, learning_rate=3e-3
    )
    assert model.fit(x, y, epochs=24, verbose=0).history["accuracy"][-1] > 0.95
    assert lip.certify(model, x, y).accuracy > 0.95
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(model)
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-5)


def test_adversarial_training_takes_the_worst_loss_of_a_linear_model(rng):
    layers = [keras.Input((4,)), keras.layers.Dense(1)]
    model = models.AdversarialSequential(layers, epsilon=0.3, steps=2)
    model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
    x, y, kernel = normal(rng, 8, 4), np.arange(8.0)[:, None] % 2, model.get_weights()[0]
    leads = (2 * y - 1) * (x @ kernel)
    clean, worst = (np.logaddexp(0, r * np.linalg.norm(kernel) - leads).mean() for r in (0, 0.3))
    assert model.test_on_batch(x, y) == pytest.approx(clean, rel=1e-5)
    model.reset_metrics()
    assert model.train_on_batch(x, y) == pytest.approx(worst, rel=1e-5)


@pytest.mark.parametrize("name", ["table5", "table6"])
def test_the_large_configurations_run_a_step_on_mock_data(name, tfds, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import paper_large

    with tfds.testing.mock_data(num_examples=4, data_dir=str(tmp_path)):
        model = paper_large.trained(name, "hkr", 2, epochs=1, steps_per_epoch=1, verbose=0)
    assert int(model.optimizer.iterations) == 1
    assert np.isfinite(model.history.history["loss"]).all()
