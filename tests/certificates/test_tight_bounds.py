"""Neighbouring maps are bounded together, and wrappers and exports lose nothing."""

import keras
import numpy as np
import oracles
import pytest
import runtimes
from keras import layers, ops
from layer_examples import CASES, side_by_side
from support import cnn, functional, normal, scramble

import deel_style_lip as lip

STRETCH = np.float32([100, 1])
# A recurrent layer is exported as a `SimpleRNN`, whose bound is looser.
FEEDFORWARD = [case for case in CASES if case[0] != "LipschitzRNN"]


def dense(diagonal):
    return layers.Dense(2, kernel_initializer=keras.initializers.Constant(np.diag(diagonal)))


def undoing(**options):
    start = keras.initializers.Constant(STRETCH**2)
    return layers.BatchNormalization(epsilon=0, moving_variance_initializer=start, **options)


def stretched(kind, kernel_shape, **options):
    """A convolution whose first output channel is 100 times the second."""
    axis = -2 if "Transpose" in kind.__name__ or "Depthwise" in kind.__name__ else -1
    kernel = np.moveaxis(np.moveaxis(np.ones(kernel_shape), axis, -1) * STRETCH, -1, axis)
    key = "depthwise_initializer" if "Depthwise" in kind.__name__ else "kernel_initializer"
    return kind(kernel_size=2, strides=2, **{key: keras.initializers.Constant(kernel)}, **options)


def columns():
    return layers.Normalization(mean=[0, 0], variance=STRETCH**-2)


# An operation, or a list of them; and the shape of a sample. Each is linear.
TIGHT = {
    "dense, then batch normalization": (
        lambda: [dense(STRETCH), layers.Dropout(0.5), undoing()],
        (2,),
    ),
    "columns, then dense": (lambda: [columns(), dense(1 / STRETCH)], (2,)),
    "columns, flattened, then dense": (
        lambda: [columns(), layers.Permute((2, 1)), layers.Flatten(), dense(1 / STRETCH)],
        (1, 2),
    ),
    "two scales": (lambda: [columns(), undoing()], (3, 2)),
    "grouped": (
        lambda: [stretched(layers.Conv1D, (2, 2, 2), filters=2, groups=2), undoing()],
        (4, 4),
    ),
    "transposed": (
        lambda: [stretched(layers.Conv1DTranspose, (2, 2, 3), filters=2), undoing()],
        (4, 3),
    ),
    "depthwise": (lambda: [stretched(layers.DepthwiseConv1D, (2, 2, 1)), undoing()], (4, 2)),
    "columns, then transposed": (lambda: [columns(), layers.Conv1DTranspose(3, 2, 2)], (4, 2)),
    "columns, then grouped": (lambda: [columns(), layers.Conv1D(4, 2, 2, groups=2)], (4, 2)),
    "split": (lambda: [lambda x: layers.Concatenate()(ops.split(x, 16, -1)[::-1])], (32,)),
    "overlapping slices": (
        lambda: [lambda x: ops.concatenate([x[:, :3], x[:, 2:], x[:, :1]], 1)],
        (6,),
    ),
    "time distributed": (
        lambda: [layers.TimeDistributed(lip.layers.SpectralDense(3, k_coef_lip=2))],
        (4, 5),
    ),
    "distributed convolution": (
        lambda: [
            layers.TimeDistributed(
                keras.Sequential([lip.layers.OrthoConv1D(2, 3), layers.GlobalAveragePooling1D()])
            )
        ],
        (3, 4, 2),
    ),
    "einsum": (lambda: [layers.EinsumDense("abc,cde->aebd", (2, 4, 3), bias_axes="e")], (4, 5)),
    "einsum with a shared axis": (lambda: [layers.EinsumDense("abc,bcd->abd", (4, 3))], (4, 5)),
    "spectral normalization": (lambda: [layers.SpectralNormalization(layers.Dense(3))], (5,)),
    "differences": (lambda: [lambda x: ops.diff(x, 2, axis=1)], (5, 2)),
}


