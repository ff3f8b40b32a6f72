"""Convolutions of random geometry, against matrices that are written out from the definition."""

import keras
import numpy as np
import oracles
import pytest
import scipy.linalg
from support import awkward_weights, functional, normal, scramble

import deel_style_lip as lip
from deel_style_lip import layers

SLACK = 1 + 1e-5


def random_geometry(rng, rank):
    most = (5, 4, 2)[rank - 1]
    draw = lambda top: tuple(rng.integers(1, top + 1, rank).tolist())  # noqa: E731
    return {
        "kernel_size": draw(most),
        "strides": draw(min(3, most)) if rng.random() < 0.6 else (1,) * rank,
        "dilation_rate": draw(min(3, most)) if rng.random() < 0.4 else (1,) * rank,
        "data_format": str(rng.choice(["channels_last", "channels_first"])),
    }


def extents(geometry):
    return (np.array(geometry["kernel_size"]) - 1) * geometry["dilation_rate"] + 1


def laid_out(layer, sizes, channels):
    return (*sizes, channels) if layer.data_format == "channels_last" else (channels, *sizes)


def matrix_of(layer, sizes):
    """The oracle's matrix for the layer's effective kernel."""
    kernel, name = np.array(layer.effective_kernel()), type(layer).__name__
    groups = kernel.shape[-2] if "Depthwise" in name else layer.groups
    if "Depthwise" in name:
        kernel = kernel.reshape(*layer.kernel_size, 1, -1)
    geometry = (layer.strides, layer.dilation_rate, layer.padding, groups, "Transpose" in name)
    return oracles.convolution_matrix(kernel, sizes, *geometry)


def assert_applies(matrix, function, layer, shape, rng):
    x = normal(rng, 2, *shape)
    last = lambda a: np.moveaxis(a, 1 if layer.data_format == "channels_first" else -1, -1)  # noqa: E731
    actual = last(np.array(function(x)) - np.array(function(0 * x))).reshape(2, -1)
    np.testing.assert_allclose(actual, last(x).reshape(2, -1) @ matrix.T, atol=1e-5)


def test_random_spectral_convolution(case):
    rng = np.random.default_rng(case)
    rank, groups = 1 + case % 3, int(rng.choice([1, 1, 2, 3]))
    geometry = random_geometry(rng, rank)
    kind = rng.choice(["Conv{}D", "Conv{}DTranspose", "DepthwiseConv{}D"][: 2 + (rank < 3)])
    padding = str(rng.choice(["same", "valid", "circular", "reflect", "symmetric"]))
    widths = {"filters": groups * int(rng.integers(1, 3)), "groups": groups}
    if "Depthwise" in kind:
        widths = {"depth_multiplier": int(rng.integers(1, 3))}
    layer = getattr(layers, "Spectral" + kind.format(rank))(
        **widths, **geometry, padding=padding, eps_bjorck=None if case % 4 == 0 else 1e-4
    )
    least = 1 if padding in ("same", "circular") else extents(geometry)
    sizes = (least + rng.integers(0, (12, 5, 3)[rank - 1], rank)).tolist()
    shape = laid_out(layer, sizes, channels := groups * int(rng.integers(1, 3)))
    declared = laid_out(layer, [None] * rank, channels) if rng.random() < 0.3 else shape
    model = scramble(functional(layer, declared), rng)
    if rng.random() < 0.5:  # taps of one sign come closest to the bound
        layer.kernel.assign(np.abs(layer.kernel) + 3)

    matrix = matrix_of(layer, sizes)
    assert oracles.singular_values(matrix)[0] <= lip.lipschitz_bound(model).value <= SLACK
    for function in (model, lip.vanilla_export(model)):
        assert_applies(matrix, function, layer, shape, rng)


