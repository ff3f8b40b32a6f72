import tracemalloc

import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from keras import layers
from support import blobs, cnn, functional, mlp, normal, scramble

import deel_style_lip as lip
from deel_style_lip.program import inference


def linear(kernel, bias, *after, **kwargs):
    model = lip.Sequential(
        [keras.Input(kernel.shape[:1]), layers.Dense(len(bias)), *after], **kwargs
    )
    model.set_weights([kernel, bias])
    return model


@pytest.mark.parametrize("outputs", [1, 2, 7])
def test_the_radius_of_a_linear_model_is_its_distance_to_the_boundary(outputs, rng):
    kernel, bias, x = normal(rng, 10, outputs), normal(rng, outputs), normal(rng, 200, 10)
    truth, _ = oracles.distance_to_boundary(kernel, bias, x)
    final = layers.Activation("sigmoid") if outputs == 1 else layers.Softmax()
    for model in (
        linear(kernel, bias),
        linear(kernel, bias, final),
        linear(kernel, bias, layers.Dropout(0.5), final, layers.Activation("linear")),
        linear(kernel, bias, k_coef_lip=9),
    ):
        certificate = lip.certify(model, x)
        assert (certificate.radii <= truth).all()
        np.testing.assert_allclose(certificate.radii, truth, atol=1e-4)
        logits = x @ kernel + bias
        expected = logits[:, 0] > 0 if outputs == 1 else logits.argmax(1)
        np.testing.assert_array_equal(certificate.predictions, expected)


@pytest.mark.parametrize("offset", [1e2, 1e4, 1e6])
def test_rounding_never_inflates_a_radius(offset, rng):
    kernel = normal(rng, 64, 3)
    bias = (-offset * kernel.astype("float64").sum(0)).astype("float32")
    x = offset + rng.normal(size=(300, 64))  # float64: the cast rounds, too
    truth, directions = oracles.distance_to_boundary(kernel, bias, x)
    model = linear(kernel, bias)
    certificate = lip.certify(model, x)
    assert (certificate.radii <= truth).all()
    assert offset > 1e2 or (certificate.radii > 0).mean() > 0.9
    attacked = model.predict(x + directions * certificate.radii[:, None], verbose=0).argmax(1)
    assert (attacked == certificate.predictions)[certificate.radii > 0].all()


def test_a_long_sum_of_equal_terms_does_not_inflate_it():
    kernel, bias = np.full((20011, 1), 0.007, "float32"), np.zeros(1, "float32")
    x = np.linspace(0.1, 1, 30, dtype="float32")[:, None] * np.ones(20011, "float32")
    truth, _ = oracles.distance_to_boundary(kernel, bias, x)
    for batch_size in (1, 30):
        ratios = lip.certify(linear(kernel, bias), x, batch_size=batch_size).radii / truth
        assert 0.99 < ratios.min() <= ratios.max() <= 1


def test_pairwise_radii_of_a_deep_model(rng):
    model = scramble(mlp(4), rng)
    model.layers[0].k_coef_lip = 3.0
    x, head = normal(rng, 100, 6), np.asarray(model.layers[-1].effective_kernel())
    features = model.layers[1](model.layers[0](x))
    truth, _ = oracles.distance_to_boundary(head, model.layers[-1].bias, features)
    np.testing.assert_allclose(lip.certify(model, x).radii, truth / 3, rtol=1e-4, atol=1e-4)


def test_without_a_linear_head_the_margin_is_divided_by_root_two():
    model = keras.Sequential([keras.Input((3,)), layers.Rescaling(2), layers.ReLU()])
    np.testing.assert_allclose(lip.certify(model, [[3.0, 1, 0]]).radii, np.sqrt(2), rtol=1e-5)


