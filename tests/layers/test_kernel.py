import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from support import blobs, cnn, mlp, normal

import deel_style_lip as lip
from deel_style_lip import backend
from deel_style_lip.layers import FrobeniusDense, SpectralConv2D, SpectralDense


def built(layer, *shape, kernel=None):
    layer.build((None, *shape))
    if kernel is not None:
        layer.set_weights([kernel, np.zeros(kernel.shape[-1])])
    return layer


def test_weights_that_are_set_are_used(rng, path):
    kernel, bias, x = 10 * normal(rng, 7, 4), normal(rng, 4), normal(rng, 3, 7)
    for layer, expected in [
        (SpectralDense(4), oracles.polar(kernel)),
        (SpectralDense(4, eps_bjorck=None), kernel / oracles.singular_values(kernel)[0]),
        (FrobeniusDense(4), kernel / np.linalg.norm(kernel, axis=0)),
        (FrobeniusDense(4, disjoint_neurons=False), kernel / np.linalg.norm(kernel)),
    ]:
        built(layer, 7).set_weights([kernel, bias])
        np.testing.assert_allclose(layer(x), x @ expected + bias, atol=1e-4)
        np.testing.assert_allclose(layer.vanilla_export()(x), layer(x), atol=1e-6)
        layer.condense()
        np.testing.assert_allclose(layer.kernel, expected, atol=5e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SpectralDense(3, dtype="float64"),
        lambda: SpectralDense(8, dtype="float64"),
        lambda: SpectralDense(3, eps_bjorck=None, eps_spectral=1e-12, dtype="float64"),
        lambda: FrobeniusDense(3, dtype="float64"),
    ],
)
def test_kernel_gradient_matches_finite_differences(make, rng, path):
    layer = built(make(), 5)
    point = rng.normal(size=layer.kernel.shape)
    constraint = lambda w: w / np.linalg.norm(w, axis=0)  # noqa: E731
    if isinstance(layer, SpectralDense) and layer.eps_bjorck:
        point, constraint = oracles.polar(point), oracles.polar
    elif isinstance(layer, SpectralDense):
        constraint = lambda w: w / oracles.singular_values(w)[0]  # noqa: E731
    weights = rng.normal(size=point.shape)
    layer.kernel.assign(point)
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(layer.effective_kernel() * weights)
    expected = oracles.central_differences(lambda w: (constraint(w) * weights).sum(), point)
    np.testing.assert_allclose(tape.gradient(total, layer.kernel), expected, atol=1e-6)


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_a_deficient_kernel_recovers(rank, rng):
    model = keras.Sequential([keras.Input((6,)), SpectralDense(4)])
    kernel = normal(rng, 6, rank) @ normal(rng, rank, 4)
    kernel[:, -1] = 0
    model.set_weights([kernel, np.zeros(4)])
    x = normal(rng, 128, 6)
    model.compile(keras.optimizers.Adam(0.05), "mse")
    losses = model.fit(x, x[:, :4], epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.01
    np.testing.assert_allclose(oracles.singular_values(model.weights[0]), 1, atol=1e-4)


@pytest.mark.parametrize("shape", [(8191, 1), (20011, 3), (8192, 64), (3, 8191), (40001, 64)])
def test_long_sums_of_equal_terms_keep_the_constant(shape, rng):
    peaked = np.full(shape, 0.3)
    peaked[0, 0] = 1
    for kernel in (np.ones(shape), peaked, rng.choice([0.3, -0.3], shape)):
        for layer in (
            SpectralDense(shape[1]),
            SpectralDense(shape[1], eps_bjorck=None),
            FrobeniusDense(shape[1], disjoint_neurons=False),
        ):
            effective = built(layer, shape[0], kernel=kernel).effective_kernel()
            assert oracles.singular_values(effective)[0] <= 1 + 1e-5


def test_a_tall_kernel_forms_no_large_square():
    layer = built(SpectralDense(64), 8192)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(layer(x, training=True))
        return tape.gradient(total, layer.kernel), layer.kernel.constraint(layer.kernel)

    graph = step.get_concrete_function(tf.TensorSpec((2, 8192))).graph.as_graph_def(add_shapes=True)
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    shapes = [[d.size for d in s.dim] for n in nodes for s in n.attr["_output_shapes"].list.shape]
    assert max(np.prod(shape) for shape in shapes) == 8192 * 64


def test_the_constraint_holds_where_products_are_tf32(rng, monkeypatch):
    exact = keras.ops.matmul

    def ten_bits(x):
        if x.dtype != tf.float32:
            return x
        return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32) + 4096, -8192), tf.float32)

    monkeypatch.setattr(keras.ops, "matmul", lambda a, b: exact(ten_bits(a), ten_bits(b)))
    monkeypatch.setattr(backend, "tf32_possible", lambda: True)
    for kernel in (normal(rng, 96, 64), 1.0004 * np.eye(96, 64)):
        values = oracles.singular_values(
            built(SpectralDense(64), 96, kernel=kernel).effective_kernel()
        )
        assert 1 - 1e-4 <= values[-1] <= values[0] <= 1 + 1e-5


