"""A served file protects its own claim, and says what it takes and returns."""

import json

import keras
import numpy as np
import onnx
import pytest
import runtimes
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from keras import layers, ops
from onnxruntime.transformers.float16 import convert_float_to_float16
from support import ROOT, cnn, mlp, normal, scramble

import deel_style_lip as lip
from deel_style_lip.data import Encoding

MODELS = {
    "ours": cnn,
    "wide": lambda: keras.Sequential(
        [keras.Input((2000,)), layers.Dense(64, "tanh"), layers.Dense(1)]
    ),
    "pixels": lambda: keras.Sequential(
        [
            keras.Input((6, 6, 1)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(4, "softmax"),
        ]
    ),
    "free sizes": lambda: keras.Sequential(
        [keras.Input((None, None, 16)), layers.Conv2D(8, 3), layers.GlobalMaxPooling2D()]
    ),
}
every_model = pytest.mark.parametrize("name", MODELS)


def example(name, rng):
    model = scramble(MODELS[name](), rng)
    return model, normal(rng, 6, *(size or 7 for size in model.input_shape[1:]))


def as_tf32(x):
    """Rounds to 10 bits of mantissa, as a GPU does to both factors of a product."""
    return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32) + 2**12, -(2**13)), tf.float32)


@every_model
def test_a_saved_model_that_runs_in_tf32_gives_radius_zero(name, rng, tmp_path, monkeypatch):
    model, x = example(name, rng)
    assert runtimes.served("saved_model", model, tmp_path / "exact")(x)["radius"].any()

    def rounding(product):
        def rounded(left, right, *args, **kwargs):
            if tf.is_symbolic_tensor(left):  # in the file, and not while it is being prepared
                left, right = as_tf32(left), as_tf32(tf.constant(right))
            return product(left, right, *args, **kwargs)

        return rounded

    for product in ("matmul", "conv"):
        monkeypatch.setattr(ops, product, rounding(getattr(ops, product)))
    found = runtimes.served("saved_model", model, tmp_path / "tf32")(x)
    assert np.isfinite(found["logits"]).all() and not found["radius"].any()


@every_model
@pytest.mark.parametrize("types", [[tf.float16], []], ids=["float16", "int8"])
def test_a_quantised_litert_file_gives_radius_zero(name, types, rng, tmp_path):
    model, x = example(name, rng)
    exact = runtimes.served("saved_model", model, tmp_path / "saved")(x)
    converter = tf.lite.TFLiteConverter.from_saved_model(
        str(tmp_path / "saved"), ["serving_default"]
    )
    converter.optimizations, converter.target_spec.supported_types = (
        [tf.lite.Optimize.DEFAULT],
        types,
    )
    (tmp_path / "small").write_bytes(converter.convert())
    found = runtimes.litert(tmp_path / "small")(x)
    # Only large kernels become integers, and a file without any keeps its claim.
    untouched = not types and name == "ours"
    np.testing.assert_allclose(found["radius"], exact["radius"] * untouched, atol=1e-5 * untouched)


@pytest.mark.parametrize("name", [*MODELS, "no weights"])
def test_a_half_precision_onnx_file_gives_radius_zero(name, rng, tmp_path):
    weightless = keras.Sequential([keras.Input((3,)), layers.ReLU()]), normal(rng, 6, 3)
    model, x = weightless if name == "no weights" else example(name, rng)
    assert runtimes.served("onnx", model, tmp_path / "exact")(x)["radius"].any()
    halved = convert_float_to_float16(onnx.load(tmp_path / "exact"), keep_io_types=True)
    onnx.save(halved, tmp_path / "half")
    assert not runtimes.onnx(tmp_path / "half")(x)["radius"].any()


def metadata_of(kind, path):
    if kind == "saved_model":
        return (path / "assets.extra" / "deel_style_lip.json").read_text()
    if kind == "onnx":
        return {entry.key: entry.value for entry in onnx.load(path).metadata_props}[
            "deel_style_lip"
        ]
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    (entry,) = (entry for entry in model.metadata if entry.name == b"deel_style_lip")
    return bytes(model.buffers[entry.buffer].data)


@pytest.mark.parametrize("kind", runtimes.FORMATS)
def test_a_file_carries_its_class_names_and_its_scale(kind, tmp_path):
    recorded = Encoding(("ant", "bée", "cat"), 255.0, "pixels up to 255").to_metadata()
    runtimes.served(kind, mlp(metadata=recorded), tmp_path / "recorded")
    expected = json.loads((ROOT / "tests" / "saved" / "0.5" / "served.json").read_text())
    assert json.loads(metadata_of(kind, tmp_path / "recorded")).items() >= expected.items()
    runtimes.served(kind, mlp(1), tmp_path / "told", classes=["no", "yes"])
    told = json.loads(metadata_of(kind, tmp_path / "told"))
    assert (told["classes"], told["divide_by"]) == (["no", "yes"], None)
    with pytest.raises(ValueError, match="3 classes"):
        runtimes.served(kind, mlp(), tmp_path / "wrong", classes=["a"])


def test_a_constant_model_has_a_finite_radius(tmp_path):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1, None, True, "zeros", "ones")])
    (radius,) = runtimes.served("saved_model", model, tmp_path)(np.ones((1, 2), "float32"))[
        "radius"
    ]
    assert 1e20 < radius < np.inf


def test_litert_names_float64(tmp_path):
    model = keras.Sequential([keras.Input((2,), dtype="float64"), layers.Dense(2, dtype="float64")])
    with pytest.raises(ValueError, match="no float64"):
        lip.export_litert(model, tmp_path / "m")


@pytest.mark.parametrize("kind", runtimes.FORMATS)
def test_the_probe_raises_no_false_alarm_on_single_numbers_or_flat_maps(kind, rng, tmp_path):
    x = keras.Input((128, 128, 1))
    flat = x
    for _ in range(4):
        flat = keras.layers.Conv2D(2, 1, activation="sigmoid")(flat)
    means = keras.layers.GlobalAveragePooling2D()(flat)
    model = keras.Model(
        x, keras.layers.Dense(3)(keras.ops.stack([means[:, 0], means[:, 1] * 2], 1))
    )
    samples = rng.normal(size=(2, 128, 128, 1)).astype("float32")
    expected = lip.certify(model, samples, task="classes").radii
    assert expected.min() > 0
    found = runtimes.served(kind, model, tmp_path / "file", task="classes")(samples)["radius"]
    np.testing.assert_allclose(found, expected, rtol=0.01)


@pytest.mark.parametrize("kind", runtimes.FORMATS)
def test_a_file_takes_several_inputs_by_name(kind, rng, tmp_path):
    a, b = keras.Input((2,), name="sensors"), keras.Input((3, 2), name="history")
    joined = keras.layers.Concatenate()([a, keras.layers.Flatten()(b)])
    model, x = (
        keras.Model([a, b], keras.layers.Dense(2)(joined)),
        [normal(rng, 5, 2), normal(rng, 5, 3, 2)],
    )
    options = {"task": "labels", "threshold": 0.2, "tolerance": [0.5, 2], "norm": "linf"}
    found = runtimes.served(kind, model, tmp_path / "served", **options)(
        {"sensors": x[0], "history": x[1]}
    )
    np.testing.assert_allclose(found["radius"], lip.certify(model, x, **options).radii, atol=1e-5)
