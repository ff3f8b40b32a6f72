import keras
import numpy as np
import oracles
import pytest
from support import blobs, cnn, functional, mlp, normal

import deel_style_lip as lip
from deel_style_lip import layers, metrics


def leads(hot, logits):
    return logits[hot > 0] - np.where(hot > 0, -np.inf, logits).max(axis=1)


def signed(hot, logits):
    return (2 * hot - 1) * logits


# Each metric, its arguments, and its value for each sample.
EXAMPLES = [
    ("SignAccuracy", {}, lambda y, z: (signed(y, z) > 0).all(axis=1)),
    (
        "BinaryProvableRobustAccuracy",
        {"epsilon": 0.1, "lip_const": 3},
        lambda y, z: (signed(y, z) > 0.3).mean(axis=1),
    ),
    ("BinaryProvableAvgRobustness", {}, lambda y, z: np.maximum(signed(y, z), 0).mean(axis=1)),
    (
        "BinaryProvableAvgRobustness",
        {"lip_const": 2, "negative_robustness": True},
        lambda y, z: signed(y, z).mean(axis=1) / 2,
    ),
    ("CategoricalProvableRobustAccuracy", {"epsilon": 0.2}, lambda y, z: leads(y, z) > 0.4),
    (
        "CategoricalProvableRobustAccuracy",
        {"epsilon": 0.1, "lip_const": 2, "disjoint_neurons": False},
        lambda y, z: leads(y, z) > 0.2 * np.sqrt(2),
    ),
    ("CategoricalProvableAvgRobustness", {}, lambda y, z: np.maximum(leads(y, z), 0) / 2),
    (
        "CategoricalProvableAvgRobustness",
        {"lip_const": 3, "disjoint_neurons": False, "negative_robustness": True},
        lambda y, z: leads(y, z) / (3 * np.sqrt(2)),
    ),
    ("KR", {}, None),
    ("MulticlassKR", {}, None),
]


def test_every_public_metric_has_an_example():
    """`FromLogits` has its own, in training/test_thresholds.py."""
    assert set(metrics.__all__) == {"FromLogits", *(name for name, _, _ in EXAMPLES)}


@pytest.mark.parametrize(("name", "arguments", "per_sample"), EXAMPLES)
def test_the_value_is_that_of_the_whole_data(name, arguments, per_sample, rng, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Identity()])
    y, weights = np.sort(rng.integers(0, 3, 41)), rng.integers(0, 4, 41)
    hot = np.eye(3)[y]
    logits = normal(rng, 41, 3) + hot.astype("float32")
    repeated = [np.repeat(array, weights, axis=0) for array in (hot, logits)]
    expected = (
        per_sample(*repeated).mean() if per_sample else oracles.hinge_and_kr(*repeated, 0, True)[1]
    )

    metric = getattr(metrics, name)(**arguments, name="watched")
    assert isinstance(metric, keras.metrics.Metric) and float(metric.result()) == 0
    model.compile(loss=lip.losses.HKR(), weighted_metrics=[metric])
    model.save(tmp_path / "model.keras")
    copy = keras.models.load_model(tmp_path / "model.keras")
    for subject, labels, size in [(model, y, 1), (model, y, 8), (copy, 2 * hot - 1, 41)]:
        logs = subject.evaluate(logits, labels, size, 0, weights * 1.0, return_dict=True)
        assert logs["watched"] == pytest.approx(expected, 1e-5)
    with pytest.raises(ValueError, match="Labels"):
        metric.update_state(y + 3, logits)


def test_binary_labels_of_any_shape_agree():
    y, logits = np.array([1, 0, 0, 1]), np.float32([[1], [-1], [1], [0.1]])
    for spelling in (y, y[:, None], y > 0, 2 * y - 1):
        assert float(metrics.BinaryProvableRobustAccuracy(0.5)(spelling, logits)) == 0.5
    with pytest.raises(ValueError, match="one output per class"):
        metrics.CategoricalProvableAvgRobustness()(y, logits)


def test_a_monitor_never_claims_more_than_the_certificate(rng):
    model, (x, y) = mlp(), blobs(rng)
    watched = [
        metrics.CategoricalProvableRobustAccuracy(1.5),
        metrics.CategoricalProvableAvgRobustness,
    ]
    model.compile(keras.optimizers.Adam(0.02), lip.losses.MulticlassHKR(), metrics=watched)
    stop = keras.callbacks.EarlyStopping("CategoricalProvableAvgRobustness", patience=3)
    model.fit(x, y, epochs=10, callbacks=[stop], verbose=0)
    _, accuracy, radius = model.evaluate(x, y, verbose=0)
    certificate = lip.certify(model, x, y)
    assert 0.2 < accuracy <= certificate.certified_accuracy(1.5)
    assert 1 < radius <= certificate.radii.mean()


def stack(*body, shape=(4,), **options):
    return lip.Sequential([keras.Input(shape), *body], **options)


def graph_of(function):
    plain = functional(function)
    return lip.Model(plain.input, plain.output)


def frozen_dense(scale):
    start = keras.initializers.Identity(scale)
    return keras.layers.Dense(4, kernel_initializer=start, trainable=False)


