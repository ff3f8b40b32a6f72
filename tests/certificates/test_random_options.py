"""Whatever options, dtypes and call arguments stock layers get, a radius is refused or true."""

import keras
import numpy as np
import pytest
import random_layers
import runtimes
import tensorflow as tf

import deel_style_lip as lip

REFUSALS = ("Cannot bound", "16 bits", "cannot be converted", "was not kept", "threshold")


def drawn(seed):
    """A model, and points on the steepest line through a point of its decision boundary."""
    draw = random_layers.Draws(np.random.default_rng(seed))
    keras.config.set_dtype_policy(draw.one(*["float32"] * 10, "float64", "mixed_bfloat16"))
    keras.config.set_floatx(draw.one("float32", keras.config.dtype_policy().variable_dtype))
    body = random_layers.features(draw)
    shape, dtype = body.input_shape[1:], body.inputs[0].dtype
    scale = 10.0 ** draw.one(0, 0, 0, 0, -3, -8, -20, 2, 8)
    centre = (scale * (draw.rng.normal(size=(1, *shape)) + draw.one(0, 0, 0, 1e4))).astype(dtype)
    values = np.nan_to_num(np.asarray(body(centre, training=False), np.float64), posinf=0, neginf=0)
    head = keras.layers.Dense(outputs := draw.one(1, 2, 3))
    layers = [keras.Input(shape, dtype=dtype), body, keras.layers.Reshape(values.shape[1:]), head]
    logits = keras.Sequential(layers)
    head.bias.assign(-values[0] @ np.asarray(head.kernel, np.float64))
    with tf.GradientTape() as tape:
        tape.watch(point := tf.constant(centre))
        z = tf.cast(logits(point, training=False), "float64")
        lead = z[:, 0] - (z[:, 1] if outputs > 1 else 0)
    try:
        direction = np.nan_to_num(tape.gradient(lead, point, unconnected_gradients="zero"))
    except (LookupError, tf.errors.OpError):  # not every op has a gradient
        direction = np.zeros_like(centre)
    direction = np.float64(direction if direction.any() else draw.rng.normal(size=centre.shape))
    direction /= np.abs(direction).max()
    lengths = np.concatenate([scale * np.logspace(-8, 3, 70), np.logspace(-30, 30, 30)])
    steps = np.concatenate([[0], lengths, -lengths]).reshape(-1, *[1] * len(shape))
    model = logits
    if outputs > 1 and draw.chance(0.3):
        model = keras.Sequential([*layers, keras.layers.Softmax()])
    model.compile(jit_compile=draw.chance(0.15) and runs_under_xla(model, centre))
    return model, (centre + steps * direction).astype(dtype)


def runs_under_xla(model, x):
    try:
        tf.function(lambda x: model(x, training=False), jit_compile=True)(x)
    except tf.errors.OpError:
        return False
    return True


def unless_refused(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except ValueError as error:
        assert any(words in str(error) for words in REFUSALS), error
        return None


def test_random_options_are_refused_or_true(case, tmp_path):
    model, points = drawn(case)
    claims, answers = [], []
    if certificate := unless_refused(lip.certify, model, points):
        claims.append((certificate.predictions, certificate.radii))
        answers.append(runtimes.decisions(model.predict(points, batch_size=256, verbose=0)))
    for kind in runtimes.FORMATS:
        if run := unless_refused(runtimes.served, kind, model, tmp_path / kind):
            found = run(points)
            assert np.isfinite(found["radius"]).all()
            claims.append((found["prediction"], found["radius"]))
            answers += [found["prediction"], runtimes.decisions(found["logits"])]
    for predictions, radii in claims:
        for seen in answers:
            runtimes.assert_unrefuted(points, predictions, radii, seen)


@pytest.mark.parametrize(
    "seed",
    [936, 1224, 1539, 1612],
    ids=["empty", "softmax under XLA", "float64 LoRA", "integer wrapper"],
)
def test_rare_draws(seed, tmp_path):
    test_random_options_are_refused_or_true(seed, tmp_path)


def test_most_draws_get_radii_that_the_attack_comes_close_to():
    close = 0
    for seed in range(30):
        model, points = drawn(seed)
        if certificate := unless_refused(lip.certify, model, points):
            distances = np.linalg.norm(
                np.float64(points - points[0]).reshape(len(points), -1), axis=1
            )
            close += (certificate.radii > distances / 3).any()
    assert close >= 12
