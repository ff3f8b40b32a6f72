import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import PROGRAMS, blobs, cnn, mlp, normal, python, scramble

import deel_style_lip as lip


def test_exports_run_where_the_package_cannot_be_imported(rng, tmp_path):
    scramble(cnn(), rng).save_weights(tmp_path / "w.weights.h5")
    model, x = cnn(), normal(rng, 7, 8, 8, 2)
    model.load_weights(tmp_path / "w.weights.h5")
    weights = model.get_weights()
    np.save(tmp_path / "x.npy", x)
    lip.export_saved_model(model, tmp_path / "served" / "1")
    model.vanilla_export().save(tmp_path / "plain.keras")
    model.export(tmp_path / "ours", verbose=False)
    keras.Sequential([keras.Input((8, 8, 2)), model]).export(tmp_path / "direct", verbose=False)

    python(PROGRAMS / "serve.py", tmp_path, "ours", "direct")
    results, certificate = np.load(tmp_path / "results.npz"), lip.certify(model, x)
    for name in ("logits", "plain", "ours", "direct"):
        np.testing.assert_allclose(results[name], model(x), atol=1e-5)
    np.testing.assert_array_equal(results["prediction"], certificate.predictions)
    assert certificate.radii.min() > 0.01
    np.testing.assert_allclose(results["radius"], certificate.radii, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(results["one_radius"], certificate.radii[:1], rtol=1e-5, atol=1e-6)
    for graph in tmp_path.rglob("saved_model.pb"):
        assert b"DeelStyleLip" not in graph.read_bytes()
    assert b"While" not in (tmp_path / "served" / "1" / "saved_model.pb").read_bytes()
    for now, earlier in zip(model.get_weights(), weights, strict=True):
        np.testing.assert_array_equal(now, earlier)


def test_a_new_process_predicts_and_trains_on_as_this_one(rng, tmp_path):
    model, (x, y) = cnn(), blobs(rng, 12, (8, 8, 2))
    model.compile(keras.optimizers.Adam(0.02), lip.losses.MulticlassHKR(3, 0.4))
    model.fit(x, y, epochs=3, verbose=0)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    python(PROGRAMS / "resume.py", tmp_path)
    results = np.load(tmp_path / "results.npz")
    np.testing.assert_allclose(results["before"], model(x), atol=1e-6)
    np.testing.assert_allclose(results["clone"], model(x), atol=1e-6)
    model.train_on_batch(x, y)
    np.testing.assert_allclose(results["after"], model(x), atol=1e-5)


def serve(model, folder):
    lip.export_saved_model(model, folder)
    loaded = tf.saved_model.load(folder)
    return lambda x: loaded.signatures["serving_default"](inputs=tf.constant(x, "float32"))


def test_a_served_input_that_is_not_finite_gets_no_radius(tmp_path):
    signature = serve(mlp(1), tmp_path / "m")
    radii = signature([[np.nan] * 6, [np.inf] * 6, [1e30] * 6, [1.0] * 6])["radius"].numpy()
    assert radii[:3].tolist() == [0, 0, 0]
    assert radii[3] > 0
    assert signature(np.zeros((0, 6)))["radius"].shape == (0,)


def test_free_image_sizes_are_served(rng, tmp_path):
    body = [
        lip.layers.SpectralConv2D(4, 3),
        lip.layers.GroupSort2(),
        layers.GlobalAveragePooling2D(),
    ]
    model = lip.Sequential([keras.Input((None, None, 1)), *body, layers.Dense(3, "softmax")])
    signature = serve(model, tmp_path / "m")
    for size in (4, 9):
        x = normal(rng, 2, size, size, 1)
        np.testing.assert_allclose(signature(x)["radius"], lip.certify(model, x).radii, atol=1e-6)
        np.testing.assert_allclose(tf.nn.softmax(signature(x)["logits"]), model(x), atol=1e-6)


def test_a_grouped_convolution_is_served_without_xla(rng, tmp_path):
    grouped = lip.layers.SpectralConv1D(4, 3, groups=2)
    model = scramble(
        lip.Sequential([keras.Input((5, 4), dtype="float64"), grouped, layers.Flatten()]), rng
    )
    x = rng.normal(size=(3, 5, 4))
    lip.export_saved_model(model, tmp_path)
    np.testing.assert_allclose(
        tf.saved_model.load(tmp_path).serve(x)["logits"], model(x), atol=1e-5
    )
    assert b"_XlaMustCompile\x12\x02(\x01" not in (tmp_path / "saved_model.pb").read_bytes()


def test_earlier_output_is_never_lost_unasked(tmp_path, monkeypatch):
    folder = tmp_path / "1"
    lip.export_saved_model(mlp(), folder)
    earlier = (folder / "saved_model.pb").read_bytes()
    with pytest.raises(FileExistsError, match="overwrite"):
        lip.export_saved_model(mlp(), folder)
    with pytest.raises(FileExistsError, match="not a SavedModel"):
        lip.export_saved_model(mlp(), tmp_path, overwrite=True)

    write = tf.saved_model.save

    def write_then_fail(*args, **kwargs):
        write(*args, **kwargs)
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(tf.saved_model, "save", write_then_fail)
        lip.export_saved_model(mlp(2), folder, overwrite=True)
    assert (folder / "saved_model.pb").read_bytes() == earlier
    lip.export_saved_model(mlp(2), folder, overwrite=True)
    assert (folder / "saved_model.pb").read_bytes() != earlier
    assert list(tmp_path.iterdir()) == [folder]


def test_vanilla_export_copies_what_it_cannot_bound(rng):
    x = 3 + normal(rng, 9, 4)
    normalization = layers.Normalization()
    normalization.adapt(x)
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4, name="same")])
    stack = [normalization, layers.BatchNormalization(), layers.Lambda(lambda y: y * y), inner]
    model = keras.Sequential([keras.Input((4,)), *stack, lip.layers.SpectralDense(2, name="same")])
    model(x, training=True)
    plain, expected = lip.vanilla_export(model), model(x)
    scramble(inner, rng)
    np.testing.assert_allclose(plain(x), expected, atol=1e-5)


def test_vanilla_export_keeps_named_inputs_and_outputs(rng):
    inputs = {name: keras.Input((4,), name=name) for name in "ab"}
    shared = lip.layers.SpectralDense(2)
    model = lip.Model(inputs, {"sum": shared(inputs["a"]) + shared(inputs["b"])})
    plain, x = model.vanilla_export(), {name: normal(rng, 3, 4) for name in "ab"}
    np.testing.assert_allclose(plain(x)["sum"], model(x)["sum"], atol=1e-6)
    assert len(plain.weights) == 2
