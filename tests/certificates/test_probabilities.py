"""Calibration and conformal sets."""

import keras
import numpy as np
import pytest
from scipy import special
from support import normal

import deel_style_lip as lip


def identity(size):
    return keras.Sequential([keras.Input((size,)), keras.layers.Identity()])


def drawn(rng, count, temperature):
    x = normal(rng, count, 3)
    return x, (x / temperature + rng.gumbel(size=x.shape)).argmax(axis=1)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_calibration_finds_the_temperature_that_made_the_labels(scale, rng):
    x, y = drawn(rng, 20_000, 0.3)
    found = lip.calibrate(identity(3), scale * x, y)
    assert found.temperature == pytest.approx(0.3 * scale, rel=0.04)
    expected = special.softmax(scale * x[:9] / found.temperature, axis=1)
    np.testing.assert_allclose(found.probabilities(scale * x[:9]), expected, atol=1e-5)


def test_labels_are_calibrated_as_sigmoids(rng):
    x = normal(rng, 8000, 3)
    found = lip.calibrate(identity(3), x, rng.random(x.shape) < special.expit(4 * x), task="labels")
    np.testing.assert_allclose(found.probabilities(x), special.expit(4 * x), atol=0.02)


def test_a_few_right_answers_give_no_certainty():
    found = lip.calibrate(identity(2), [[1.0, 0]] * 8, [0] * 8)
    assert found.probabilities([[1.0, 0]])[0, 0] == pytest.approx(0.9, abs=1e-3)


@pytest.mark.parametrize("epsilon", [0, 0.4])
def test_an_attack_takes_no_true_class_out_of_its_set(epsilon, rng):
    (x, y), (new, truth) = drawn(rng, 999, 0.5), drawn(rng, 5000, 0.5)
    predictor = lip.conformal(identity(3), x, y, alpha=0.1, epsilon=epsilon)

    def scores(x, y):
        own = np.eye(3, dtype=bool)[y]
        return np.float64(x[own]) - np.where(own, -np.inf, x).max(axis=1)

    covered = scores(new, truth) >= np.sort(scores(x, y))[99]
    assert covered.mean() == pytest.approx(0.9, abs=0.025)
    for rival in (1, 2):
        move = (np.eye(3)[(truth + rival) % 3] - np.eye(3)[truth]) * epsilon / 2**0.5
        kept = predictor.sets(new + move)[np.arange(5000), truth]
        assert kept[covered].all()
    exact = np.stack([scores(new, np.full(5000, j)) for j in range(3)], axis=1) + epsilon * 2**0.5
    assert (predictor.sets(new) != (exact >= np.sort(scores(x, y))[99])).mean() < 1e-3


def test_too_little_calibration_data_is_refused(rng):
    with pytest.raises(ValueError, match="at least 99 labelled inputs"):
        lip.conformal(identity(3), *drawn(rng, 98, 1), alpha=0.01)
