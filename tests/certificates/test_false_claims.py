"""Models on which it is easy to claim too much. Each is refused by name, or gets a true radius."""

import keras
import numpy as np
import oracles
import pytest
import runtimes
from keras import layers, ops
from support import blobs, functional, mlp, normal, scramble

import deel_style_lip as lip
from deel_style_lip.program import rules
from deel_style_lip.program.primitives.piecewise import IDENTITY

Constant = keras.initializers.Constant


def chain(shape, *stack, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


def line(weight, bias, **options):
    return layers.Dense(1, None, True, Constant(weight), Constant(bias), **options)


def patched(layer, **methods):
    model = chain((2,), layer)
    vars(layer).update(methods)
    return model


def float8():
    policies = keras.dtype_policies.DTypePolicyMap()
    policies["culprit"] = keras.dtype_policies.get("float8_from_float32")
    return functional(line(1, -16.1, dtype=policies, name="culprit"), (2,))


class Offset(keras.Layer):
    def __init__(self, by=0.0, **kwargs):
        super().__init__(**kwargs)
        self.by, self.hidden = by, 0.0

    def call(self, x):
        return x - self.by - self.hidden


class Masks(Offset):
    def compute_mask(self, inputs, previous_mask):
        return inputs > 0


class ChangedDense(lip.layers.SpectralDense):
    def forward(self, inputs):
        return super().forward(inputs) - 0.99

    def gain(self, input_shape):
        return lip.Gain(1.001, roundings=20)


class ChangedKernel(lip.layers.SpectralDense):
    def _applied(self, kernel, x):
        return 9 * super()._applied(kernel, x)


class OwnPredict(keras.Sequential):
    def predict_step(self, data):
        return -super().predict_step(data)


lip.register_rule(Offset, 1.0)
lip.register_rule(Masks, 1.0)
NAMED = {"name": "culprit"}
REFUSED = {
    "training reaches a later layer": (
        lambda: functional(
            lambda x: layers.BatchNormalization(**NAMED)(
                chain((2,), layers.ReLU())(x, training=True)
            ),
            (2,),
        ),
        "culprit.*training=True",
    ),
    "training=None lets an augmentation act": (
        lambda: functional(
            lambda x: chain(
                (2,), layers.Reshape((1, 2, 1)), layers.RandomFlip(**NAMED), layers.Flatten()
            )(x, training=None),
            (2,),
        ),
        "culprit.*training=True",
    ),
    "a masked softmax": (
        lambda: functional(lambda x: layers.Softmax(**NAMED)(x, mask=np.array([[0, 1]])), (2,)),
        "culprit.*`mask`",
    ),
    "a layer that makes a mask": (
        lambda: chain((2,), Masks(**NAMED), layers.Softmax()),
        "culprit.*mask",
    ),
    "one layer of 16 bits": (
        lambda: chain((2,), layers.Flatten(dtype="mixed_bfloat16", **NAMED), line(1, 0)),
        "culprit.*16 bits.*vanilla_export",
    ),
    "a nested input of 16 bits": (
        lambda: chain((2,), chain((2,), layers.ReLU(), dtype="float16")),
        "16 bits",
    ),
    "integers": (
        lambda: chain((2,), layers.Rescaling(1.0, dtype="int32", **NAMED)),
        "culprit.*int32",
    ),
    "float8 through a policy map": (float8, "culprit.*float8"),
    "no autocast": (
        lambda: chain((2,), layers.ReLU(dtype="float64", autocast=False, **NAMED)),
        "culprit.*autocast",
    ),
    "a patched call": (
        lambda: patched(layers.Dense(2, **NAMED), call=lambda x: 9 * x),
        "culprit.*`call`",
    ),
    "a patched forward": (
        lambda: patched(lip.layers.Abs(**NAMED), forward=lambda x: 9 * x),
        "culprit",
    ),
    "a subclass that inherits frozen": (
        lambda: chain((2,), ChangedDense(2, **NAMED)),
        "culprit.*frozen",
    ),
    "a subclass that changes a helper": (lambda: chain((2,), ChangedKernel(2, **NAMED)), "culprit"),
    "a changed argument": (lambda: patched(Offset(**NAMED), by=0.99), "culprit.*`by`"),
    "a changed attribute": (
        lambda: patched(Offset(**NAMED), hidden=0.99),
        "culprit.*does not compute",
    ),
    "a changed predict": (lambda: OwnPredict([keras.Input((2,)), layers.ReLU()]), "predict_step"),
    "a NaN bias": (lambda: chain((2,), line(1, np.nan, **NAMED)), "culprit.*not finite"),
    "several sigmoids": (
        lambda: chain((2,), layers.Activation("sigmoid", **NAMED)),
        "culprit.*labels",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_understood_is_refused(name):
    make, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        lip.certify(make(), [[1.0, 0.0]])


def adapted_after_predict(kind):
    model = kind([keras.Input((1,)), layers.Normalization()])
    model.predict(np.ones((2, 1)), verbose=0)
    model.layers[0].adapt(np.float32([[10], [12]]))
    return model


def column(*values):
    return np.reshape(values, (-1, 1))


# A model, and points on both sides of a place where its prediction changes.
TRUE = {
    "a float32 layer in a float64 model": (
        lambda: chain((1,), layers.Flatten(), line(1, -1e6, dtype="float64"), dtype="float64"),
        column(1e6 + 0.0313, 1e6 + 0.0312, 2e6),
    ),
    "predict rounds the input of a float64 model": (
        lambda: chain((1,), line(1, -1e6, dtype="float64"), dtype="float64"),
        column(1e6 + 0.0313, 1e6 + 0.0312, 2e6),
    ),
    "a rescaling widens its input": (
        lambda: functional(lambda x: ops.sum(layers.Rescaling([1.0] * 3)(x), -1), (2, 1)),
        np.reshape([1, 0, 0.49, 0.51], (2, 2, 1)),
    ),
    "our predict after adapt": (lambda: adapted_after_predict(lip.Sequential), column(1, 12)),
    "Keras's predict after adapt": (lambda: adapted_after_predict(keras.Sequential), column(1, 12)),
    "the absolute error of elu": (
        lambda: chain((1,), layers.Rescaling(1e-7), layers.Activation("elu"), line(1e7, 1)),
        column(*np.linspace(-3, 0, 601), 99),
    ),
    "an overflow inside the ball": (
        lambda: chain(
            (1, 1),
            layers.Rescaling(1e14),
            lip.layers.ScaledGlobalL2NormPooling1D(),
            line(-1e-14, 1e6),
        ),
        np.reshape([1, 2e5], (2, 1, 1)),
    ),
    "a softplus that LiteRT would let overflow": (
        lambda: chain((1,), layers.Activation("softplus"), line(-1, 200)),
        column(88, 89, 201),
    ),
    "a shift that LiteRT would fold into a bias": (
        lambda: chain((4096,), layers.Rescaling(1.0, -1e4), line(0.0157, -10)),
        1e4 + column(*np.linspace(-0.5, 0.5, 129)) * np.ones(4096),
    ),
    "a softmax that ties close logits": (
        lambda: chain((2,), layers.Softmax()),
        np.transpose([np.zeros(60), np.geomspace(1e-9, 1e-4, 60)]),
    ),
}


@pytest.mark.parametrize("name", TRUE)
def test_no_runtime_refutes_the_radius(name, tmp_path):
    make, points = TRUE[name]
    model = make()
    points = points.astype(model.inputs[0].dtype)
    certificate = lip.certify(model, points)
    assert certificate.radii.any()
    answers = [runtimes.decisions(model.predict(points, verbose=0))]
    claims = [(certificate.predictions, certificate.radii)]
    for kind in runtimes.FORMATS[: 1 if points.dtype == "float64" else None]:
        found = runtimes.served(kind, model, tmp_path / kind)(points)
        claims.append((found["prediction"], found["radius"]))
        answers.append(runtimes.decisions(found["logits"]))
    for claim in claims:
        for seen in answers:
            runtimes.assert_unrefuted(points, *claim, seen)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("name", ["sigmoid", "hard_sigmoid", "sparse_sigmoid", "log_sigmoid"])
def test_a_probability_is_on_its_side_of_one_half(name, xla):
    model, sizes = chain((1,), layers.Activation(name)), np.geomspace(1e-9, 1e-4, 300)
    model.compile(jit_compile=xla)
    points = np.float32(column(*sizes, *-sizes))
    certificate, half = lip.certify(model, points), np.log(0.5) if "log" in name else 0.5
    seen = np.float64(model.predict(points, verbose=0)[:, 0]) > half
    assert certificate.radii.any()
    runtimes.assert_unrefuted(points, certificate.predictions, certificate.radii, seen)


def test_sigmoids_that_are_said_to_be_classes_may_tie():
    model, points = (
        chain((2,), layers.Activation("sigmoid")),
        np.float32([[15, 100], [18, 100], [0, 1]]),
    )
    certificate = lip.certify(model, points, task="classes")
    assert certificate.radii[2] > 0.6
    seen = runtimes.decisions(model.predict(points, verbose=0))
    runtimes.assert_unrefuted(points, certificate.predictions, certificate.radii, seen)


@pytest.mark.parametrize("smallest", [1e-2, 1e-4, 1e-5, 1e-6])
def test_a_nearly_singular_kernel_is_another_in_each_runtime(smallest, rng):
    model = lip.Sequential([keras.Input((8,)), lip.layers.SpectralDense(8, use_bias=False)])
    left, _, right = np.linalg.svd(rng.normal(size=(8, 8)))
    model.set_weights([left * np.geomspace(1, smallest, 8) @ right])
    x = normal(rng, 300, 8)
    certificate = lip.certify(model, x)
    model.compile(jit_compile=True)
    for kernel in (model.predict(np.eye(8), verbose=0), model.predict_on_batch(np.eye(8))):
        truth, _ = oracles.distance_to_boundary(kernel, np.zeros(8), x)
        assert (certificate.radii <= truth).all()


@pytest.mark.parametrize(
    ("outputs", "activation", "loss", "task"),
    [
        (2, "sigmoid", "binary_crossentropy", "labels"),
        (3, None, keras.losses.BinaryFocalCrossentropy(from_logits=True), "labels"),
        (3, None, lip.losses.HKR(), "labels"),
        (1, None, "mse", "regression"),
        (3, None, {"out": keras.losses.Huber()}, "regression"),
        (1, None, "binary_crossentropy", None),
        (1, "sigmoid", "binary_crossentropy", "classes"),
        (1, None, keras.losses.BinaryCrossentropy(from_logits=True), "classes"),
        (1, None, "hinge", "classes"),
        (3, "softmax", "mse", "classes"),
        (3, "sigmoid", "sparse_categorical_crossentropy", "classes"),
        (3, None, lambda y, z: z, "classes"),
    ],
)
def test_outputs_count_as_classes_only_where_nothing_says_otherwise(
    outputs, activation, loss, task
):
    model, x = functional(layers.Dense(outputs, activation, name="out")), np.ones((1, 4))
    model.compile(loss=loss)
    if task is None:
        with pytest.raises(ValueError, match="decided at 0.5.*threshold"):
            lip.certify(model, x)
    else:
        assert lip.certify(model, x).task == task
    assert lip.certify(model, x, task="classes").radii > 0


def test_a_model_of_16_bits_is_trained_and_served_as_its_float32_export(rng, tmp_path):
    keras.config.set_dtype_policy("mixed_bfloat16")
    model, (x, y) = mlp(), blobs(rng)
    model.compile(keras.optimizers.Adam(0.02), lip.losses.RadiusLoss(0.3))
    watching = lip.callbacks.CertificationCallback((x, y), 0.3)
    model.fit(x, y, epochs=5, callbacks=[watching], verbose=0)
    assert "float32 export" in watching.certificate.subject
    assert watching.certificate.certified_accuracy(0.3) > 0.8
    for radii in (
        lip.certify(model, x, float32=True).radii,
        lip.certify(lip.vanilla_export(model), x).radii,
        runtimes.served("saved_model", model, tmp_path)(x)["radius"],
    ):
        np.testing.assert_allclose(radii, watching.certificate.radii, rtol=2e-5, atol=2e-5)
    for claim in (lip.certify, lip.audit, lambda *data: lip.dro.robust_risk(*data, 0.1)):
        with pytest.raises(ValueError, match="16 bits"):
            claim(model, x, y)


def test_the_export_of_lora_under_a_mixed_policy_has_the_float32_kernel():
    model, points = (
        chain((1,), line(1.0039, 1, lora_rank=1, dtype="mixed_bfloat16")),
        column(0, -0.997),
    )
    certificate = lip.certify(model, points, float32=True)
    assert certificate.radii[0] == pytest.approx(1 / 1.0039, 1e-5)
    assert certificate.predictions.tolist() == [1, 0]


def test_a_wrong_rule_is_caught_at_its_layer(monkeypatch, rng, tmp_path):
    wrong = rules.RULES["layers.LeakyReLU"]
    wrong = type(wrong)(**{**vars(wrong), "translate": lambda call: [IDENTITY]})
    monkeypatch.setitem(rules.RULES, "layers.LeakyReLU", wrong)
    stack = layers.Dense(4, "relu"), layers.Dense(4), layers.LeakyReLU(**NAMED), layers.Dense(2)
    model, x = scramble(chain((4,), *stack), rng), normal(rng, 3, 4)
    for claim in (
        lambda: lip.lipschitz_bound(model),
        lambda: lip.certify(model, x),
        lambda: lip.dro.robust_risk(model, x, [0, 1, 0], 0.1),
        lambda: lip.export_saved_model(model, tmp_path / "served"),
    ):
        with pytest.raises(lip.UnboundedError, match="'culprit'.*does not compute"):
            claim()


def test_a_layer_of_the_user_is_exact_only_if_it_says_so():
    def radius(*gain):
        methods = {"forward": lambda self, x: x, "gain": lambda self, shape: lip.Gain(*gain)}
        own = type("Own", (lip.LipschitzLayer,), methods)
        return lip.certify(chain((100,), own()), np.eye(100)[:1] + 1000).radii[0]

    assert radius(1.0, 0) > 0.7 > 0.6 > radius(1.0)


def test_a_certifier_lowers_once_and_is_never_stale(rng, monkeypatch):
    model, x = mlp(), normal(rng, 5, 6)
    certifier, lowered = lip.Certifier(model, norm="linf"), []
    lower = lip.program.lowering.lower
    monkeypatch.setattr(lip.program.lowering, "lower", lambda m: lowered.append(m) or lower(m))
    for change, count in [
        (lambda: model.predict(x, verbose=0), 0),
        (lambda: None, 0),
        (lambda: scramble(model, rng), 1),
        (lambda: setattr(model.layers[0], "k_coef_lip", 2.0), 1),
        (lambda: model.add(layers.Dense(2)), 1),
    ]:
        change()
        lowered.clear()
        found = certifier(x)
        assert len(lowered) == count
        np.testing.assert_allclose(found.radii, lip.certify(model, x, norm="linf").radii, atol=1e-6)
    assert certifier(x, [0] * 5, norm="l2").norm == "l2"


def test_a_scale_that_broadcasts_counts_its_copies():
    spread = functional(lambda x: line(1, -50)(layers.Rescaling(0.5)(x) * np.ones(100, "f4")), (1,))
    assert lip.lipschitz_bound(spread).value >= 50
    assert 0.99 < lip.certify(spread, [[2.0]]).radii[0] <= 1
    signed = functional(lambda x: line(1, 0)(x) * np.float32([-1, 1]), (1,))
    assert 1.99 < lip.certify(signed, [[2.0]]).radii[0] <= 2


@pytest.mark.parametrize("steeper", [lambda x: 3.0 * x, lambda x: layers.Rescaling(1.5)(x) * 1.1])
def test_a_maximum_that_tensorflow_would_rewrite_wrongly(steeper):
    with pytest.raises(lip.UnboundedError, match="leaky ReLU"):
        lip.certify(functional(lambda x: ops.maximum(x, steeper(x)) - 3, (1,)), [[0.0]])
    assert lip.certify(functional(lambda x: ops.maximum(x, 0.3 * x), (1,)), [[2.0]]).radii[0] > 1


@pytest.mark.parametrize("shifts", [4, 8, 40])
def test_additions_that_tensorflow_reorders(shifts):
    small = [layers.Rescaling(1.0, 0.03) for _ in range(shifts)]
    model = chain((1,), layers.Rescaling(1.0, -1e6), *small)
    points = np.float32(1e6 + np.arange(-400, 400) / 16)[:, None]
    found, seen = lip.certify(model, points), runtimes.decisions(model.predict(points, verbose=0))
    runtimes.assert_unrefuted(points, found.predictions, found.radii, seen)
    assert found.radii.max() > 10


def test_bounds_and_risks_are_of_what_predict_runs():
    for claim in (
        lip.lipschitz_bound,
        lambda m: lip.dro.robust_risk(m, [[1.0]], [1], 0, loss="hinge"),
    ):
        model, x = chain((1,), layers.Normalization()), np.float32([[1.0]])
        model.predict(x, verbose=0)
        model.layers[0].adapt(np.float32([[-10], [10]]))
        claim(model)
        assert model.predict(x, verbose=0) == pytest.approx(0.1)
    with pytest.raises(lip.UnboundedError, match="predict_step"):
        claim(OwnPredict([keras.Input((1,)), layers.Identity()]))


def test_a_certifier_sees_changes_in_place():
    threshold, scaling = keras.Variable(np.float32([0, 0])), layers.Rescaling([1.0, 1.0])
    model, x = functional(lambda x: scaling(x) - threshold, (2,)), [[2.0, 1.0]]
    certifier = lip.Certifier(model)
    assert certifier(x).predictions[0] == 0
    scaling.scale[1] = 5.0
    assert certifier(x).predictions[0] == 1
    threshold.assign([0, 9])
    assert certifier(x).predictions[0] == 0
    model.predict_step = lambda data: -data
    with pytest.raises(lip.UnboundedError, match="predict_step"):
        certifier(x)
    del model.predict_step
    certifier(x)
    scaling.dtype_policy = "mixed_bfloat16"
    with pytest.raises(ValueError, match="16 bits"):
        certifier(x)


def test_a_size_that_depends_on_two_unknown_ones():
    flat = layers.Reshape((-1, 1))
    model = functional(lambda x: flat(x) + layers.Reshape((-1, 1))(x[:, :, :1]), (None, None, 1))
    with pytest.raises(lip.UnboundedError, match="broadcast"):
        lip.lipschitz_bound(model, samples=np.zeros((2, 1, 100, 1)))
