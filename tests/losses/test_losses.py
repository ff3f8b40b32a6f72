import math

import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from support import blobs, mlp, normal, scramble

import deel_style_lip as lip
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


# Each loss, with arguments that are not the defaults, and its value by the oracle.
EXAMPLES = {
    "KR": ({}, lambda y, z: oracles.hinge_and_kr(y, z, 0, False)[1]),
    "MulticlassKR": ({}, lambda y, z: oracles.hinge_and_kr(y, z, 0, True)[1]),
    "HingeMargin": ({"min_margin": 0.3}, lambda y, z: oracles.hinge_and_kr(y, z, 0.3, False)[0]),
    "MulticlassHinge": ({"min_margin": 0.3}, lambda y, z: oracles.hinge_and_kr(y, z, 0.3, True)[0]),
    "HKR": (
        {"alpha": math.inf, "min_margin": 0.3},
        lambda y, z: oracles.hinge_and_kr(y, z, 0.3, False)[0],
    ),
    "MulticlassHKR": (
        {"alpha": 3.0, "min_margin": 0.3},
        lambda y, z: np.dot(oracles.hinge_and_kr(y, z, 0.3, True), [3, -1]),
    ),
    "MultiMargin": (
        {"min_margin": 0.7},
        oracles.by_sample(lambda t, r: np.maximum(0, 0.7 - t + r).sum() / (len(r) + 1)),
    ),
    "CategoricalHinge": (
        {"min_margin": 0.7},
        oracles.by_sample(lambda t, r: max(0, 0.7 - t + r.max())),
    ),
    "MulticlassSoftHKR": (
        {"alpha": 4.0, "min_margin": 0.2, "alpha_mean": 0.0, "temperature": 3.0},
        lambda y, z: oracles.soft_hkr(y, z, 4, 0.2, 3 * 0.2 / np.abs(z).mean()),
    ),
    "MulticlassLseHKR": (
        {"alpha": 4.0, "min_margin": 0.6, "penalty": 2.0},
        lambda y, z: oracles.lse_hkr(y, z, 4, 0.6, np.log(3) / 0.6),
    ),
    "TauCategoricalCrossentropy": ({"tau": 7.0}, lambda y, z: oracles.crossentropy(y, 7 * z) / 7),
    "TauSparseCategoricalCrossentropy": (
        {"tau": 0.1},
        lambda y, z: oracles.crossentropy(y, z / 10) * 10,
    ),
    "TauBinaryCrossentropy": (
        {"tau": 7.0},
        lambda y, z: (np.logaddexp(0, 7.0 * z) / 7 - y * z).mean(),
    ),
    "OffsetCrossentropy": (
        {"offset": 3.0, "temperature": 0.25},
        lambda y, z: oracles.crossentropy(y, 4 * (z - 3 * y)) / 4,
    ),
    "RadiusLoss": (
        {"epsilon": 0.5, "temperature": 0.2, "gamma": 0.6, "lip_const": 2.0},
        lambda y, z: oracles.radius_loss(y, z, 2 * np.eye(4), 0.5, 0.2, 0.6),
    ),
}
every_loss = pytest.mark.parametrize("name", EXAMPLES)


def example(name, /, **options):
    return getattr(losses, name)(**EXAMPLES[name][0], **options)


def test_every_public_loss_has_an_example():
    assert set(losses.__all__) == {*EXAMPLES, "LipschitzLoss"}


@every_loss
def test_value_in_each_spelling_and_mode(name, rng):
    y, logits = rng.integers(0, 4, 30), normal(rng, 30, 4)
    hot = np.eye(4)[y]
    loss, expected = example(name), EXAMPLES[name][1](hot, logits.astype(float))
    found = [loss(spelling, logits) for spelling in (y, y[:, None], hot, hot > 0, 2 * hot - 1)]
    found += [tf.function(loss, jit_compile=jit)(y, logits) for jit in (False, True)]
    found.append(tf.function(lambda: example(name)(y, logits))())  # made inside the function
    np.testing.assert_allclose(found, expected, 1e-5, 1e-6)
    assert float(example(name, dtype="float64")(y, logits)) == pytest.approx(expected, 1e-6)

    smooth = 0.9 * hot + 0.025
    expected = EXAMPLES[name][1](smooth, logits) if "Crossentropy" in name else expected
    assert float(loss(smooth, logits)) == pytest.approx(expected, 1e-5, 1e-6)
    for wrong in (y + 4, 3 * hot):
        with pytest.raises(ValueError, match="Labels"):
            loss(wrong, logits)


