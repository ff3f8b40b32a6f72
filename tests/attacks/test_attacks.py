import keras
import numpy as np
import pytest
from keras import layers
from support import blobs, cnn, functional, normal, scramble

import deel_style_lip as lip
from deel_style_lip.attacks import RefutedCertificateError, attack


@pytest.mark.parametrize(("outputs", "unit"), [(4, 1.0), (1, 1e4), (3, 1e-4)])
def test_each_attack_finds_the_boundary_of_a_linear_model_in_any_units(rng, outputs, unit):
    head = layers.Dense(outputs, "sigmoid" if outputs == 1 else "softmax")
    model = scramble(functional(lambda x: head(layers.Rescaling(1 / unit)(x))), rng)
    x, (kernel, bias) = unit * normal(rng, 12, 4), (w.astype(float) for w in head.get_weights())
    if outputs == 1:
        kernel, bias = np.pad(kernel, [(0, 0), (1, 0)]), np.pad(bias, (1, 0))
    z = x / unit @ kernel + bias
    lengths = np.linalg.norm(kernel.T[z.argmax(axis=1)][:, None] - kernel.T, axis=2)
    gaps = (z.max(axis=1, keepdims=True) - z) / np.where(lengths > 0, lengths, np.nan)
    truth = unit * np.nanmin(gaps, axis=1)

    result = attack(model, x, effort=0.5)
    assert list(result.by_attack) == ["deepfool", "fgm", "pgd", "cw"]
    np.testing.assert_allclose(result.distances, truth, rtol=2e-3)
    assert (result.radii <= truth).all()
    for distances in result.by_attack.values():
        assert np.median(distances / truth) < 1.1


def test_the_examples_fool_the_model_and_stay_in_bounds(rng):
    model, (x, y) = cnn(), blobs(rng, 10, (8, 8, 2))
    x = np.clip(x, -1, 1)
    model.layers[-1].bias.assign(-np.mean(model(x), axis=0))
    result = attack(model, x, y, attacks=["deepfool", "pgd"], bounds=(-1, 1), batch_size=6)
    moves = (result.examples - x).reshape(10, -1)
    assert np.abs(result.examples).max() <= 1
    np.testing.assert_allclose(np.linalg.norm(moves, axis=1), result.distances, rtol=1e-5)
    assert (result.classes != result.certificate.predictions).all()
    beyond = model.predict(x + 1.001 * (result.examples - x), verbose=0).argmax(axis=1)
    np.testing.assert_array_equal(beyond, result.classes)
    for epsilon in (0, *np.quantile(result.distances, [0.2, 0.8])):
        least = result.certificate.certified_accuracy(epsilon)
        assert (
            least <= result.attacked_accuracy(epsilon) <= result.attacked_accuracy(epsilon, "pgd")
        )


def test_a_false_constant_is_refuted(rng):
    class Triple(keras.Layer):
        def call(self, x):
            return 3 * x

    lip.register_rule(Triple, 2.9)
    with pytest.raises(RefutedCertificateError, match="refuted 5 .*register_rule") as error:
        attack(functional(Triple()), normal(rng, 5, 4), attacks="deepfool")
    assert (error.value.result.distances < error.value.result.radii).all()


def test_a_model_that_no_attack_can_change():
    model = functional(layers.Dense(2, kernel_initializer="zeros"))
    model.layers[-1].bias.assign([1.0, 0.0])
    result = attack(model, np.zeros((2, 4)), [0, 1], effort=0.05)
    assert np.isinf(result.distances).all()
    assert not result.examples.any()
    assert result.attacked_accuracy(1e9) == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": ["fgsm"]}, "`attacks` must be one of"),
        ({"attacks": []}, "`attacks` must be one of"),
        ({"bounds": (0, 1)}, "reach from 2 to 2"),
        ({"bounds": (3, 1)}, r"\(lowest, highest\)"),
        ({"effort": 0}, "`effort`"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        attack(functional(layers.Dense(2)), np.full((1, 4), 2), **options)


class Swirl(keras.Layer):
    """It has no rule, and its config cannot rebuild it."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = layers.Dense(3, "softmax")

    def call(self, x):
        return self.head(keras.ops.tanh(x))


def stack(*middle, outputs=3, activation=None, dtype=None):
    ends = layers.Dense(64, "relu", dtype=dtype), layers.Dense(outputs, activation, dtype=dtype)
    return keras.Sequential([keras.Input((40,)), ends[0], *middle, ends[1]])


MODELS = {
    "stock": stack,
    "ours": lambda: stack(lip.layers.SpectralDense(64), lip.layers.GroupSort2()),
    "normalized": lambda: stack(layers.LayerNormalization(), activation="softmax"),
    "custom": lambda: stack(Swirl(keras.ops.sin), outputs=1, activation="sigmoid"),
    "subclassed": Subclassed,
    "float16": lambda: stack(dtype="mixed_float16", activation="softmax"),
    "bfloat16": lambda: stack(dtype="mixed_bfloat16"),
}


@pytest.mark.parametrize("name", MODELS)
def test_examples_fool_the_users_own_model_at_any_batch_size(name, rng):
    model, x = MODELS[name](), normal(rng, 200, 40)

    def predicted(x, batch_size):
        outputs = model.predict(x, batch_size, verbose=0).astype("float32")
        return outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0] > 0.5

    y = predicted(x, 200)
    result = attack(model, x, y, attacks=["deepfool", "pgd"], effort=0.5)
    assert (result.certificate is not None) == (name in ("stock", "ours"))
    assert result.attacked_accuracy(0) > 0.98 and result.attacked_accuracy(100) == 0
    assert (result.radii <= result.distances).all() and "median attack" in repr(result)
    for batch_size in (1, 7, 32, 200):
        assert (predicted(result.examples, batch_size) != y).all()
    assert np.mean(predicted(x + 0.5 * (result.examples - x), 200) == y) > 0.8  # and are near


@pytest.mark.parametrize("name", ["deepfool", "fgm", "pgd", "cw"])
def test_tied_logits_are_at_distance_zero(name):
    x = np.array([[1, 1, 0], [0, 0, 0], [0, 2, 2], [3, 1, 0]], "float32")
    result = attack(functional(layers.Identity(), (3,)), x, attacks=name)
    np.testing.assert_allclose(result.distances, [0, 0, 0, np.sqrt(2)], rtol=0.05)
    np.testing.assert_allclose(result.examples[:3], x[:3], atol=1e-3)
    assert (result.examples.argmax(axis=1) != x.argmax(axis=1)).all()


def test_a_model_that_only_runs_eagerly():
    model = functional(layers.Identity(name="no scope name"), (2,))
    assert attack(model, [[3.0, 1.0]], attacks="fgm").distances == pytest.approx(2**0.5, 1e-3)
    assert functional(layers.Dense(1, name="later")).weights[0].path == "later/kernel"


def test_outputs_that_show_no_decision_are_refused(rng):
    hidden = functional(Swirl(lambda x: 1 / (1 + keras.ops.exp(x[:, :1]))))
    with pytest.raises(ValueError, match="may be a probability"):
        attack(hidden, normal(rng, 5, 4))
    with pytest.raises(ValueError, match="returns NaN"):
        attack(functional(Swirl(keras.ops.sqrt)), -np.ones((1, 4)))
    regressor = functional(layers.LayerNormalization())
    regressor.compile(loss="mse")
    with pytest.raises(ValueError, match="regression, so the attack needs `epsilon`"):
        attack(regressor, normal(rng, 5, 4))
