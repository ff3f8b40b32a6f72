"""Worst cases against linear programs, constructed distributions and attacks, in float64."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy import optimize, special
from support import blobs, cnn, functional, mlp, normal, scramble

import deel_style_lip as lip
from deel_style_lip.dro import robust_error, robust_risk


def linear(rng, outputs, activation=None, features=4):
    model = scramble(functional(layers.Dense(outputs, activation), (features,)), rng)
    kernel, bias = (w.astype(float) for w in model.get_weights())
    if outputs == 1:
        kernel, bias = np.pad(kernel, [(0, 0), (1, 0)]), np.pad(bias, (1, 0))
    return model, kernel, bias


def losses_by_label(z, loss):
    if loss == "crossentropy":
        return -special.log_softmax(z, axis=1)
    rivals = [np.delete(z, label, axis=1).max(axis=1) for label in range(z.shape[1])]
    return np.maximum(0, 1 - z + np.transpose(rivals))


def widest_pair(kernel):
    differences = kernel[:, :, None] - kernel[:, None, :]
    lengths = np.linalg.norm(differences, axis=0)
    rival, own = np.unravel_index(lengths.argmax(), lengths.shape)
    return lengths.max(), rival, own


def dual_program(table, costs, slope, rho):
    """Theorem 2 as it is printed, over λ and one bound for each sample."""
    count, classes = table.shape
    rows = np.hstack([-costs.reshape(-1, 1), -np.repeat(np.eye(count), classes, axis=0)])
    limits = [(slope, None)] + [(None, None)] * count
    return optimize.linprog([rho, *[1 / count] * count], rows, -table.ravel(), bounds=limits)


def test_random_linear_models_equal_the_linear_program(case):
    rng = np.random.default_rng(case)
    outputs, loss = int(rng.choice([1, 2, 3, 6])), ["crossentropy", "hinge"][case % 2]
    squash = "sigmoid" if outputs == 1 else "softmax"
    model, kernel, bias = linear(rng, outputs, squash if case % 3 == 0 else None)
    classes = len(bias)
    x, y = 2 * normal(rng, 12, 4), rng.integers(classes, size=12)
    metric = rng.uniform(0.2, 3, (classes, classes)) if case % 4 < 2 else np.ones((classes,) * 2)
    np.fill_diagonal(metric, 0)
    kappa, radii = rng.choice([0.05, 0.5, 3.0]), [0, 0.01, 0.2, 5]
    options = {"label_metric": metric} if case % 4 < 3 else {}

    found = robust_risk(model, x, y, radii, kappa, loss=loss, batch_size=5, **options)
    table = losses_by_label(x @ kernel + bias, loss)
    for index, rho in enumerate(radii):
        program = dual_program(table, kappa * metric[y], widest_pair(kernel)[0], rho)
        assert found.value[index] == pytest.approx(program.fun, rel=1e-6, abs=1e-6)
        assert rho == 0 or found.multiplier[index] == pytest.approx(program.x[0], rel=1e-5)
    assert found.empirical == found.value[0]
    assert found.at(0.2).value == found.value[2]


@pytest.mark.parametrize("loss", ["crossentropy", "hinge"])
@pytest.mark.parametrize("kappa", [math.inf, 2.0, 0.1])
def test_a_distribution_in_the_ball_comes_within_one_percent(rng, loss, kappa):
    """Labels move by an optimal plan, and what is left sends a speck of mass far away."""
    model, kernel, bias = linear(rng, 3)
    x, y, rho = normal(rng, 30, 4), np.arange(30) % 3, 0.3
    table, (slope, rival, own) = losses_by_label(x @ kernel + bias, loss), widest_pair(kernel)
    costs = np.where(np.eye(3)[y], 0, min(kappa, 1e6))
    gains = (table - slope * costs).ravel()
    same_mass = np.repeat(np.eye(30), 3, axis=1), np.full(30, 1 / 30)
    plan = optimize.linprog(-gains, [costs.ravel()], [0.999 * rho], *same_mass).x.reshape(30, 3)

    speck, sample = 1e-6, plan[:, own].argmax()
    assert plan[sample, own] > speck
    distance = (rho - (plan * costs).sum()) / speck
    far = x[sample] + distance * (kernel[:, rival] - kernel[:, own]) / slope
    far_loss = losses_by_label(far[None] @ kernel + bias, loss)[0, own]
    reached = (plan * table).sum() + speck * (far_loss - table[sample, own])
    bound = robust_risk(model, x, y, rho, kappa, loss=loss).value
    assert 0.99 * bound <= reached <= bound * (1 + 1e-6)


@pytest.mark.parametrize("kind", ["ours", "stock"])
def test_a_deep_model_is_never_below_its_adversarial_risk(rng, kind):
    stock = [layers.Conv2D(3, 3, activation="tanh"), layers.Flatten(), layers.Dense(3)]
    model = cnn() if kind == "ours" else keras.Sequential([keras.Input((8, 8, 2)), *stock])
    (x, y), radii = blobs(rng, 24, (8, 8, 2)), [0.05, 0.5, 3.0]
    plain, found = lip.vanilla_export(model), robust_risk(model, x, y, radii)
    for rho, bound in zip(radii, found.value, strict=True):
        delta = tf.zeros_like(x)
        for _ in range(8):
            with tf.GradientTape() as tape:
                tape.watch(delta)
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(y, plain(x + delta))
            delta += rho * tf.math.l2_normalize(tape.gradient(loss, delta), (1, 2, 3))
            delta = tf.clip_by_norm(delta, rho, (1, 2, 3))
        assert found.empirical < np.mean(loss) <= bound


@pytest.mark.parametrize("outputs", [1, 3, 14])
def test_regression(rng, outputs):
    model = scramble(functional(layers.Dense(outputs)), rng)
    x, y, kernel = normal(rng, 9, 4), normal(rng, 9, outputs), model.get_weights()[0]
    error = np.abs(model(x) - y).mean()
    signs = 1 - 2 * (np.arange(2**outputs)[:, None] >> np.arange(outputs) & 1)
    slope = np.linalg.norm(signs @ kernel.T, axis=1).max() / outputs
    found = robust_risk(model, x, y, 0.5, loss="absolute_error")
    assert found.value >= (error + 0.5 * slope) * (1 - 1e-6)
    assert found.value == pytest.approx(error + 0.5 * slope, rel=1e-6 if outputs < 13 else 0.2)
    noisy = robust_risk(model, x, y, 0.5, 0.01, loss=keras.losses.MeanAbsoluteError())
    assert noisy.value == pytest.approx(error + 50)


def test_several_inputs_and_outputs(rng):
    a, b = keras.Input((2,), name="a"), keras.Input((3, 1), name="b")
    model = keras.Model([a, b], [2 * a, layers.Flatten()(b)])
    x, y = {"b": normal(rng, 7, 3), "a": normal(rng, 7, 2)}, [np.zeros((7, 2)), np.zeros((7, 3))]
    with pytest.raises(ValueError, match="Keras adds up"):
        robust_risk(model, x, y, 1.0, loss="mae")
    found = robust_risk(model, x, y, 1.0, loss="absolute_error")
    assert found.empirical == pytest.approx(np.abs(np.hstack([2 * x["a"], x["b"]])).mean())
    assert found.multiplier >= math.sqrt(2 * 4 + 3) / 5
    with pytest.raises(ValueError, match="2 arrays"):
        robust_risk(model, x["a"], y, 1.0, loss="absolute_error")


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        (keras.losses.SparseCategoricalCrossentropy(from_logits=True), 3),
        (keras.losses.BinaryCrossentropy(from_logits=True), 1),
        (keras.losses.Hinge(), 1),
        (lip.losses.TauCategoricalCrossentropy(4), 3),
        (lip.losses.TauBinaryCrossentropy(4), 1),
        (lip.losses.OffsetCrossentropy(1.5), 3),
        (lip.losses.CategoricalHinge(0.7), 3),
        (lip.losses.HingeMargin(0.7), 1),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_sample_risk_is_what_the_loss_object_gives(rng, loss, outputs):
    model, (x, y) = mlp(outputs, k_coef_lip=3), blobs(rng, 20, classes=max(outputs, 2))
    found = robust_risk(model, tf.data.Dataset.from_tensors((x, y)), None, 0.1, loss=loss)
    labels = y.astype("float32").reshape(-1, 1)
    assert found.empirical == pytest.approx(float(loss(labels, model(x))), rel=1e-5)
    head = np.asarray(model.layers[-1].effective_kernel())
    slope = widest_pair(head)[0] if outputs > 1 else 1
    assert found.value == pytest.approx(found.empirical + 0.3 * slope, rel=1e-4)


class Doubled(keras.losses.Hinge):
    def call(self, y_true, y_pred):
        return 2 * super().call(y_true, y_pred)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "mse"}, "No Lipschitz constant.*'mse'"),
        ({"loss": lip.losses.MulticlassHKR(10)}, "No Lipschitz constant.*MulticlassHKR"),
        ({"loss": Doubled()}, "No Lipschitz constant.*Doubled"),
        ({"loss": lambda y, z: z}, "No Lipschitz constant"),
        ({"loss": keras.losses.CategoricalCrossentropy(label_smoothing=0.1)}, "label_smoothing"),
        ({"loss": keras.losses.CategoricalHinge(reduction="sum")}, "reduction"),
        ({"loss": "binary_crossentropy"}, "for one output"),
        ({"loss": "mae"}, "3 finite number"),
        ({"loss": "mae", "label_metric": [[0]]}, "regression takes no"),
        ({"rho": [0.1, -1]}, "`rho`.*-1"),
        ({"kappa": 0}, "`kappa`"),
        ({"label_metric": np.ones((2, 2))}, "each two of the 3"),
        ({"label_metric": np.zeros((3, 3))}, "above 0 elsewhere"),
        ({"y": None}, "needs labels"),
        ({"y": [0, 3]}, "class numbers from 0 to 2"),
    ],
)
def test_what_is_refused(options, message):
    given = {"x": np.ones((2, 4)), "y": [0, 1], "rho": 0.1, **options}
    with pytest.raises(ValueError, match=message):
        robust_risk(functional(layers.Dense(3)), **given)


@pytest.mark.parametrize(("p", "kappa"), [(1, math.inf), (2, math.inf), (1, 0.3), (3, 0.8)])
def test_the_worst_error_equals_the_linear_program(rng, p, kappa):
    model, kernel, bias = linear(rng, 3)
    x = normal(rng, 40, 4)
    z = x @ kernel + bias
    y = np.where(np.arange(40) < 35, z.argmax(axis=1), (z.argmax(axis=1) + 1) % 3)
    lengths = np.linalg.norm(kernel.T[y][:, None] - kernel.T, axis=2)
    leads = z[np.arange(40), y][:, None] - z
    radii = np.min(leads / np.where(lengths > 0, lengths, 1), 1, initial=9, where=lengths > 0)
    prices = np.clip(radii, 0, kappa) ** p
    rhos = [0, 0.02, 0.3, 50]
    for rho, found in zip(rhos, robust_error(model, x, y, rhos, kappa, p=p).value, strict=True):
        truth = -optimize.linprog(-np.ones(40), [prices], [40 * rho**p], bounds=(0, 1)).fun / 40
        assert truth - 1e-9 <= found <= truth + 1e-4


def test_the_worst_error_of_a_constant_model_moves_only_with_labels():
    model = functional(layers.Dense(2, kernel_initializer="zeros"))
    model.layers[-1].bias.assign([1.0, 0.0])
    x, y = np.ones((4, 4)), [0, 0, 0, 1]
    assert robust_error(model, x, y, 1.0).value == pytest.approx(0.25)
    assert robust_error(model, x, y, 1.0, 2.0, label_metric=[[0, 2], [9, 0]]).value == 0.5
    assert robust_risk(model, x, y, 1.0, loss="hinge").value == 0.5


KERAS = keras.losses
LOGITS = KERAS.CategoricalCrossentropy(from_logits=True)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("outputs", "activation", "loss", "soft"),
    [
        (3, None, LOGITS, True),
        (3, "softmax", KERAS.CategoricalCrossentropy(), True),
        (1, "sigmoid", KERAS.BinaryCrossentropy(), True),
        (3, None, lip.losses.TauCategoricalCrossentropy(3), True),
        (3, None, KERAS.CategoricalHinge(), False),
        (3, None, KERAS.MeanAbsoluteError(), True),
    ],
)
def test_it_bounds_the_very_loss_that_keras_computes(
    outputs, activation, loss, soft, weighted, rng
):
    model, x = linear(rng, outputs, activation)[0], normal(rng, 12, 4)
    mixed = rng.dirichlet(np.ones(max(outputs, 2)), 12)[:, :outputs]
    y = np.float32(mixed if soft else np.eye(outputs)[mixed.argmax(1)])
    weights = np.float32(rng.uniform(0, 3, 12) if weighted else np.ones(12))
    found = robust_risk(model, iter([(x, y, weights)]), None, 0.05, loss=loss, batch_size=5)
    assert found.empirical == pytest.approx(float(loss(y, model(x), weights)), rel=1e-5)
    with tf.GradientTape() as tape:
        tape.watch(point := tf.constant(x))
        value = loss(y, model(point), weights)
    slopes = tape.gradient(value, point).numpy()
    steepest = np.linalg.norm(slopes, axis=1).argmax()  # which gets the whole budget
    x[steepest] += 12 * 0.05 * slopes[steepest] / np.linalg.norm(slopes[steepest])
    assert found.empirical < float(loss(y, model(x), weights)) <= found.value * (1 + 1e-6)


def test_the_zero_of_keras_s_hinge_is_a_rival():
    model = functional(layers.Dense(2, kernel_initializer="ones"), (1,))
    found = robust_risk(model, [[0.0]], [0], 1.0, loss=KERAS.CategoricalHinge())
    assert found.value == pytest.approx(
        float(KERAS.CategoricalHinge()(np.eye(2)[:1], model(-np.ones((1, 1)))))
    )


def test_weights_move_with_labels(rng):
    (model, kernel, bias), x, y = linear(rng, 3), normal(rng, 12, 4), np.arange(12) % 3
    weights = np.sort(rng.uniform(0, 3, 12))
    table = losses_by_label(x @ kernel + bias, "crossentropy") * weights[:, None]
    expected = dual_program(
        table, 0.2 * (1 - np.eye(3))[y], widest_pair(kernel)[0] * weights.max(), 0.1
    )
    found = robust_risk(model, iter([(x, y, weights)]), None, 0.1, 0.2, batch_size=4)
    assert found.value == pytest.approx(expected.fun, rel=1e-6)


@pytest.mark.parametrize(
    ("ending", "y", "options", "message"),
    [
        (lambda z: z, [0], {"loss": "sparse_categorical_crossentropy"}, "from_logits=True"),
        (ops.softmax, [0], {"loss": LOGITS}, "takes logits"),
        (ops.sigmoid, [0], {}, "takes logits"),
        (lambda z: (ops.softmax(z) + ops.softmax(2 * z)) / 2, [0], {}, "takes logits"),
        (lambda z: z, [[0.9, 0.1]], {"loss": "hinge"}, "Soft labels"),
        (lambda z: z, [[0.9, 0.1]], {"kappa": 1}, "Soft labels"),
        (lambda z: z, [[1, -1]], {"loss": LOGITS}, "-1"),
        (lambda z: z, [0], {"loss": KERAS.CategoricalCrossentropy(True, axis=0)}, "`axis`"),
    ],
)
def test_a_loss_that_keras_would_compute_otherwise_is_refused(ending, y, options, message):
    with pytest.raises(ValueError, match=message):
        robust_risk(functional(ending, (2,)), [[8.0, 0.0]], y, 0.1, **options)