@every_loss
@pytest.mark.parametrize("scale", [0, 1e4])
def test_a_batch_of_one_with_extreme_logits_is_finite(name, scale):
    logits = tf.constant([[1.0, -1.0, 2.0, 2.0]]) * scale
    for dtype in ("float32", "float16"):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            value = example(name)([1], tf.cast(logits, dtype))
        assert np.isfinite(value) and np.isfinite(tape.gradient(value, logits)).all()


@every_loss
def test_sample_and_class_weights(name, rng):
    model, x, y = mlp(4), normal(rng, 12, 6), np.arange(12) % 4
    weights = np.float32([0.5, 0, 3, 1])
    expected = np.mean(example(name, reduction=None)(y, model(x)) * weights[y])
    assert float(example(name)(y, model(x), weights[y])) == pytest.approx(expected, 1e-5, 1e-6)
    model.compile(keras.optimizers.SGD(0.0), example(name))
    history = model.fit(x, y, class_weight=dict(enumerate(weights)), verbose=0).history
    assert history["loss"][0] == pytest.approx(expected, 1e-5, 1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        losses.HKR(),
        losses.TauBinaryCrossentropy(3),
        losses.OffsetCrossentropy(1),
        losses.RadiusLoss(1),
    ],
)
def test_one_output_takes_each_spelling_with_class_weights(loss, rng):
    model, x, y = mlp(1), normal(rng, 12, 6), np.arange(12) % 2
    expected = float(loss(y, model(x), np.where(y, 0.5, 4)))
    for spelling in (y, y > 0, 2 * y - 1, 2.0 * y[:, None] - 1):
        model.compile(keras.optimizers.SGD(0.0), loss, metrics=["accuracy"])
        history = model.fit(x, spelling, class_weight={0: 4, 1: 0.5}, verbose=0).history
        assert history["loss"][0] == pytest.approx(expected, 1e-5)
        dataset = tf.data.Dataset.from_tensor_slices((x, spelling)).batch(12)
        other = model.fit(dataset, class_weight={-1: 4, 1: 0.5}, shuffle=False, verbose=0).history
        assert other["loss"][0] == pytest.approx(expected, 1e-5)
        assert history["accuracy"][0] == pytest.approx(np.mean((model(x)[:, 0] > 0) == (y > 0)))


def test_cross_entropy_takes_mixed_and_multi_label_targets(rng):
    logits, mixed = normal(rng, 1, 3), np.array([[0.5, 0.5, 0]])
    value = losses.TauCategoricalCrossentropy(1)(mixed, logits)
    assert float(value) == pytest.approx(oracles.crossentropy(mixed, logits), 1e-5)
    value = losses.TauBinaryCrossentropy(1)([[1, 1, -1]], logits)
    assert float(value) == pytest.approx(np.logaddexp(0, logits * [-1, -1, 1]).mean(), 1e-5)
    with pytest.raises(ValueError, match="sum to 1"):
        losses.TauCategoricalCrossentropy(1)([[1, 1, 0]], logits)


@every_loss
@pytest.mark.parametrize("container", [lip.Sequential, keras.Sequential])
def test_trains_and_is_saved_with_its_model(name, container, rng, tmp_path):
    model, (x, y) = container([keras.Input((6,)), *mlp(4).layers]), blobs(rng, 64, classes=4)
    model.compile(keras.optimizers.Adam(0.03), example(name, reduction="sum", name="mine"))
    history = model.fit(x, y, epochs=3, verbose=0).history["loss"]
    assert history[-1] < history[0]
    model.save(tmp_path / "model.keras")
    copy = keras.models.load_model(tmp_path / "model.keras")
    assert copy.loss.get_config() == {"name": "mine", "reduction": "sum", **EXAMPLES[name][0]}
    assert copy.evaluate(x, y, verbose=0) == pytest.approx(model.evaluate(x, y, verbose=0), 1e-6)


def test_the_running_mean_of_soft_hkr_moves_and_is_saved(rng, tmp_path):
    model, (x, y) = mlp(), blobs(rng, 32)
    model.save_weights(tmp_path / "uncompiled.weights.h5")
    model.compile(keras.optimizers.SGD(0.0), losses.MulticlassSoftHKR(4, 0.1, alpha_mean=0.5))
    logits = np.asarray(model(x), float)
    mean = 0.25 * 0.1 + 0.75 * np.abs(logits).mean()
    expected = oracles.soft_hkr(np.eye(3)[y], logits, 4, 0.1, 0.1 / mean)
    assert model.fit(x, y, epochs=2, verbose=0).history["loss"][1] == pytest.approx(expected, 1e-5)
    model.save(tmp_path / "model.keras")
    copy = keras.models.load_model(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="optimizer"):
        copy.load_weights(tmp_path / "uncompiled.weights.h5")
    assert float(copy.loss.current_mean) == pytest.approx(mean, 1e-5)