def test_random_orthogonal_convolution(case):
    rng = np.random.default_rng(case)
    name = ("OrthoConv1D", "OrthoConv2D", "OrthoConv2DTranspose", "OrthoConv3D")[case % 4]
    rank, groups, transposed = int(name[9]), int(rng.choice([1, 1, 2])), "Transpose" in name
    geometry = random_geometry(rng, rank)
    narrow, wide = (groups * int(rng.integers(1, top)) for top in (5, 10))
    channels, filters = (wide, narrow) if transposed else (narrow, wide)
    layer = getattr(layers, name)(filters, **geometry, groups=groups)
    sizes = rng.integers(1, (8, 4, 3)[rank - 1], rank) * (1 if transposed else layer.strides)
    shape = laid_out(layer, sizes.tolist(), channels)

    places = zip(
        *(geometry[key] for key in ("kernel_size", "strides", "dilation_rate")), strict=True
    )
    phases = np.prod([len({tap * d % s for tap in range(k)}) for k, s, d in places])
    if phases * narrow < min(wide, np.prod(layer.strides) * narrow):  # the rank falls short
        with pytest.raises(ValueError, match="cannot be orthogonal.*miss some pixels"):
            functional(layer, shape)
        return
    model = scramble(functional(layer, shape), rng)
    if rng.random() < 0.5:
        for weight in (layer.kernel, *layer.extras):
            weight.assign(awkward_weights(weight.shape, rng)[rng.integers(11)])
    matrix = matrix_of(layer, sizes)
    values = oracles.singular_values(matrix)
    assert 1 - 1e-5 <= values[-1] <= values[0] <= lip.lipschitz_bound(model).value <= SLACK
    assert_applies(matrix, model, layer, shape, rng)
    reported = lip.singular_values(model)[layer.name]
    np.testing.assert_allclose([reported.smallest, reported.largest], 1, atol=1e-5)


def signs(weight):
    """Nearly orthonormal columns of equal magnitudes, whose rounding errors do not cancel."""
    if weight.ndim == 1 or max(weight.shape) != 384:
        return weight
    thirds = np.linalg.qr(np.tril(np.ones((3, 3))))[0]
    matrix = np.kron(scipy.linalg.hadamard(128) / 128**0.5, thirds)
    return np.broadcast_to(matrix[:, : weight.shape[-1]], weight.shape)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: layers.OrthoConv1D(384, 5), (4, 384)),
        (lambda: layers.OrthoConv2D(48, 9), (12, 12, 32)),
        (lambda: layers.OrthoConv2D(512, 4, strides=2), (4, 4, 3)),
        (lambda: layers.OrthoConv1D(16, 65), (80, 16)),
    ],
)
def test_wide_and_long_orthogonal_kernels(layer, shape, rng):
    model = functional(layer(), shape)
    layer = model.layers[-1]
    for draw in (np.array, lambda w: normal(rng, *w.shape), np.ones_like, np.zeros_like, signs):
        model.set_weights([draw(weight) for weight in model.get_weights()])
        kernel = np.asarray(layer.effective_kernel(), np.float64)
        if layer.strides[0] == 2:
            kernel = kernel.reshape(2, 2, 2, 2, 3, -1).swapaxes(1, 2).reshape(2, 2, 12, -1)
        grid = [2 * taps for taps in kernel.shape[:-2]]
        values = oracles.singular_values(np.fft.rfftn(kernel, grid, range(layer.rank)))
        assert 1 - 1e-5 <= values.min() <= values.max() <= lip.lipschitz_bound(model).value <= SLACK


@pytest.mark.parametrize("start", [1, 0])
def test_an_orthogonal_convolution_learns_another_and_stays_orthogonal(start, rng):
    teacher, student = (functional(layers.OrthoConv2D(8, 3, strides=2), (4, 4, 4)) for _ in "ts")
    x = normal(rng, 256, 4, 4, 4)
    student.set_weights([start * weight for weight in student.get_weights()])
    student.compile(keras.optimizers.Adam(0.03), "mse")
    losses = student.fit(x, scramble(teacher, rng)(x), epochs=30, verbose=0).history["loss"]
    assert losses[-1] < 0.1 * losses[0]
    values = oracles.singular_values(oracles.jacobian(student, x[0]))
    np.testing.assert_allclose(values, 1, atol=1e-5)