@pytest.mark.parametrize("name", TIGHT)
def test_the_bound_is_the_norm(name, rng, tmp_path):
    make, shape = TIGHT[name]
    x = inputs = keras.Input(shape)
    for operation in make():
        x = operation(x)
    model, x = keras.Model(inputs, layers.Flatten()(x)), normal(rng, 5, *shape)
    truth = oracles.norm_at(model, x[0])
    lip.vanilla_export(model).save(tmp_path / "plain.keras")
    plain = keras.models.load_model(tmp_path / "plain.keras")
    assert "deel_style_lip" not in plain.to_json()
    for same in (model, plain):
        assert truth * (1 - 1e-6) <= lip.lipschitz_bound(same).value <= truth * (1 + 1e-5)
    served = runtimes.served(runtimes.FORMATS[len(name) % 3], model, tmp_path / "served")(x)
    np.testing.assert_allclose(served["logits"], model(x), rtol=1e-5, atol=1e-5)


def test_a_head_is_folded_with_the_scales_around_it(rng):
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.BatchNormalization(),
            layers.Dense(3),
            layers.BatchNormalization(),
        ]
    )
    model.set_weights([np.abs(normal(rng, *w.shape)) + 0.1 for w in model.get_weights()])
    x, bias = normal(rng, 50, 4), np.array(model(np.zeros((1, 4))))[0]
    truth, _ = oracles.distance_to_boundary(oracles.jacobian(model, x[0]).T, bias, x)
    np.testing.assert_allclose(lip.certify(model, x).radii, truth, atol=2e-4)


def test_what_is_undone_still_rounds():
    """The second column passes through 1e-6 of the first, and float32 is judged by the first."""
    tiny = np.float32([1, 1e-6])
    model = keras.Sequential(
        [
            keras.Input((2,)),
            dense(tiny),
            layers.Rescaling(1.0, 1.0),
            layers.Rescaling(1 / tiny, -1 / tiny),
        ]
    )
    points = np.float32([[0.2, value] for value in np.linspace(-1, 1, 201)])
    certificate = lip.certify(model, points)
    assert certificate.bound.value < 1.001
    seen = runtimes.decisions(model.predict(points, verbose=0))
    runtimes.assert_unrefuted(points, certificate.predictions, certificate.radii, seen)


@pytest.mark.parametrize(
    "make", [cnn, lambda: side_by_side(FEEDFORWARD[::2]), lambda: side_by_side(FEEDFORWARD[1::2])]
)
def test_a_saved_export_has_the_bound_of_its_original(make, rng, tmp_path):
    model = scramble(make(), rng)
    lip.vanilla_export(model).save(tmp_path / "plain.keras")
    plain = keras.models.load_model(tmp_path / "plain.keras")
    assert lip.lipschitz_bound(plain).value == pytest.approx(lip.lipschitz_bound(model).value, 1e-5)


def test_ops_are_not_taken_for_what_their_marks_say():
    _, start, *_, end = lip.vanilla_export(functional(lip.layers.GroupSort2())).layers
    marks = [layers.Identity(name=mark.name) for mark in (start, end)]
    impostor = functional(lambda x: marks[1](1.00001 * ops.sort(marks[0](x))), (4,))
    assert lip.lipschitz_bound(impostor).value > 1.00001


def test_rounding_takes_little_off_a_radius_on_large_images(rng):
    x = rng.random((4, 224, 224, 3), "float32")
    model = lip.models.convnet(x.shape[1:], 2, data=x)
    (first, second), logits = np.transpose(model.layers[-1].effective_kernel()), np.array(model(x))
    exact = np.abs(logits[:, 0] - logits[:, 1]) / np.linalg.norm(first - second)
    assert 0 < (exact - lip.certify(model, x).radii).max() < 0.035