def test_the_head_is_the_output_that_is_used(rng):
    features, inputs = keras.Input((4,)), keras.Input((4,))
    used, unused = layers.Dense(3), layers.Dense(3)
    both = keras.Model(features, [used(features), unused(features)])
    model, x = keras.Model(inputs, both(inputs)[0]), normal(rng, 20, 4)
    truth, _ = oracles.distance_to_boundary(used.kernel, used.bias, x)
    np.testing.assert_allclose(lip.certify(model, x).radii, truth, atol=1e-4)


def test_no_attack_refutes_a_certificate_after_fast_training(rng):
    model, (x, y) = cnn(), blobs(rng, 128, (8, 8, 2))
    model.compile(keras.optimizers.Adam(0.05), lip.losses.MulticlassHKR())
    model.fit(x, y, epochs=25, verbose=0)
    certificate = lip.certify(model, x, y)
    assert certificate.certified_accuracy(0.1) > 0.8
    own, radii = np.eye(3, dtype="float32")[certificate.predictions], certificate.radii
    delta, limit = tf.zeros_like(x), radii.reshape(-1, 1, 1, 1)
    for _ in range(12):
        with tf.GradientTape() as tape:
            tape.watch(delta)
            logits = model(x + delta)
            margins = tf.reduce_sum(logits * own, 1) - tf.reduce_max(logits - 1e9 * own, 1)
        assert (margins.numpy() > 0)[radii > 0].all()
        delta -= limit * tf.math.l2_normalize(tape.gradient(margins, delta), (1, 2, 3)) / 2
        delta = limit * tf.math.l2_normalize(delta, (1, 2, 3))


def test_radii_in_other_norms(rng):
    model, x = mlp(), normal(rng, 20, 6)
    l2, l1, linf = (lip.certify(model, x, norm=norm) for norm in ("l2", "L1", "linf"))
    np.testing.assert_array_equal(l1.radii, l2.radii)
    np.testing.assert_allclose(linf.radii, l2.radii / np.sqrt(6), rtol=1e-6)
    assert (linf.radii.astype(float) * np.sqrt(6) <= l2.radii).all()
    with pytest.raises(ValueError, match="`norm` must be one of"):
        lip.certify(model, x, norm="l0")


def test_one_output_that_is_a_probability_is_not_read_by_its_sign():
    squashed = [keras.Input((3, 1)), layers.Conv1D(1, 3, activation="sigmoid"), layers.Flatten()]
    with pytest.raises(ValueError, match="sigmoid.*threshold"):
        lip.certify(keras.Sequential(squashed), np.ones((1, 3, 1)))
    merged = functional(
        lambda x: lip.layers.ResidualMerge()([layers.Dense(1, "sigmoid")(x) for _ in "ab"])
    )
    with pytest.raises(ValueError, match="sigmoid.*threshold"):
        lip.certify(merged, np.ones((1, 4)))
    with_head = keras.Sequential([*squashed, layers.Dense(1)])
    assert lip.certify(with_head, np.ones((1, 3, 1))).radii > 0


def test_ties_and_constant_models():
    tied = linear(np.ones((2, 2), "float32"), np.zeros(2))
    assert lip.certify(tied, [[1.0, 2.0]]).radii == [0]
    constant = linear(np.zeros((2, 2), "float32"), np.array([0.0, 1.0]))
    assert lip.certify(constant, [[1.0, 2.0]]).radii > 1e20


def test_a_float64_model_is_certified_in_float64(rng):
    kernel, bias, x = rng.normal(size=(5, 3)), rng.normal(size=3), rng.normal(size=(9, 5))
    truth, _ = oracles.distance_to_boundary(kernel, bias, x)
    model = keras.Sequential([keras.Input((5,), dtype="float64"), layers.Dense(3, dtype="float64")])
    model.set_weights([kernel, bias])
    assert (lip.certify(model, x).radii < truth - 1e-8).all()  # `predict` rounds x to `floatx`
    keras.config.set_floatx("float64")
    np.testing.assert_allclose(lip.certify(model, x).radii, truth, rtol=0, atol=1e-12)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.x[50 * index : 50 * index + 50], self.y[50 * index : 50 * index + 50]


