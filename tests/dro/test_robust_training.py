import math

import keras
import numpy as np
import pytest
from keras import layers
from support import blobs, functional, mlp, normal, scramble

import deel_style_lip as lip
from deel_style_lip.dro import RobustModel, penalty, robust_risk
from deel_style_lip.layers.unconstrained import PadConv2D

LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def stock(outputs=3, activation=None):
    hidden = [layers.Dense(8, "relu"), layers.Dense(5, "sigmoid")]
    return keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(outputs, activation)])


def objective(model, x, y, loss=LOGITS, weights=None, **options):
    robust = RobustModel(model, iterations=60, **options)
    robust.compile("sgd", loss)
    return float(robust.compute_loss(x, y, robust(x), weights, training=False))


@pytest.mark.parametrize("form", ["pairwise", "product", "sum"])
def test_the_penalties_are_equations_7_and_8(rng, form):
    model, (x, y) = scramble(stock(), rng), blobs(rng, 16)
    kernels = [w.astype(float) for w in model.get_weights()[::2]]
    sigmas = np.array([np.linalg.norm(kernel, 2) for kernel in kernels])
    pair = max(np.linalg.norm(a - b) for a in kernels[-1].T for b in kernels[-1].T)
    expected = {
        "pairwise": sigmas[:2].prod() * pair,
        "product": math.sqrt(2) * sigmas.prod(),
        "sum": math.sqrt(2) * np.mean(sigmas**3),
    }[form] / 4  # the sigmoid's slope
    total = objective(model, x, y, rho=0.1, penalty=form)
    assert total == pytest.approx(float(LOGITS(y, model(x))) + 0.1 * expected, rel=1e-4)


@pytest.mark.parametrize(
    ("outputs", "activation", "loss", "options"),
    [
        (3, None, LOGITS, {"kappa": 0.05}),
        (3, None, LOGITS, {"kappa": 0.1, "label_metric": [[0, 1, 3], [1, 0, np.inf], [3, 1, 0]]}),
        (3, "softmax", "sparse_categorical_crossentropy", {"kappa": 0.3}),
        (1, "sigmoid", "binary_crossentropy", {"kappa": 0.05}),
        (1, None, "hinge", {"kappa": 0.05}),
        (1, None, "mae", {"kappa": 0.01}),
    ],
)
@pytest.mark.parametrize("rho", [0.004, 0.3])
def test_a_batch_has_the_objective_of_theorem_2(rng, outputs, activation, loss, options, rho):
    model = scramble(stock(outputs, activation), rng)
    x, y = blobs(rng, 16, classes=max(outputs, 2))
    y = y.astype("float32")[:, None]
    expected = robust_risk(model, x, y, rho, loss=loss, **options).value
    assert objective(model, x, y, loss, rho=rho, **options) == pytest.approx(expected, rel=2e-4)


def test_the_gradient_with_label_costs_is_that_of_the_exact_risk(rng):
    model, (x, y) = scramble(functional(layers.Dense(3), (6,)), rng), blobs(rng, 16)
    robust = RobustModel(model, 0.013, 0.1)
    robust.compile(keras.optimizers.SGD(1.0), LOGITS)
    start, direction = model.get_weights(), normal(rng, 6, 3)
    robust.train_on_batch(x, y)
    along = ((start[0] - model.get_weights()[0]) * direction).sum()
    risks = []
    for step in (-2e-3, 2e-3):
        model.set_weights([start[0] + step * direction, start[1]])
        risks.append(robust_risk(model, x, y, 0.013, 0.1).value)
    assert along == pytest.approx((risks[1] - risks[0]) / 4e-3, rel=5e-3)


def test_the_penalty_covers_every_kind_of_layer_in_one_call(rng, monkeypatch):
    def body(x):
        x = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(x))
        branch = layers.PReLU()(layers.SeparableConv2D(4, 1, depth_multiplier=2)(x))
        x = layers.DepthwiseConv2D(2, strides=2)(x + 0.5 * branch)
        x = lip.layers.ResidualMerge()([x, PadConv2D(4, 1)(x)])
        x = lip.layers.SpectralConv2D(4, 1, k_coef_lip=2)(layers.Conv2D(4, 1, groups=2)(x))
        return lip.layers.FrobeniusDense(3)(layers.Flatten()(x))

    model, (x, y) = functional(body, (4, 4, 2)), blobs(rng, 4, (4, 4, 2))
    model.set_weights([np.abs(w + normal(rng, *w.shape)) for w in model.get_weights()])
    gamma, _, _, variance = model.layers[2].weights  # if equal, the bound too takes them apart
    gamma.assign(np.full(4, 1.5)), variance.assign(np.full(4, 0.5))
    robust, calls = RobustModel(model, 1.0, iterations=60), []
    robust.compile("sgd", LOGITS)
    iterate = lip.linalg.power_iteration
    monkeypatch.setattr(
        penalty.linalg, "power_iteration", lambda *a: calls.append(a) or iterate(*a)
    )
    found = float(robust.compute_loss(x, y, robust(x), training=False))
    assert len(calls) == 1
    assert 0.999 <= found / robust_risk(model, x, y, 1.0).value < 3
    with pytest.raises(ValueError, match="chain"):
        RobustModel(model, 1.0, penalty="sum")


