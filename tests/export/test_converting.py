import sys

import keras
import numpy as np
import pytest
import runtimes
from ai_edge_litert.interpreter import Interpreter
from layer_examples import CASES, side_by_side
from support import cnn, mlp, normal, scramble

import deel_style_lip as lip
from deel_style_lip.export import converters


@pytest.fixture(params=["litert", "onnx"])
def kind(request):
    return request.param


@pytest.fixture
def served(kind, tmp_path):
    def export(model, **options):
        return runtimes.served(kind, model, tmp_path / "file", **options)

    return export


def assert_serves(run, model, x):
    found, certificate = run(x), lip.certify(model, x)
    np.testing.assert_allclose(found["logits"], model(x), rtol=0, atol=1e-5)
    np.testing.assert_array_equal(found["prediction"], certificate.predictions)
    np.testing.assert_allclose(found["radius"], certificate.radii, rtol=0, atol=1e-5)
    assert certificate.radii.max() > 1e-3


@pytest.mark.parametrize("part", range(4))
def test_every_layer_is_served(part, served, rng):
    model = side_by_side(CASES[part::4])
    assert_serves(served(model), model, normal(rng, 5, 6))


def test_any_batch_and_no_radius_for_what_is_not_finite(served, rng):
    model = scramble(cnn(), rng)
    run, x = served(model), normal(rng, 33, 8, 8, 2)
    assert_serves(run, model, x)
    assert_serves(run, model, x[:1])
    x[:4, 3, 3, 0] = np.nan, np.inf, -np.inf, 1e30
    radii = run(x)["radius"]
    assert radii[:4].tolist() == [0] * 4
    assert radii[4:].all()


def test_one_output_and_free_sizes(served, rng):
    body = [lip.layers.OrthoConv2D(4, 3, 2, "same"), lip.layers.GroupSort2()]
    head = [lip.layers.ScaledGlobalAveragePooling2D(), lip.layers.FrobeniusDense(1)]
    model = lip.Sequential([keras.Input((None, None, 1)), *body, *head])
    run = served(model)
    for size in (5, 8):
        assert_serves(run, model, normal(rng, 4, size, size, 1))


@pytest.mark.parametrize("family", [lip.models.mlp, lip.models.convnet])
def test_the_networks_of_the_recipes(family, served, rng):
    x = 1 + normal(rng, 9, 16, 16)
    model = family((16, 16), 3, width=8, data=x)
    assert_serves(served(model, samples=x), model, x)


def test_an_ordinary_model(served, rng):
    stock, inputs = keras.layers, keras.Input((6, 6, 2))
    x = stock.Conv2D(4, 3, padding="same", activation="silu")(stock.Rescaling(0.5, -1)(inputs))
    x = x * keras.ops.convert_to_tensor(normal(rng, 6, 6, 4))
    x = x + stock.BatchNormalization()(stock.DepthwiseConv2D(3, padding="same")(x))
    x = stock.GlobalAveragePooling2D()(stock.MaxPooling2D()(stock.Dropout(0.5)(x)))
    logits = keras.Model(inputs, stock.Dense(3)(x))
    model = keras.Sequential([logits, stock.Softmax()])
    assert_serves(served(model), logits, normal(rng, 5, 6, 6, 2))


def test_keras_own_export(kind, rng, tmp_path):
    x = normal(rng, 3, 8, 8, 2)
    centring = keras.layers.Normalization(mean=[1, 2], variance=[3, 4])
    model = lip.Sequential([keras.Input((8, 8, 2)), centring, scramble(cnn(), rng)])
    path = tmp_path / {"litert": "m.tflite", "onnx": "m.onnx"}[kind]
    model.export(path, kind, verbose=False)
    if kind == "onnx":
        (logits,) = runtimes.onnx(path)(x).values()
    else:
        signature = Interpreter(str(path)).get_signature_runner("serving_default")
        (logits,) = signature(**dict.fromkeys(signature.get_input_details(), x)).values()
    np.testing.assert_allclose(logits, model(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("logits", lambda z: z.astype("float16"), "`logits` is off"),
        ("radius", lambda r: r * 1.01, "`radius` is off"),
        ("radius", lambda r: np.where(r == 0, np.inf, r), "NaN the radius inf"),
        ("prediction", lambda c: c + 1, "other classes"),
    ],
)
def test_a_faulty_conversion_is_not_kept(key, change, cause, monkeypatch, tmp_path):
    convert = converters._to_onnx

    def faulty(function):
        content, run = convert(function)
        return content, lambda x: {**run(x), key: change(run(x)[key])}

    monkeypatch.setattr(converters, "_to_onnx", faulty)
    with pytest.raises(ValueError, match=cause):
        lip.export_onnx(mlp(), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_an_op_that_is_lacking_is_named(tmp_path):
    stack = [keras.layers.AveragePooling3D(2, padding="same"), keras.layers.Flatten()]
    with pytest.raises(ValueError, match="to LiteRT: it lacks the op AvgPool3D$"):
        lip.export_litert(keras.Sequential([keras.Input((2, 2, 2, 2)), *stack]), tmp_path / "m")


def test_nothing_is_overwritten_unasked(served, tmp_path):
    (tmp_path / "file").write_text("earlier")
    with pytest.raises(FileExistsError, match="overwrite"):
        served(mlp())
    assert (tmp_path / "file").read_text() == "earlier"
    assert served(mlp(2), overwrite=True)(np.ones((1, 6), "float32"))["logits"].shape == (1, 2)


def test_a_missing_package_names_its_extra(kind, served, monkeypatch):
    for module in ("tf2onnx", "ai_edge_litert.interpreter"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{kind}\]"'):
        served(mlp())