@pytest.mark.parametrize("padding", ["circular", "same"])
def test_an_orthogonal_convolution_exports_to_one_stock_convolution(padding, rng):
    layer = layers.OrthoConv2D(8, 3, 2, padding, dilation_rate=3, groups=2, activation="relu")
    model, x = scramble(functional(layer, (8, 8, 4)), rng), normal(rng, 2, 8, 8, 4)
    weighted = [part for part in lip.vanilla_export(model).layers if part.weights]
    assert [type(part) for part in weighted] == [keras.layers.Conv2D]
    np.testing.assert_allclose(layer.vanilla_export()(x), model(x), atol=1e-5)


@pytest.mark.parametrize("free", [False, True])
def test_a_stride_that_does_not_divide_the_circle_keeps_the_constant(free, rng):
    """Traced without sizes, the layer cannot refuse."""
    layer = layers.OrthoConv1D(4, 5, strides=2)
    model = scramble(functional(layer, (None, 2)), rng)
    function = lip.vanilla_export(model) if free else layer.vanilla_export()
    assert oracles.norm_at(function, np.zeros((5, 2), "float32")) <= SLACK


@pytest.mark.parametrize("size", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("padding", ["circular", "reflect", "symmetric"])
def test_an_all_ones_kernel_on_the_smallest_inputs(padding, size):
    layer = layers.SpectralConv2D(1, 3, padding=padding, kernel_initializer="ones")
    model, sample = functional(layer, (None, None, 1)), np.zeros((size, size, 1), "float32")
    if padding == "reflect" and size == 1:
        with pytest.raises(ValueError, match="at least"):
            model(sample[None])
    else:
        truth = oracles.singular_values(matrix_of(layer, (size, size)))[0]
        assert 0.55 < truth <= lip.lipschitz_bound(model).value <= SLACK


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (lambda: layers.OrthoConv2D(4, 3, padding="reflect"), (4, 4, 4), "repeats pixels"),
        (lambda: layers.OrthoConv2D(4, 3, 2, name="odd"), (7, 8, 4), "'odd'.*evenly.*'same'"),
        (lambda: layers.OrthoConv2D(8, 1, 2), (4, 4, 4), "at most 4 channels, not 8"),
        (lambda: layers.SpectralConv2D(3, 3, groups=2), (4, 4, 4), "divide `filters`"),
        (lambda: layers.SpectralConv2D(4, 3, groups=2, name="c"), (4, 4, 3), "'c'.*input channels"),
        (lambda: layers.SpectralConv2D(4, 3, padding="causal"), (4, 4, 3), "`padding`"),
        (lambda: layers.SpectralConv1D(4, 7, padding="valid"), (4, 3), "size"),
        (lambda: layers.SpectralConv1D(4, 7, padding="reflect"), (3, 3), r"at least \(4,\)"),
        (lambda: layers.SpectralConv1DTranspose(4, 3, 2, "same", 2), (4, 3), "`output_padding`"),
        (lambda: layers.OrthoConv2DTranspose(4, 3, 2, output_padding=1), (4, 4, 3), "'circular'"),
        (lambda: layers.SLLConv2D(4, 3, strides=2), (4, 4, 3), "strides=1"),
        (lambda: layers.SLLConv1D(4, 3, padding="reflect"), (4, 3), "'circular'"),
    ],
)
def test_what_is_impossible_says_why(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        functional(layer(), shape)


def test_depthwise_keywords_are_those_of_keras():
    layer = layers.SpectralDepthwiseConv2D(2, 2, depthwise_initializer="ones")
    np.testing.assert_allclose(layer(np.ones((1, 2, 2, 3), "float32")), 2, rtol=1e-5)
