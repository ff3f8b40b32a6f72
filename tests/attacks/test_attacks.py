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
