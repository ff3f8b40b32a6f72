import keras
import numpy as np
import pytest
from support import blobs, mlp, normal, scramble

import deel_style_lip as lip


def test_the_model_constant_is_one_scale_and_layers_keep_theirs(rng):
    layer = lip.layers.SpectralDense(4, k_coef_lip=0.5)
    model, x = lip.Sequential([keras.Input((4,)), layer], k_coef_lip=6), normal(rng, 3, 4)
    assert layer.k_coef_lip == 0.5
    np.testing.assert_allclose(model(x), 6 * layer(x))
    assert lip.lipschitz_bound(model).value == pytest.approx(3, 1e-5)


def test_a_functional_model_saves_condenses_and_exports(rng, tmp_path):
    inputs, x = keras.Input((6,)), normal(rng, 3, 6)
    model = lip.Model(inputs, mlp(k_coef_lip=3)(inputs), k_coef_lip=2, metadata={"a": [1]})
    expected = scramble(model, rng)(x)
    np.testing.assert_allclose(expected, 2 * model.layers[1](x))
    model.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    assert type(loaded) is lip.Model
    assert loaded.metadata == {"a": [1]}
    model.condense()
    assert np.linalg.norm(model.weights[0], 2) == pytest.approx(1, 1e-4)
    for same in (loaded, model, model.vanilla_export()):
        np.testing.assert_allclose(same(x), expected, atol=1e-3, rtol=1e-4)


def test_accuracy_goes_by_sign_under_a_binary_loss(tmp_path):
    model = lip.Sequential(
        [keras.Input((1,)), lip.layers.FrobeniusDense(1, kernel_initializer="ones")]
    )
    model.compile("adam", lip.losses.HKR(), metrics=["accuracy", lip.losses.KR()])
    model.save(tmp_path / "m.keras")
    x = np.array([[0.1], [0.2], [-0.1], [-0.3]])
    for same in (model, keras.models.load_model(tmp_path / "m.keras")):
        for y in ([1, 1, 0, 1], [1, 1, -1, 1]):
            assert same.evaluate(x, np.array(y), return_dict=True, verbose=0)["accuracy"] == 0.75


@pytest.mark.parametrize(
    ("method", "name"), [("save", "m.keras"), ("save_weights", "m.weights.h5")]
)
def test_a_failed_save_leaves_the_earlier_file(method, name, tmp_path, monkeypatch):
    model, file = mlp(), tmp_path / name
    getattr(model, method)(file)
    earlier = file.read_bytes()

    def full_disk(self, store):
        raise OSError("No space left on device")

    monkeypatch.setattr(lip.layers.FrobeniusDense, "save_own_variables", full_disk)
    with pytest.raises(OSError, match="No space"):
        getattr(model, method)(file)
    assert file.read_bytes() == earlier
    assert list(tmp_path.iterdir()) == [file]


def test_stock_callbacks_monitor_certified_accuracy(rng, tmp_path):
    model, (x, y) = mlp(), blobs(rng)
    model.compile(keras.optimizers.Adam(0.03), lip.losses.MulticlassHKR())
    best = tmp_path / "best.keras"
    callbacks = [
        keras.callbacks.EarlyStopping("certified_accuracy", mode="max", patience=2),
        keras.callbacks.ModelCheckpoint(
            best, "certified_accuracy@1", save_best_only=True, mode="max"
        ),
        lip.callbacks.CertificationCallback((x, y), epsilons=[0.3, 1]),
    ]
    history = model.fit(x, y, epochs=60, callbacks=callbacks, verbose=0).history
    assert len(history["loss"]) < 60
    assert history["certified_accuracy"] == history["certified_accuracy@0.3"]
    assert history["certified_accuracy"][-1] == lip.certify(model, x, y).certified_accuracy(0.3)
    saved = lip.certify(keras.models.load_model(best), x, y)
    assert saved.certified_accuracy(1) == max(history["certified_accuracy@1"]) > 0.5


@pytest.mark.parametrize(
    ("data", "epsilons"), [(np.ones((2, 2)), 1), (iter([]), 1), (([], []), []), (([], []), -1)]
)
def test_the_callback_refuses_bad_arguments_before_training(data, epsilons):
    with pytest.raises(ValueError, match="`data`|`epsilons`"):
        lip.callbacks.CertificationCallback(data, epsilons)


def test_accuracy_goes_by_sign_in_a_model_that_is_not_built_yet():
    model = lip.Sequential([lip.layers.FrobeniusDense(1, kernel_initializer="ones")])
    model.compile(loss=lip.losses.RadiusLoss(0.1), metrics=["accuracy"])
    assert model.evaluate(np.array([[0.2], [-0.2]]), np.array([1, 0]), verbose=0)[1] == 1
