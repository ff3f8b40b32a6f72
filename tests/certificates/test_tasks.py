"""Labels, pixels, regression, thresholds and tolerances, against exact values and `predict`."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy import special
from support import functional, mlp, normal, scramble

import deel_style_lip as lip
from deel_style_lip.data.schema import Column
from deel_style_lip.data.task import Settings

DUAL = {"l2": 2, "l1": np.inf, "linf": 1}
TOLERANCES = [None, 0.25, [0.5, 18, 0, 1e-3]]


def linear(rng, *after, outputs=3, shape=(4,)):
    model = scramble(keras.Sequential([keras.Input(shape), layers.Dense(outputs), *after]), rng)
    return model, *(np.float64(w) for w in model.get_weights())


def lengths(vectors, tolerance, norm):
    scaled = vectors * np.reshape(1 if tolerance is None else tolerance, (-1, 1))
    return np.linalg.norm(scaled, DUAL[norm], axis=0)


def assert_just_below(found, exact, slack=2e-3):
    assert (found <= exact).all()
    np.testing.assert_allclose(found, exact, rtol=1e-4, atol=slack)


@pytest.mark.parametrize("norm", DUAL)
@pytest.mark.parametrize("tolerance", TOLERANCES)
def test_a_linear_model_gets_its_exact_certificates(norm, tolerance, rng):
    (model, kernel, bias), x = linear(rng), normal(rng, 30, 4)
    z, options = x @ kernel + bias, {"norm": norm, "tolerance": tolerance}
    exact = [
        min(
            (row.max() - row[j])
            / lengths(kernel[:, [row.argmax()]] - kernel[:, [j]], tolerance, norm)[0]
            for j in range(3)
            if j != row.argmax()
        )
        for row in z
    ]
    assert_just_below(lip.certify(model, x, **options).radii, exact)

    slopes, thresholds = lengths(kernel, tolerance, norm), [0.3, -2, 0]
    labels = lip.certify(model, x, task="labels", threshold=thresholds, **options)
    np.testing.assert_array_equal(labels.predictions, z > thresholds)
    assert_just_below(labels.radii, np.abs(z - thresholds) / slopes)

    lower, upper = lip.certify(model, x, task="regression", **options).interval(0.5)
    assert_just_below(lower, z - 0.5 * slopes)
    assert_just_below(-upper, -z - 0.5 * slopes)


@pytest.mark.parametrize("threshold", [None, 0.9, 1e-4])
def test_a_threshold_after_a_sigmoid_is_a_probability(threshold, rng):
    (model, kernel, bias), x = (
        linear(rng, layers.Activation("sigmoid"), outputs=1),
        3 * normal(rng, 50, 4),
    )
    found = lip.certify(model, x, threshold=threshold)
    np.testing.assert_array_equal(
        found.predictions, model.predict(x, verbose=0)[:, 0] > (threshold or 0.5)
    )
    exact = np.abs(x @ kernel + bias - special.logit(threshold or 0.5))[:, 0] / np.linalg.norm(
        kernel
    )
    assert_just_below(found.radii, exact, slack=1e-2)


def test_a_threshold_that_float32_cannot_tell_from_one_gets_no_radius(rng):
    model, *_ = linear(rng, layers.Activation("sigmoid"), outputs=1)
    assert not lip.certify(model, 100 * normal(rng, 20, 4), threshold=1 - 1e-8).radii.any()


def test_a_threshold_makes_any_probability_certifiable(rng):
    model, *_ = linear(rng, layers.Activation("sigmoid"), layers.Rescaling(100), outputs=1)
    x = normal(rng, 50, 4)
    with pytest.raises(ValueError, match="threshold"):
        lip.certify(model, x)
    found = lip.certify(model, x, threshold=70)
    np.testing.assert_array_equal(found.predictions, model.predict(x, verbose=0)[:, 0] > 70)
    assert found.median_radius > 0.1


def test_columns_in_very_different_units_lose_little_to_rounding(rng):
    deviations, means = np.array([1e-3, 5e2, 1, 1e6]), np.array([0.01, 3e3, 0, 1e7])
    x = (means + deviations * normal(rng, 40, 4)).astype("float32")
    scaling = layers.Normalization(mean=means, variance=deviations**2)
    model = keras.Sequential([keras.Input((4,)), scaling, layers.Dense(1)])
    kernel = np.float64(model.layers[-1].kernel)
    exact = np.abs((x - means) / deviations @ kernel)[:, 0] / np.linalg.norm(kernel / 10)
    assert_just_below(lip.certify(model, x, tolerance=deviations / 10).radii, exact)


def test_outputs_in_very_different_units_each_get_their_own_allowance(rng):
    scales = np.array([1e6, 1e-3, 1, 30])
    back = layers.Normalization(mean=5 * scales, variance=scales**2, invert=True)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4), back, layers.Reshape((2, 2))])
    x, kernel = normal(rng, 20, 4), np.float64(model.layers[0].kernel)
    lower, upper = lip.certify(model, x, task="regression").interval(0.1)
    exact = (0.1 * np.linalg.norm(kernel, axis=0) * scales).reshape(2, 2)
    np.testing.assert_allclose((upper - lower) / 2, np.broadcast_to(exact, lower.shape), rtol=5e-3)
    for sign, j in itertools.product((-1, 1), range(4)):
        moved = model.predict(
            x + sign * 0.1 * kernel[:, j] / np.linalg.norm(kernel[:, j]), verbose=0
        )
        assert ((lower <= moved) & (moved <= upper)).all()


def test_the_pixels_of_a_linear_model_share_the_budget_exactly(rng):
    (model, kernel, bias), x = linear(rng, shape=(3, 2, 4)), normal(rng, 6, 3, 2, 4)
    z = (x @ kernel + bias).reshape(6, 6, 3)
    gaps = np.linalg.norm(kernel[:, :, None] - kernel[:, None], axis=0)[z.argmax(-1)]
    exact = np.where(gaps > 0, (z.max(-1, keepdims=True) - z) / gaps.clip(1e-9), np.inf).min(-1)
    y = z.argmax(-1).reshape(6, 3, 2)
    y[:, 0, 0] = 255
    found = lip.certify(model, x, y, task="pixels", ignore_class=255)
    assert_just_below(found.radii.reshape(6, 6), exact)
    for epsilon in (0.3, 0.8, 2):
        subsets = [s for n in range(6) for s in itertools.combinations(range(1, 6), n)]
        lost = [
            max(len(s) for s in subsets if np.linalg.norm(row[[*s]]) <= epsilon) for row in exact
        ]
        assert found.certified_accuracy(epsilon) == pytest.approx(1 - sum(lost) / 30)
        assert found.certified_accuracy(epsilon, shared=False) == (exact[:, 1:] > epsilon).mean()


@pytest.mark.parametrize("channels", [1, 2])
def test_pixels_that_read_the_same_features_all_turn_at_once(channels):
    dense = layers.Dense(
        16 * channels,
        kernel_initializer=lambda shape, dtype: np.resize([1.0, -1][:channels], shape),
    )
    model = keras.Sequential([keras.Input((1,)), dense, layers.Reshape((4, 4, channels))])
    y = np.full((1, 4, 4), 2 - channels)
    found = lip.certify(model, [[1.0]], y, task="pixels")
    assert found.certified_accuracy(1.001) == 0 < found.certified_accuracy(0.9)


def test_pixels_with_their_channels_first(rng):
    convolution = lip.layers.SpectralConv2D(3, 1, data_format="channels_first")
    model = keras.Sequential([keras.Input((2, 4, 5)), convolution, layers.Softmax(1)])
    x = normal(rng, 3, 2, 4, 5)
    y = model.predict(x, verbose=0).argmax(axis=1)
    assert lip.certify(model, x, y).accuracy == 1
    assert lip.attacks.attack(model, x, y, epsilon=1.0, effort=0.2).attacked_accuracy < 1
    model = keras.Sequential([keras.Input((2, 4, 5)), convolution, layers.Rescaling(2)])
    with pytest.raises(ValueError, match="classes"):
        lip.certify(model, x, task="pixels")


def test_several_inputs_count_as_one_vector(rng):
    a, b = keras.Input((2,), name="a"), keras.Input((1, 2), name="b")
    joined = layers.Concatenate()([a, layers.Flatten()(b)])
    model = scramble(keras.Model({"a": a, "b": b}, layers.Dense(1)(joined)), rng)
    kernel, bias = map(np.float64, model.get_weights())
    x = normal(rng, 9, 4)
    given = {"b": x[:, None, 2:], "a": x[:, :2]}
    for tolerance, flat in [(None, None), ({"a": [3, 0], "b": 0.1}, [3, 0, 0.1, 0.1])]:
        exact = np.abs(x @ kernel + bias)[:, 0] / lengths(kernel, flat, "l2")
        for data in (given, [given["a"], given["b"]], iter([(given, np.ones(9))])):
            assert_just_below(lip.certify(model, data, tolerance=tolerance).radii, exact)
    with pytest.raises(ValueError, match="one length"):
        lip.certify(model, [x[:, :2], x[:3, None, 2:]])


def test_branches_on_the_pieces_of_a_split_add_nothing_to_the_bound():
    def branches(merge, x):
        return merge([lip.layers.SpectralDense(2)(part) for part in keras.ops.split(x, 2, axis=-1)])

    for merge, exact in [(layers.Concatenate(), 1), (layers.Add(), 2**0.5)]:
        bound = lip.lipschitz_bound(functional(lambda x, merge=merge: branches(merge, x))).value
        assert exact * (1 - 1e-5) < bound < exact * (1 + 1e-5)
    assert lip.lipschitz_bound(lip.models.unet((8, 8, 1), 1, filters=8)).value < 1.001


def test_random_graphs_of_splits_keep_their_bound(case):
    rng = np.random.default_rng(case)
    inputs = [keras.Input((4,)) for _ in range(rng.integers(1, 3))]
    values = list(inputs)
    for _ in range(7):
        x, other = (values[i] for i in rng.integers(len(values), size=2))
        kind = rng.integers(4)
        if kind == 0 and x.shape[1] % 2 == 0:
            values += keras.ops.split(x, 2, axis=1)
        elif kind == 1 and x.shape == other.shape:
            values.append(x - float(rng.uniform(0, 2)) * other)
        else:
            values.append(
                layers.Concatenate()([x, other]) if kind == 2 else x * float(rng.normal())
            )
    model = keras.Model(
        inputs, layers.Concatenate()([values[-1], values[-2], *(0.1 * x for x in inputs)])
    )
    jacobian = np.float64(model(np.split(np.eye(4 * len(inputs)), len(inputs), axis=1)))
    assert np.linalg.norm(jacobian, 2) <= lip.lipschitz_bound(model).value * (1 + 1e-6)


def test_random_models_keep_their_certificates_under_attack(case):
    """`attack` raises if it gets past one."""
    rng = np.random.default_rng(case)
    task, norm = rng.choice(["classes", "labels", "pixels", "regression"]), rng.choice([*DUAL])
    shape, scales = (2, 3) if task == "pixels" else (3,), 10.0 ** rng.integers(-3, 4, 3)
    stack = [layers.Normalization(mean=3 * scales, variance=scales**2)]
    stack += [lip.layers.SpectralDense(4, lip.layers.GroupSort2())] * rng.integers(2)
    model = keras.Sequential([keras.Input(shape), *stack, layers.Dense(rng.integers(1, 4))])
    x, tolerance = (3 + normal(rng, 8, *shape)) * scales, scales * [1, *rng.choice([0, 0.1, 2], 2)]
    size = (
        {"epsilon": 0.4, "effort": 0.4}
        if task in ("pixels", "regression")
        else {"attacks": "deepfool"}
    )
    found = lip.attacks.attack(model, x, task=task, norm=norm, tolerance=tolerance, **size)
    assert found.certificate is not None and not found.refuted().any()
    examples = found.examples.reshape(8, -1, 3)
    assert (examples == x.astype("float32").reshape(8, -1, 3))[..., tolerance == 0].all()


@pytest.mark.parametrize(
    ("loss", "end", "shape", "task"),
    [
        ("mse", None, (4,), "regression"),
        ("mse", "softmax", (4,), "classes"),
        ("binary_crossentropy", "sigmoid", (4,), "labels"),
        (lip.losses.HKR(), None, (4,), "labels"),
        (lip.losses.RadiusLoss(1, multi_label=True), None, (4,), "labels"),
        (lip.losses.MulticlassHKR(), None, (2, 4), "pixels"),
        (None, "softmax", (2, 4), "pixels"),
        (None, None, (4,), "classes"),
        (None, "sigmoid", (4,), None),
        (None, None, (2, 4), None),
    ],
)
def test_the_task_follows_from_the_loss_or_is_asked_for(loss, end, shape, task, rng):
    model = keras.Sequential([keras.Input(shape), layers.Dense(3, end)])
    model.compile(loss=loss)
    if task is None:
        with pytest.raises(ValueError, match="task="):
            lip.certify(model, normal(rng, 2, *shape))
    else:
        assert lip.certify(model, normal(rng, 2, *shape)).task == task


def test_the_worst_error_of_a_regression(rng):
    model = keras.Sequential([keras.Input((1,)), layers.Rescaling(2.0)])
    found = lip.certify(model, [[1.0], [2.0], [3.0]], [2.5, 3.0, np.nan], task="regression")
    assert found.mean_error == 0.75
    assert found.certified_error(0.5) == pytest.approx(1.75, abs=1e-4)
    assert found.certified_r2(0.5) == pytest.approx(1 - (1.5**2 + 2**2) / 0.125, abs=1e-2)
    assert np.isinf(found.interval(1e38)).all()


def test_one_class_or_label_can_be_counted_alone():
    model = keras.Sequential([keras.Input((2,)), layers.Identity()])
    x = [[3.0, 0], [0.1, 0], [0, 3.0]]
    found = lip.certify(model, x, [0, 0, 1])
    assert [found.certified_accuracy(1, of) for of in (0, "1")] == [0.5, 1]
    found = lip.certify(model, x, [[1, 0], [1, 0], [0, 1]], task="labels", threshold=0.05)
    assert [found.certified_accuracy(0.5, of) for of in (0, 1)] == [1 / 3, 1 / 3]


def test_tolerances_by_name_follow_the_columns_of_a_frame(rng):
    model, frame = mlp(), pd.DataFrame(normal(rng, 5, 6), columns=list("abcdef"))
    tolerance = dict(zip("fedcba", range(6), strict=True))
    expected = lip.certify(model, frame.to_numpy(), tolerance=[5, 4, 3, 2, 1, 0]).radii
    labelled = frame.assign(y=1)
    np.testing.assert_array_equal(
        lip.certify(model, labelled, "y", tolerance=tolerance).radii, expected
    )
    np.testing.assert_array_equal(lip.Certifier(model, tolerance=tolerance)(frame).radii, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 0}, "nothing can move"),
        ({"tolerance": -1}, "must be 0, or a number"),
        ({"tolerance": [1, np.nan, 1, 1, 1, 1]}, "must be 0, or a number"),
        ({"tolerance": [1, 2]}, "does not broadcast"),
        ({"tolerance": {"a": 1}}, "lacks the columns"),
        ({"tolerance": {"z": 1}}, "names the column 'z'"),
        ({"threshold": 0.5, "task": "classes"}, "classifier of one output"),
        ({"threshold": [1, 2]}, "one for each label"),
        ({"task": "pixels"}, "Pixels need"),
        ({"task": "ranking"}, "must be one of"),
    ],
)
def test_bad_keywords_are_named(options, message, rng):
    with pytest.raises(ValueError, match=message):
        lip.certify(mlp(), pd.DataFrame(normal(rng, 2, 6), columns=list("abcdef")), **options)


def table_model(names, task="classes", targets=("y",)):
    """Its outputs are its columns."""
    columns = tuple(Column(name) for name in "abc"[: len(names)])
    metadata = (
        lip.Schema(columns, targets).to_metadata() | Settings(task, names=names).to_metadata()
    )
    return lip.Sequential([keras.Input((len(names),)), layers.Identity()], metadata=metadata)


def test_labels_name_their_classes_whatever_their_dtype():
    frame = pd.DataFrame({"a": [1.0, 0], "b": [0.0, 1], "c": 0.0, "y": [1, 2]})
    for names in (["1", "2", "3"], ["1", "2", "ok"]):
        assert lip.certify(table_model(names), frame).labels.tolist() == [0, 1]
        assert lip.certify(table_model(names), frame, ignore_class=1).labels.tolist() == [-1, 1]


def test_targets_are_matched_by_name():
    model = table_model(["p", "q"], "labels", ("p", "q"))
    frame = pd.DataFrame({"a": [1.0], "b": [-1.0], "p": ["1"], "q": ["-1"], "r": [0]})
    for y in (None, ["q", "p"], frame[["q", "p"]]):
        assert lip.certify(model, frame, y).labels.tolist() == [[1, 0]]
    assert lip.certify(model, frame, ignore_class=-1).labels.tolist() == [[1, -1]]
    with pytest.raises(ValueError, match="predicts"):
        lip.certify(model, frame, ["q", "r"])


def test_a_tolerance_broadcasts_as_in_numpy():
    dense = layers.Dense(
        1, kernel_initializer=lambda shape, dtype: np.float32([[0], [1], [0], [0]])
    )
    model = keras.Sequential([keras.Input((2, 2, 1)), layers.Flatten(), dense])
    for tolerance in ([[1e-3], [0.5]], [[1e-3, 0.5]] * 2):
        assert lip.certify(model, np.ones((1, 2, 2)), tolerance=tolerance).radii == pytest.approx(
            2, 1e-4
        )
