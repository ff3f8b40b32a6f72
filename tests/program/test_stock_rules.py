"""Each rule for a stock layer or op: never below the truth, and close to it where it can be."""

import keras
import numpy as np
import oracles
import pytest
from keras import layers, ops
from support import functional, normal, scramble

import deel_style_lip as lip
from deel_style_lip.program import rules

ROW, IMAGE, VOLUME = (6, 2), (4, 6, 2), (2, 3, 2, 2)


def batch_normalization(x):
    constant = keras.initializers.Constant
    return layers.BatchNormalization(
        axis=1, gamma_initializer=constant(-3), moving_variance_initializer=constant(0.01)
    )(x)


# Function, shape of a sample, and how far above the truth the bound may be.
EXPRESSIONS = {
    "batch normalization": (batch_normalization, ROW, 1),
    "bare batch normalization": (layers.BatchNormalization(center=False, scale=False), ROW, 1),
    "maximum": (lambda x: layers.Maximum()([x * 3, x * -4]), ROW, 1.25),
    "minimum": (lambda x: ops.minimum(layers.Minimum()([x, x[..., :1]]), 9.0), ROW, 1.42),
    "maximum with a constant": (lambda x: ops.maximum(x[..., :1], np.float32([-9, -8])), ROW, 1),
    "padding": (lambda x: layers.Cropping2D(1)(layers.ZeroPadding2D((1, 2))(x)), IMAGE, 1),
    "centre crop": (layers.CenterCrop(2, 3), IMAGE, 1),
    "max pooling": (layers.MaxPooling1D(3, 1, "same"), ROW, 1),
    "global max pooling": (layers.GlobalMaxPooling2D(), IMAGE, 1),
    "average pooling": (layers.AveragePooling2D(2), IMAGE, 1),
    "padded average pooling": (layers.AveragePooling2D(3, 1, "same"), IMAGE, 1.15),
    "strided average pooling": (layers.AveragePooling3D(2, 2, "same"), VOLUME, 1),
    "global average": (layers.GlobalAveragePooling3D("channels_first"), VOLUME, 1),
    "upsampling 1D": (layers.UpSampling1D(3), ROW, 1),
    "upsampling 2D": (layers.UpSampling2D((2, 3), "channels_first"), IMAGE, 1),
    "upsampling 3D": (layers.UpSampling3D((2, 1, 2)), VOLUME, 1),
    "bilinear": (layers.UpSampling2D((2, 4), interpolation="bilinear"), IMAGE, 1),
    "bilinear by 3": (layers.UpSampling2D(3, interpolation="bilinear"), IMAGE, 1),
    "bicubic": (layers.UpSampling2D(2, interpolation="bicubic"), IMAGE, 1),
    "resizing": (layers.Resizing(7, 4), IMAGE, 1),
    "antialiased": (layers.Resizing(3, 4, "lanczos3", antialias=True), IMAGE, 1),
    "repeat vector": (layers.RepeatVector(5), (3,), 1),
    "prelu": (layers.PReLU(keras.initializers.Constant(-2.5)), ROW, 1),
    "elu": (lambda x: layers.ELU(3.0)(x * 1e-6), ROW, 1),
    "relu op": (lambda x: keras.activations.relu(x, negative_slope=2.0, max_value=6.0), ROW, 1),
    "leaky op": (lambda x: ops.leaky_relu(x, -3.0), ROW, 1),
    "softmax": (lambda x: ops.softmax(x * 1e-3), ROW, 1),
    "log softmax": (lambda x: ops.log_softmax(x * 30, axis=1), ROW, 1),
    "sparsemax": (lambda x: layers.Activation("sparsemax")(x * 1e-3), (5,), 1),
    "folds": (lambda x: ops.clip(abs(ops.sort(ops.copy(-x), 1)), 0, 9), ROW, 1),
    "moves": (lambda x: ops.roll(ops.flip(ops.transpose(x, (0, 2, 1)), 1), 1, 2), ROW, 1),
    "axes": (lambda x: ops.moveaxis(ops.swapaxes(ops.expand_dims(x, 1), 2, 3), 1, -1), ROW, 1),
    "reshape": (lambda x: ops.squeeze(ops.reshape(x, (-1, 1, 12)), 1), ROW, 1),
    "slices": (lambda x: x[:, 1::2, ::-1][..., 0], IMAGE, 1),
    "split": (lambda x: ops.split(x, 2, 1)[0] * 3 + ops.split(x, 2, 1)[0], ROW, 1),
    "stack": (lambda x: ops.concatenate([ops.stack([x, 2 * x], 1)] * 2, -1), ROW, 1),
    "take": (lambda x: ops.take(x, np.array([0, -6, 0, 2]), axis=1), ROW, 1),
    "pad": (lambda x: ops.pad(x, [(0, 0), (1, 2), (0, 1)], constant_values=3), ROW, 1),
    "reflect": (lambda x: ops.pad(x, [(0, 0), (4, 4), (1, 1)], "reflect"), ROW, 1),
    "symmetric": (lambda x: ops.pad(x, [(0, 0), (1, 1), (0, 0)], "symmetric"), ROW, 1),
    "repeat": (lambda x: ops.tile(ops.repeat(x, 3, 1), (2, 2)), ROW, 1),
    "sum": (lambda x: ops.sum(x, (1, 3)), IMAGE, 1),
    "mean": (lambda x: ops.min(ops.max(ops.mean(x, -2, keepdims=True), 1), 1), IMAGE, 1),
    "product": (lambda x: x @ np.float32([[1, 2, 3], [4, 5, 6]]), ROW, 1),
    "cast": (lambda x: ops.cast(ops.cast(x, "float64") * 2, "float32"), ROW, 1),
    "noise": (
        lambda x: layers.GaussianNoise(0.5)(
            layers.GaussianDropout(0.5)(layers.AlphaDropout(0.5)(layers.SpatialDropout1D(0.5)(x)))
        ),
        ROW,
        1,
    ),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_rule(name, rng, tmp_path):
    function, shape, slack = EXPRESSIONS[name]
    model, x = functional(function, shape), normal(rng, 8, *shape)
    truth = max(oracles.norm_at(model, sample) for sample in x)
    assert truth * (1 - 1e-6) <= lip.lipschitz_bound(model).value <= truth * slack * (1 + 1e-4)
    lip.vanilla_export(model).save(tmp_path / "plain.keras")
    plain = keras.models.load_model(tmp_path / "plain.keras")
    np.testing.assert_allclose(plain(x), model(x), rtol=1e-5, atol=1e-5)


SMOOTH = """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6
selu sigmoid silu soft_shrink softplus softsign sparse_plus sparse_sigmoid squareplus tanh
tanh_shrink sin cos"""


@pytest.mark.parametrize("name", SMOOTH.split())
def test_activations_have_their_true_slope(name):
    grid, checked = np.linspace(-8, 8, 160_001), 0
    for module, wrap in [(keras.activations, layers.Activation), (ops, lambda f: f)]:
        function = getattr(module, name, None)
        if function is not None and (name, module) != ("squareplus", ops):
            slope = np.abs(np.diff(function(grid)) / np.diff(grid)).max()
            bound = lip.lipschitz_bound(functional(wrap(function))).value
            assert slope * (1 - 1e-7) <= bound <= slope * (1.02 if name == "squareplus" else 1.001)
            checked += 1
    assert checked


@pytest.mark.parametrize("kind", [getattr(layers, name[7:]) for name in rules.AUGMENTATIONS])
def test_keras_leaves_images_alone_at_inference(kind, rng):
    needed = {"RandomCrop": (6, 6), "RandomTranslation": (0.3, 0.3), "RandomPosterization": (4,)}
    names = "Brightness ColorDegeneration Contrast Hue Rotation Saturation Sharpness Zoom"
    needed.update({f"Random{name}": (0.3,) for name in names.split()})
    model = functional(kind(*needed.get(kind.__name__, ())), (6, 6, 3))
    x = 300 * normal(rng, 4, 6, 6, 3)
    np.testing.assert_array_equal(model(x, training=False), x)
    np.testing.assert_array_equal(lip.vanilla_export(model)(x), x)
    assert lip.lipschitz_bound(model).value == 1


def test_a_pipeline_is_walked_into():
    pipeline = layers.Pipeline([layers.RandomFlip(), layers.Rescaling(3.0, name="scale")], name="p")
    bound = lip.lipschitz_bound(functional(pipeline, IMAGE))
    assert bound.value == pytest.approx(3) and bound.shares[-1].name == "p/scale"


def test_random_stock_convolution(case):
    rng = np.random.default_rng(case)
    kind = ("Conv{}D", "Conv{}DTranspose", "DepthwiseConv{}D", "SeparableConv{}D")[case % 4]
    rank = int(rng.integers(1, 3 + (case % 4 < 2)))
    draw = lambda top: tuple(rng.integers(1, top + 1, rank).tolist())  # noqa: E731
    arguments = {"kernel_size": draw((6, 4, 2)[rank - 1]), "padding": rng.choice(["same", "valid"])}
    if rng.random() < 0.3 and "Transpose" not in kind:
        arguments["dilation_rate"] = draw(2)
    else:
        arguments["strides"] = draw(3) if case % 4 < 2 else int(rng.integers(1, 4))
    groups = int(rng.integers(1, 3)) if case % 4 == 0 else 1
    options = {"filters": groups * int(rng.integers(1, 4)), "depth_multiplier": 2, "groups": groups}
    names = ("filters groups", "filters", "depth_multiplier", "filters depth_multiplier")[case % 4]
    layer = getattr(layers, kind.format(rank))(
        **arguments, **{n: options[n] for n in names.split()}
    )
    sizes = np.multiply([(40,), (7, 8), (3, 4, 3)][rank - 1], layer.dilation_rate).tolist()
    shape = (*sizes, groups * int(rng.integers(1, 3)))
    model = scramble(functional(layer, shape), rng)
    if rng.random() < 0.5:
        model.set_weights([np.abs(weight) for weight in model.get_weights()])
    truth = oracles.norm_at(model, np.zeros(shape, "float32"))
    assert truth * (1 - 1e-6) <= lip.lipschitz_bound(model).value <= truth * (1.2, 2, 3)[rank - 1]


EDGES = np.outer([1, 0, -1], [1, 0, -1]).reshape(3, 3, 1, 1)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("strides", [1, 2])
@pytest.mark.parametrize("kernel", ["random", "ones", "edges", "wide"])
def test_a_3x3_convolution_is_within_5_percent_on_20x20(kernel, strides, padding, rng):
    shape = (3, 3, 160, 192) if kernel == "wide" else (3, 3, 3, 4)
    values = {"ones": np.ones(shape), "edges": EDGES}.get(kernel, normal(rng, *shape))
    layer = layers.Conv2D(values.shape[-1], 3, strides, padding, use_bias=False)
    model = functional(layer, (20, 20, values.shape[-2]))
    model.set_weights([values])
    truth = oracles.linear_norm(model, model.input_shape[1:])
    assert truth * (1 - 1e-6) <= lip.lipschitz_bound(model).value <= truth * 1.05


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x, "product"),
        (lambda x: 1 / x, "divisor"),
        (lambda x: ops.matmul(x, ops.swapaxes(x, 2, 3)), "constant matrix"),
        (layers.ReLU(threshold=1), "jumps"),
        (lambda x: ops.cast(x, "int32"), "jump"),
        (lambda x: ops.celu(x, -1.0), "not positive"),
        (layers.Softmax(axis=0), "batch"),
        (lambda x: layers.Concatenate(axis=0)([x, x]), "batch"),
        (lambda x: x + np.ones((3, *IMAGE), "float32"), "batch"),
        (lambda x: ops.stack([x, x]), "batch"),
        (lambda x: ops.reshape(x, (-1, 2)), "batch"),
        (lambda x: ops.transpose(x), "batch"),
        (lambda x: ops.swapaxes(x, -4, 1), "batch"),
        (lambda x: ops.flip(x), "batch"),
        (lambda x: ops.mean(x, 0, keepdims=True), "batch"),
        (lambda x: ops.tile(x, (2, 1, 1, 1)), "batch"),
        (lambda x: ops.pad(x, [(1, 0), (0, 0), (0, 0), (0, 0)]), "batch"),
        (lambda x: x[::-1, :], "batch"),
        (lambda x: x[..., ::-1, :, :, :], "batch"),
        (lambda x: ops.softmax(ops.sum(x, (1, 2, 3))), "batch"),
        (lambda x: ops.take(x, np.array([9]), axis=1), "out of range"),
        (lambda x: ops.clip(x, 1, 0), "not in order"),
        (layers.RandomCrop(2, 2), "returns its input"),
        (layers.CenterCrop(8, 8), "resizes"),
        (layers.Resizing(2, 2, crop_to_aspect_ratio=True), "option `crop_to_aspect_ratio=True`"),
        (lambda x: layers.Dropout(0.5)(x, training=True), "training=True"),
        (lambda x: functional(layers.Dropout(0.5), IMAGE)(x, training=True), "training=True"),
        (lambda x: layers.BatchNormalization()(x, training=True), "training=True"),
        (lambda x: layers.RandomFlip()(x, training=True), "training=True"),
        (layers.BatchNormalization(moving_variance_initializer="zeros", epsilon=0), "variance"),
        (layers.Dense(2, kernel_initializer=keras.initializers.Constant(np.nan)), "not finite"),
        (layers.Conv2D(2, 3, kernel_initializer=keras.initializers.Constant(np.inf)), "not finite"),
        (layers.PReLU(keras.initializers.Constant(np.nan)), "not finite"),
    ],
)
def test_what_has_no_constant_is_refused(function, reason):
    with pytest.raises(lip.UnboundedError, match=reason):
        lip.lipschitz_bound(functional(function, IMAGE))


@pytest.mark.parametrize("seed", range(6))
def test_padded_average_pooling_of_unknown_size(seed):
    window, stride = np.random.default_rng(seed).integers(1, 6, 2).tolist()
    model = functional(layers.AveragePooling1D(window, stride, "same"), (None, 1))
    truth = max(oracles.norm_at(model, np.zeros((n, 1), "float32")) for n in range(1, 20))
    assert truth * (1 - 1e-6) <= lip.lipschitz_bound(model).value <= truth * 1.3