@pytest.mark.parametrize(("form", "jit"), [("pairwise", False), ("product", True), ("sum", False)])
def test_fit_lowers_the_robust_risk_of_the_model_inside(rng, form, jit):
    x, y = blobs(rng, 128)
    risks, start = [], stock().get_weights()
    for rho in (0.0, 0.3):
        model = stock()
        model.set_weights(start)
        robust = RobustModel(model, rho, penalty=form)
        rate = keras.optimizers.schedules.CosineDecay(0.08, 60)
        robust.compile(keras.optimizers.Adam(rate), LOGITS, metrics=["accuracy"], jit_compile=jit)
        logs = robust.fit(x, y, epochs=15, verbose=0).history
        risks.append(robust_risk(model, x, y, 0.3))
    assert risks[1].value < risks[0].value / 2
    assert logs["accuracy"][-1] > 0.95
    assert robust.evaluate(x, y, return_dict=True, verbose=0)["slope"] > 0.9 * risks[1].multiplier


def test_saving_and_evaluating_keep_the_state(rng, tmp_path):
    x, y = blobs(rng, 32)
    robust = RobustModel(stock(), 0.05, 0.5, label_metric=1 - np.eye(3))
    robust.compile("adam", LOGITS)
    robust.train_on_batch(x, y)
    before = robust.get_weights()
    robust.evaluate(x, y, verbose=0)
    np.testing.assert_equal(robust.get_weights(), before)
    robust.save(tmp_path / "robust.keras")
    loaded = keras.models.load_model(tmp_path / "robust.keras")
    for model in (robust, loaded):
        model.train_on_batch(x, y)
    for a, b in zip(robust.get_weights(), loaded.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)
    np.testing.assert_array_equal(lip.certify(robust, x).radii, lip.certify(robust.model, x).radii)


def test_a_constrained_model_has_no_norms_to_estimate(rng):
    model, (x, y) = mlp(k_coef_lip=2), blobs(rng, 16)
    loss = lip.losses.TauCategoricalCrossentropy(3)
    expected = robust_risk(model, x, y, 0.1, 0.2, loss=loss).value
    assert objective(model, x, y, loss, rho=0.1, kappa=0.2) == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize(
    ("activation", "loss", "message"),
    [
        (None, "mse", "No Lipschitz constant"),
        (None, "sparse_categorical_crossentropy", "from_logits=True"),
        ("sigmoid", "sparse_categorical_crossentropy", "does not end in a softmax"),
        ("softmax", "categorical_hinge", "takes logits"),
        (None, "hinge", "categorical_hinge"),
    ],
)
def test_a_loss_that_does_not_fit_the_model_is_refused(activation, loss, message):
    with pytest.raises(ValueError, match=message):
        RobustModel(stock(activation=activation), 0.1).compile("adam", loss)


@pytest.mark.parametrize("kappa", [math.inf, 0.1])
@pytest.mark.parametrize(
    "loss", [keras.losses.CategoricalCrossentropy(True), keras.losses.CategoricalHinge()]
)
def test_weights_count_as_in_the_robust_risk(loss, kappa, rng):
    model, (x, y) = scramble(stock(), rng), blobs(rng, 16)
    y, weights = np.eye(3, dtype="float32")[y], np.float32(rng.uniform(0, 3, 16))
    expected = robust_risk(model, iter([(x, y, weights)]), None, 0.02, kappa, loss=loss).value
    assert objective(model, x, y, loss, weights, rho=0.02, kappa=kappa) == pytest.approx(
        expected, rel=2e-4
    )


def test_soft_labels_cannot_be_changed_at_a_cost():
    x, y, loss = (
        np.ones((1, 6)),
        np.float32([[0.8, 0.1, 0.1]]),
        keras.losses.CategoricalCrossentropy(True),
    )
    with pytest.raises(ValueError, match="Soft labels"):
        objective(stock(), x, y, loss, rho=0.1, kappa=1)


def test_weights_that_the_penalty_cannot_follow_are_refused():
    with pytest.raises(ValueError, match="No penalty.*'culprit'"):
        RobustModel(functional(layers.EinsumDense("ab,bc->ac", 3, name="culprit")), 0.1)