def test_every_way_to_pass_data_agrees(rng):
    model, (x, y) = mlp(), blobs(rng, 100)
    expected = lip.certify(model, x, y)
    for found in (
        lip.certify(model, x, y, batch_size=7),
        lip.certify(model, x.tolist(), y.tolist()),
        lip.certify(model, tf.constant(x), tf.one_hot(y, 3)),
        lip.certify(model, x[..., None].astype("float64"), y[:, None]),
        lip.certify(model, tf.data.Dataset.from_tensor_slices((x, y)).batch(9), batch_size=32),
        lip.certify(model, Batches(x, y)),
        lip.certify(model, ((x[i : i + 30], y[i : i + 30]) for i in range(0, 100, 30))),
    ):
        np.testing.assert_allclose(found.radii, expected.radii, atol=1e-6)
        np.testing.assert_array_equal(found.labels, y)
    right = expected.predictions == y
    assert expected.accuracy == right.mean()
    assert expected.certified_accuracy(0.2) == (right & (expected.radii > 0.2)).mean()


def test_a_long_run_is_compiled_and_agrees(rng, monkeypatch):
    model, x = cnn(), normal(rng, 50, 8, 8, 2)
    expected = lip.certify(model, x).radii
    monkeypatch.setattr(inference, "_ENTRIES_BEFORE_COMPILING", 20_000)
    np.testing.assert_allclose(lip.certify(model, x, batch_size=8).radii, expected, atol=1e-6)


def test_every_spelling_of_binary_labels_agrees(rng):
    model, (x, y) = mlp(1), blobs(rng, 40, classes=2)
    expected = ((model(x).numpy()[:, 0] > 0) == y).mean()
    for labels in (y, y[:, None], 2 * y - 1, y.astype(bool), 2.0 * y[:, None] - 1):
        assert lip.certify(model, x, labels).accuracy == expected


def test_memory_does_not_grow_with_the_inputs():
    model = keras.Sequential([keras.Input((1000,)), layers.Dense(2)])
    x = np.broadcast_to(np.arange(1000, dtype="float64"), (50_000, 1000))  # 200 MB as float32
    tracemalloc.start()
    radii = lip.certify(model, x).radii
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(radii) == 50_000
    assert peak < 40e6


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.zeros((0, 6)), None, "empty"),
        (np.zeros((2, 5)), None, r"\(None, 6\).*\(2, 5\)"),
        (np.zeros((2, 6)), [0], "do not match"),
        (np.zeros((2, 6)), [0, 3], "from 0 to 2.*0, 3"),
        (np.zeros((2, 6)), ["a", "b"], "must be numbers"),
        (np.array([[0] * 6, [np.nan] * 6]), None, "Input 1 holds NaN"),
        (tf.data.Dataset.from_tensor_slices((np.zeros((2, 6)), [0, 1])), None, "batched"),
    ],
)
def test_bad_data(x, y, message):
    with pytest.raises(ValueError, match=message):
        lip.certify(mlp(), x, y)


def test_bad_questions():
    with pytest.raises(ValueError, match="needs labels"):
        lip.certify(mlp(), np.zeros((1, 6))).certified_accuracy(0.1)
    with pytest.raises(ValueError, match="`epsilon`"):
        lip.certify(mlp(), np.zeros((1, 6)), [0]).certified_accuracy(-1)
    with pytest.raises(ValueError, match="Pass `task=`"):
        lip.certify(keras.Sequential([keras.Input((2, 2)), layers.ReLU()]), np.zeros((1, 2, 2)))


def test_the_plot_is_the_certified_accuracy(rng, tmp_path):
    certificate = lip.certify(mlp(), *blobs(rng))
    radii, shares = certificate.plot(tmp_path / "curve.png").axes[0].lines[0].get_data()
    np.testing.assert_allclose(shares, [certificate.certified_accuracy(r) for r in radii])
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
