import math

import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from support import mlp, normal

from deel_style_lip import losses


@pytest.mark.parametrize("outputs", [1, 2, 5])
@pytest.mark.parametrize("count", [1, 3, 40])
def test_values(outputs, count, rng):
    logits = normal(rng, count, outputs)
    families = [
        (False, rng.integers(0, 2, logits.shape), losses.KR, losses.HingeMargin, losses.HKR)
    ]
    if outputs > 1:
        one_hot = np.eye(outputs)[rng.integers(0, outputs, count)]
        families.append(
            (True, one_hot, losses.MulticlassKR, losses.MulticlassHinge, losses.MulticlassHKR)
        )
    for multiclass, y, kr_loss, hinge_loss, hkr_loss in families:
        hinge, kr = oracles.hinge_and_kr(y, logits, 1.5, multiclass)
        found = [kr_loss(), hinge_loss(1.5), hkr_loss(7, 1.5), hkr_loss(math.inf, 1.5), hkr_loss(0)]
        expected = [kr, hinge, 7 * hinge - kr, hinge, -kr]
        np.testing.assert_allclose([loss(y, logits) for loss in found], expected, 1e-5, 1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_every_spelling_agrees(wrap, rng):
    y, logits = np.array([1, 0, 0, 1, 1]), normal(rng, 5, 1)
    spellings = [y, 2 * y - 1, y.astype(bool), 0.8 * y + 0.1]
    loss = wrap(losses.HKR())
    values = {float(loss(s, logits)) for s in [*spellings, *(s[:, None] for s in spellings)]}
    assert values == {float(losses.HKR()(y, logits[:, 0]))}

    y, logits = np.array([0, 3, 1, 1, 2]), normal(rng, 5, 4)
    hot = np.eye(4)[y]
    spellings = [
        y,
        y[:, None],
        y * 1.0,
        hot,
        hot > 0,
        2 * hot - 1,
        0.9 * hot + 0.025,
        0.2 * hot + 0.2,
    ]
    loss = wrap(losses.MulticlassHKR())
    assert len({float(loss(s, logits)) for s in spellings}) == 1


WRONG = [
    (losses.HKR(), [1, 2], 1),
    (losses.KR(), [-1, 0], 1),
    (losses.HingeMargin(), [0.5, 1], 1),
    (losses.MulticlassHKR(), [3, 10], 10),
    (losses.MulticlassHKR(), [-1, 1], 2),
    (losses.MulticlassKR(), [0.5, 1], 3),
    (losses.MulticlassHinge(), [[0, 0], [0, 1]], 2),
    (losses.MulticlassHinge(), [[1, 1], [0, 1]], 2),
    (losses.MulticlassHinge(), [np.nan, 1], 2),
]


@pytest.mark.parametrize(("loss", "y", "outputs"), WRONG)
def test_wrong_labels_never_give_a_number(loss, y, outputs):
    y, logits = tf.constant(y, "float32"), tf.ones((2, outputs))
    with pytest.raises(ValueError, match="Labels.*received the values"):
        loss(y, logits)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Labels"):
        tf.function(loss)(y, logits)
    assert np.isnan(tf.function(loss, jit_compile=True)(y, logits))


def test_fit_names_wrong_labels_and_keeps_the_weights(rng):
    model, x, y = mlp(1), normal(rng, 4, 6), np.array([1, 2, 1, 2])
    before = model.get_weights()
    model.compile("adam", losses.HKR())
    with pytest.raises(ValueError, match="values 1, 2"):
        model.fit(x, y, verbose=0)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"received\] \[\[1\]\[2\]"):
        model.train_on_batch(x, y)
    np.testing.assert_array_equal(model.get_weights()[0], before[0])


def test_wrong_shapes():
    with pytest.raises(ValueError, match="one output per class"):
        losses.MulticlassHKR()([0], [[1.0]])
    with pytest.raises(ValueError, match=r"\(1, 2\)"):
        losses.HKR()([[0, 1]], [[1.0]])
    with pytest.raises(ValueError, match="1 labels for 2"):
        losses.HKR()([1], [[1.0], [2.0]])


@pytest.mark.parametrize("name", losses.__all__)
def test_config_survives_two_round_trips(name, rng):
    arguments = {"alpha": math.inf} if "HKR" in name else {}
    arguments |= {} if name in ("KR", "MulticlassKR") else {"min_margin": 0.3}
    loss = copy = getattr(losses, name)(**arguments, reduction="sum", name="mine")
    for _ in range(2):
        copy = keras.losses.deserialize(keras.losses.serialize(copy))
    assert (
        copy.get_config() == loss.get_config() == {"name": "mine", "reduction": "sum", **arguments}
    )
    logits = normal(rng, 3, 3)
    assert copy([0, 1, 2], logits) == loss([0, 1, 2], logits)