def held(**options):
    return lip.constraints.SpectralConstraint(**options)


EACH, WHOLE = {"disjoint_neurons": True}, {"disjoint_neurons": False}
ASSUMPTIONS = [
    (mlp, EACH, None),
    (cnn, EACH, None),
    (mlp, WHOLE, "disjoint_neurons=True"),
    (lambda: mlp(2), WHOLE, "disjoint_neurons=True"),
    (lambda: stack(layers.SpectralDense(3)), WHOLE, None),
    (lambda: mlp(k_coef_lip=3), EACH, "keep only 3: pass"),
    (lambda: mlp(k_coef_lip=3), {"lip_const": 3}, None),
    (lambda: stack(layers.SpectralDense(3, "gelu")), WHOLE, "disjoint_neurons=True"),
    (lambda: stack(layers.FrobeniusDense(3, "gelu")), EACH, "keep only"),
    (lambda: stack(layers.FrobeniusDense(9), layers.FrobeniusDense(3)), EACH, "keep only 3"),
    (lambda: stack(keras.layers.Dense(3, kernel_initializer="zeros", name="d")), EACH, "layer 'd'"),
    (lambda: stack(keras.layers.BatchNormalization(name="b")), EACH, "layer 'b'"),
    (lambda: stack(keras.layers.LayerNormalization()), EACH, "assumes a constant.*Cannot bound"),
    (lambda: stack(frozen_dense(1)), WHOLE, None),
    (lambda: stack(frozen_dense(2)), WHOLE, "keep only 2"),
    (lambda: stack(keras.layers.Dense(3, kernel_constraint=held())), WHOLE, None),
    (
        lambda: stack(
            keras.layers.Conv1D(3, 4, kernel_constraint=held(strides=4)),
            keras.layers.Flatten(),
            shape=(8, 1),
        ),
        WHOLE,
        "keep only 2",
    ),
    (
        lambda: stack(
            layers.unconstrained.PadConv2D(1, 1, name="p"), keras.layers.Flatten(), shape=(2, 2, 1)
        ),
        EACH,
        "layer 'p'",
    ),
    (lambda: graph_of(lambda x: x + layers.SpectralDense(4)(x)), WHOLE, "keep only 2"),
    (lambda: graph_of(lambda x: layers.ResidualMerge()([x, layers.SLLDense(4)(x)])), WHOLE, None),
    (lambda: graph_of(lambda x: layers.ResidualMerge(0.99)([x, 2 * x])), WHOLE, "keep only 2"),
    (
        lambda: graph_of(
            lambda x: keras.layers.Concatenate()([layers.FrobeniusDense(1)(x) for _ in range(5)])
        ),
        EACH,
        None,
    ),
    (lambda: lip.Sequential([layers.SpectralDense(3)]), EACH, "keras.Input"),
]


@pytest.mark.parametrize(("make", "arguments", "message"), ASSUMPTIONS)
def test_an_assumption_must_hold_for_any_weights(make, arguments, message):
    model, metric = make(), metrics.CategoricalProvableRobustAccuracy(**arguments)
    if message is None:
        model.compile(loss="mse", metrics=[metric])
    else:
        with pytest.raises(ValueError, match=message):
            model.compile(loss="mse", weighted_metrics=[metric])
    assert model.compiled == (message is None)


def test_a_binary_monitor_refuses_a_probability():
    with pytest.raises(ValueError, match="probability"):
        stack(layers.FrobeniusDense(1, "sigmoid")).compile(
            metrics=[metrics.BinaryProvableAvgRobustness]
        )


def test_each_output_answers_for_its_own_metrics():
    heads = layers.FrobeniusDense(1, name="held"), keras.layers.Dense(1, name="loose")
    model = graph_of(lambda x: [head(x) for head in heads])
    metric = metrics.BinaryProvableRobustAccuracy()
    for good, bad in [({"held": metric}, {"loose": [metric]}), ([[metric], []], ["mae", metric])]:
        model.compile(metrics=good)
        with pytest.raises(ValueError, match="'loose'"):
            model.compile(metrics=bad)


def test_a_model_whose_frozen_weights_meet_the_assumption_loads(tmp_path):
    model = stack(frozen_dense(5))
    model.set_weights([np.eye(4), np.zeros(4)])
    model.compile(loss="mse", metrics=[metrics.CategoricalProvableAvgRobustness()])
    model.save(tmp_path / "model.keras")
    assert keras.models.load_model(tmp_path / "model.keras").compiled


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_plain_keras_model_is_checked_when_it_runs(eagerly):
    def share(layer):
        model = functional(layer, (2,))
        metric = metrics.CategoricalProvableRobustAccuracy(0.5)
        model.compile(loss="mse", metrics=[metric], run_eagerly=eagerly)
        return model.evaluate(np.float32([[2, 0]]), np.float32([[1, 0]]), verbose=0)[1]

    assert share(layers.SpectralDense(2, kernel_initializer="identity")) == 1
    with pytest.raises(ValueError, match="nothing holds the constant of layer 'free'"):
        share(keras.layers.Dense(2, name="free"))