@pytest.mark.parametrize(("size", "side"), [(3, 16), (5, 32), (3, 2)])
def test_an_all_ones_convolution_at_any_size(size, side):
    layer = built(SpectralConv2D(1, size), None, None, 1, kernel=np.ones((size, size, 1, 1)))
    norm = oracles.norm_at(layer, np.zeros((side, side, 1), "float32"))
    assert (0.95 if side > 2 else 0) < norm <= 1 + 1e-5


def test_a_convolution_without_overlap_keeps_the_norm():
    matrix = oracles.jacobian(SpectralConv2D(12, 2, strides=2), np.zeros((4, 4, 3), "float32"))
    np.testing.assert_allclose(oracles.singular_values(matrix), 1, atol=1e-5)


def test_two_default_layers_differ():
    first, second = (built(SpectralDense(4), 4).kernel for _ in range(2))
    assert np.abs(first - second).max() > 0.1


def test_channels_first_by_global_setting_matches_the_transposed_model(rng):
    x, last = normal(rng, 4, 8, 8, 2), cnn()
    expected = lip.certify(last, x)
    keras.config.set_image_data_format("channels_first")
    first = cnn((2, 8, 8))
    first.set_weights(last.get_weights())
    moved = x.transpose(0, 3, 1, 2)
    np.testing.assert_allclose(first.predict(moved, verbose=0), last(x), atol=1e-6)
    np.testing.assert_allclose(lip.certify(first, moved).radii, expected.radii, atol=1e-6)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_and_certifies_the_float32_export(policy, rng):
    keras.config.set_dtype_policy(policy)
    model, (x, y) = mlp(), blobs(rng)
    model.compile(keras.optimizers.Adam(0.03), lip.losses.MulticlassHKR())
    model.fit(x, y, epochs=10, verbose=0)
    kernel = model.layers[0].effective_kernel()
    assert kernel.dtype == tf.float32
    np.testing.assert_allclose(oracles.singular_values(kernel), 1, atol=1e-5)
    with pytest.raises(ValueError, match="16 bits.*float32 export"):
        lip.certify(model, x, y)
    certificate = lip.certify(model, x, y, float32=True)
    assert certificate.accuracy > 0.95
    assert "float32 export" in repr(certificate)
    assert lip.vanilla_export(model)(x).dtype == tf.float32


def test_a_users_constraint_and_regularizer_apply(rng):
    def first_row_zero(kernel):
        return kernel * np.r_[0, np.ones(5)].astype("float32")[:, None]

    layer = SpectralDense(3, kernel_constraint=first_row_zero, kernel_regularizer="l2")
    model = keras.Sequential([keras.Input((6,)), layer])
    model.compile("sgd", "mse")
    model.train_on_batch(normal(rng, 8, 6), normal(rng, 8, 3))
    assert not np.any(layer.kernel[0])
    np.testing.assert_allclose(model.losses, [0.03], rtol=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SpectralDense(0), "`units`"),
        (lambda: SpectralDense(2, k_coef_lip=-1), "`k_coef_lip`"),
        (lambda: SpectralDense(2, k_coef_lip=float("nan")), "`k_coef_lip`"),
        (lambda: SpectralDense(2, eps_bjorck=2), "`eps_bjorck`"),
        (lambda: SpectralDense(2, bjorck_order=0), "`bjorck_order`"),
        (lambda: SpectralDense(2, beta_bjorck=0.5), "beta_bjorck"),
        (lambda: SpectralDense(2)(keras.Input((None,))), "known channel count"),
        (lambda: SpectralConv2D(2, (3, 3, 3)), "`kernel_size`"),
        (lambda: SpectralConv2D(2, 3, padding="full"), "`padding`"),
        (lambda: SpectralConv2D(2, 3, dilation_rate=0), "`dilation_rate`"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