@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize("policy", ["float32", "float64"])
def test_the_radius_loss_sees_the_class_vectors_and_their_gradient(outputs, policy, rng):
    keras.config.set_dtype_policy(policy)
    head = lip.layers.FrobeniusDense(outputs, use_bias=False, k_coef_lip=2)
    model = scramble(lip.Sequential([keras.Input((3,)), head], k_coef_lip=3), rng)
    x, y = normal(rng, 20, 3), rng.integers(0, max(outputs, 2), 20)
    loss = losses.RadiusLoss(0.5, temperature=0.2, gamma=0.6).for_model(model)

    def oracle(kernel):
        vectors = np.pad(kernel / np.linalg.norm(kernel, axis=0), [(0, 0), (outputs == 1, 0)])
        return oracles.radius_loss(np.eye(max(outputs, 2))[y], x @ vectors, vectors, 0.5, 0.2, 0.6)

    def step():
        with tf.GradientTape() as tape:
            value = loss(y, model(x))
        return value, tape.gradient(value, head.kernel)

    kernel = np.asarray(head.kernel, np.float64)
    for value, gradient in (step(), tf.function(step)()):
        assert float(value) == pytest.approx(oracle(kernel), 1e-5)
        np.testing.assert_allclose(gradient, oracles.central_differences(oracle, kernel), atol=1e-5)


def test_the_radius_loss_has_a_finite_gradient_between_equal_class_vectors(rng):
    head = lip.layers.FrobeniusDense(3, kernel_initializer="ones")
    model, (x, y) = lip.Sequential([keras.Input((6,)), head]), blobs(rng)
    model.compile(keras.optimizers.Adam(0.05), losses.RadiusLoss(0.5))
    model.fit(x, y, epochs=10, verbose=0)
    assert lip.certify(model, x, y).certified_accuracy(0.5) > 0.9


def test_an_assigned_parameter_reaches_a_compiled_step(rng):
    model, (x, y) = mlp(), blobs(rng, 32)
    model.compile("sgd", losses.MulticlassHKR(alpha=1), jit_compile=True)
    for alpha in (1, 5, math.inf):
        model.loss.alpha.assign(alpha)
        expected = float(losses.MulticlassHKR(alpha)(y, model(x)))
        assert model.evaluate(x, y, verbose=0) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: losses.TauBinaryCrossentropy(0), "`tau`"),
        (lambda: losses.RadiusLoss(0), "`epsilon`"),
        (lambda: losses.RadiusLoss(1, gamma=-1), "`gamma`"),
        (lambda: losses.OffsetCrossentropy(1, 0), "`temperature`"),
        (lambda: losses.MulticlassSoftHKR(alpha=0), "`alpha`"),
        (lambda: losses.MulticlassSoftHKR(alpha_mean=1), "`alpha_mean`"),
        (lambda: losses.MulticlassLseHKR(min_margin=0), "`min_margin`"),
        (lambda: losses.MultiMargin()([0], [[1.0]]), "one output per class"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("kind", [lip.Model, keras.Model])
def test_the_radius_loss_of_each_output_has_that_output_s_class_vectors(kind, rng):
    inputs, x, y = keras.Input((3,)), normal(rng, 20, 3), rng.integers(0, 4, 20)
    heads = [lip.layers.FrobeniusDense(4, use_bias=False), keras.layers.Dense(4, use_bias=False)]
    model = scramble(kind(inputs, [keras.layers.Dropout(0.5)(head(inputs)) for head in heads]), rng)
    model.compile(loss=[losses.RadiusLoss(0.5, temperature=0.2, gamma=0.6) for _ in heads])
    kernels = map(np.float64, (heads[0].effective_kernel(), heads[1].kernel))
    expected = sum(oracles.radius_loss(np.eye(4)[y], x @ k, k, 0.5, 0.2, 0.6) for k in kernels)
    assert model.evaluate(x, [y, y], verbose=0)[0] == pytest.approx(expected, 1e-5)


def test_a_radius_loss_without_a_model_says_so():
    with pytest.warns(UserWarning, match="orthonormal.*for_model"):
        losses.RadiusLoss(0.5)([0], [[1.0, 0.0]])
