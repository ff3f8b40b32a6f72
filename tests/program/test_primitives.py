"""Each primitive's rounding, against float64, in every runtime and on inputs built to hurt."""

import functools

import keras
import numpy as np
import oracles
import pytest
import runtimes
import tensorflow as tf
import tf2onnx
from keras import layers, ops
from scipy import special
from support import functional

import deel_style_lip as lip
from deel_style_lip.certificates.proof import Proof
from deel_style_lip.program.primitives import base, groups
from deel_style_lip.program.primitives.recurrent import Masked, Presence, Scan
from deel_style_lip.program.steps import Step

SHAPE = (4, 6, 8)
relu = functools.partial(np.maximum, 0)


def softplus(x):
    return np.logaddexp(0, x)


def tail(x):
    return np.expm1(np.minimum(x, 0))


def windows(x):
    return x.reshape(-1, 2, 2, 3, 2, 8)


def sparsemax(x):
    ordered = -np.sort(-(x := x - x.max(-1, keepdims=True)))
    return relu(x - ((ordered.cumsum(-1) - 1) / np.arange(1, 9)).max(-1, keepdims=True))


def convolved(x, kernel, bias, padding="same", **options):
    matrix = oracles.convolution_matrix(kernel, SHAPE[:2], (1, 1), (1, 1), padding, **options)
    return (x.reshape(len(x), -1) @ matrix.T).reshape(*x.shape[:3], -1) + bias


def doubled(x, axis):
    """Bilinear interpolation to twice the size."""
    places = (np.arange(2 * x.shape[axis]) - 0.5) / 2
    return np.apply_along_axis(lambda v: np.interp(places, np.arange(len(v)), v), axis, x)


def householder(x, theta):
    normal = np.float32([np.sin(theta / 2), -np.cos(theta / 2)]).astype(float)
    pairs = x.reshape(*x.shape[:-1], 2, 4)
    return pairs - 2 * normal * relu((pairs * normal).sum(-2, keepdims=True))


def recurrent(kind, **options):
    return lambda: keras.Sequential([layers.Reshape((24, 8)), kind(4, **options)])


def cell_results(x, kernel, bias, activation):
    """The activations at each of the 24 steps. The first four are the state."""
    results = [np.zeros((len(x), 4))]
    for step in x.reshape(len(x), 24, 8).swapaxes(0, 1):
        results.append(activation(np.hstack([results[-1][:, :4], step]) @ kernel + bias))
    return np.stack(results[1:], axis=1)


def sorted_pairs(x):
    return np.sort(x.reshape(-1, 2)).reshape(x.shape)


ACTIVATIONS = {
    "celu": lambda x: relu(x) + tail(x),
    "elu": lambda x: relu(x) + tail(x),
    "gelu": lambda x: x * special.ndtr(x),
    "hard_sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hard_silu": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "leaky_relu": lambda x: np.maximum(x, 0.2 * x),
    "log_sigmoid": lambda x: -softplus(-x),
    "log_softmax": lambda x: special.log_softmax(x, -1),
    "mish": lambda x: x * np.tanh(softplus(x)),
    "relu": relu,
    "selu": lambda x: 1.0507009873554805 * (relu(x) + 1.6732632423543772 * tail(x)),
    "sigmoid": special.expit,
    "silu": lambda x: x * special.expit(x),
    "soft_shrink": lambda x: x - np.clip(x, -0.5, 0.5),
    "softmax": lambda x: special.softmax(x, -1),
    "softplus": softplus,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "sparse_plus": lambda x: np.where(x < 1, relu(x + 1) ** 2 / 4, x),
    "sparse_sigmoid": lambda x: np.clip((x + 1) / 2, 0, 1),
    "sparsemax": sparsemax,
    "squareplus": lambda x: (x + np.sqrt(x**2 + 4)) / 2,
    "tanh": np.tanh,
    "tanh_shrink": lambda x: x - np.tanh(x),
}
ours = lip.layers
# A maker of the operation, and its value in float64 for an input and the model's weights.
EXAMPLES = {
    **{name: (functools.partial(layers.Activation, name), f) for name, f in ACTIVATIONS.items()},
    "sin": (lambda: ops.sin, np.sin),
    "cos": (lambda: ops.cos, np.cos),
    "rough_gelu": (
        lambda: ops.gelu,
        lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    ),
    "steep_elu": (lambda: layers.ELU(1e3), lambda x: relu(x) + 1e3 * tail(x)),
    "prelu": (layers.PReLU, lambda x, alpha: np.where(x < 0, alpha * x, x)),
    "dense": (lambda: layers.Dense(5), lambda x, kernel, bias: x @ kernel + bias),
    "long_dense": (
        lambda: keras.Sequential([layers.Flatten(), layers.Dense(3)]),
        lambda x, kernel, bias: x.reshape(len(x), -1) @ kernel + bias,
    ),
    "einsum": (
        lambda: layers.EinsumDense("abcd,bde->abce", (4, 6, 3)),
        lambda x, kernel: np.einsum("abcd,bde->abce", x, kernel),
    ),
    "convolution": (lambda: layers.Conv2D(3, 3, padding="same"), convolved),
    "transposed": (
        lambda: layers.Conv2DTranspose(3, 3, padding="same"),
        functools.partial(convolved, transposed=True),
    ),
    "depthwise": (
        lambda: layers.DepthwiseConv2D(3, padding="same"),
        lambda x, kernel, bias: convolved(x, kernel.reshape(3, 3, 1, 8), bias, groups=8),
    ),
    "rescaling": (lambda: layers.Rescaling(3.0, -3e4), lambda x: 3 * x - 3e4),
    "subnormal_factor": (lambda: layers.Rescaling(2.0**-130), lambda x: x * 2.0**-130),
    "normalization": (
        lambda: layers.Normalization(mean=1e4, variance=9.0),
        lambda x: (x - 1e4) / 3,
    ),
    "batch_normalization": (
        layers.BatchNormalization,
        lambda x, gamma, beta, mean, variance: (x - mean) * gamma / np.sqrt(variance + 1e-3) + beta,
    ),
    "sum": (
        lambda: lambda x: layers.Average()([x, -x[:, ::-1], x]),
        lambda x: (2 * x - x[:, ::-1]) / 3,
    ),
    "difference": (lambda: lambda x: ops.diff(x, 2), lambda x: np.diff(x, 2)),
    "cast": (lambda: lambda x: ops.cast(ops.cast(x, "float64"), "float32"), lambda x: x),
    "mean": (layers.GlobalAveragePooling2D, lambda x: x.mean((1, 2))),
    "centering": (ours.LayerCentering, lambda x, bias: x - x.mean(-1, keepdims=True) + bias),
    "average_pooling": (lambda: layers.AveragePooling2D(2), lambda x: windows(x).mean((2, 4))),
    "max_pooling": (layers.MaxPooling2D, lambda x: windows(x).max((2, 4))),
    "resize": (
        lambda: layers.UpSampling2D(interpolation="bilinear"),
        lambda x: doubled(doubled(x, 1), 2),
    ),
    "pairs": (ours.GroupSort2, sorted_pairs),
    "sort": (ours.FullSort, np.sort),
    "halves": (ours.CReLU, lambda x: np.concatenate([relu(x), relu(-x)], -1)),
    "householder": (ours.Householder, householder),
    "reflection": (
        lambda: ours.SLLDense(5),
        lambda x, kernel, bias, _: x - 2 * relu(x @ kernel + bias) @ kernel.T,
    ),
    "l2_pooling": (ours.ScaledL2NormPooling2D, lambda x: np.sqrt((windows(x) ** 2).sum((2, 4)))),
    "l3_pooling": (
        lambda: ours.ScaledPNormPooling2D(p=3),
        lambda x: np.cbrt((np.abs(windows(x)) ** 3).sum((2, 4))),
    ),
    "l2_norm": (ours.ScaledGlobalL2NormPooling2D, lambda x: np.sqrt((x**2).sum((1, 2)))),
    "distributed": (
        lambda: layers.TimeDistributed(layers.Softmax(1)),
        lambda x: special.softmax(x, 2),
    ),
    "last_state": (
        recurrent(ours.LipschitzRNN),
        lambda x, kernel, bias, *_: cell_results(x, kernel, bias, sorted_pairs)[:, -1],
    ),
    "sequence": (
        recurrent(ours.LipschitzRNN, return_sequences=True),
        lambda x, kernel, bias, *_: cell_results(x, kernel, bias, sorted_pairs)[..., 4:],
    ),
    "simple_rnn": (
        recurrent(layers.SimpleRNN, return_sequences=True),
        lambda x, inner, outer, bias: cell_results(x, np.vstack([outer, inner]), bias, np.tanh),
    ),
}


@functools.cache
def hurtful_inputs():
    rng, size = np.random.default_rng(0), np.prod(SHAPE)
    scales = [
        1e-43,
        1e-38,
        1e-30,
        1e-22,
        1e-19,
        1e-12,
        1e-7,
        1e-3,
        0.1,
        1,
        3,
        10,
        100,
        1e6,
        1e10,
        1e16,
    ]
    patterns = [
        rng.normal(size=size),
        np.full(size, 1.1),
        np.full(size, -0.7),
        np.resize([1.3, -1.3], size),
    ]
    rows = [scale * pattern for scale in scales for pattern in patterns]
    rows += [offset + rng.normal(size=size) for offset in (-1e6, -90, 89, 1e4, 1e6)]
    rows += [np.full(size, value) for value in np.linspace(-20, 20, 161) + 0.0137]
    rows.append(np.append(2.0**24, np.full(size - 1, 0.99)))  # each later term is lost
    return np.float32(rows).reshape(-1, *SHAPE)


@functools.cache
def example(name):
    """The model, its proof, and its exact outputs."""
    make, oracle = EXAMPLES[name]
    model, rng = functional(make(), SHAPE), np.random.default_rng(0)
    for weight in model.weights:
        values = rng.normal(size=weight.shape) + 1e4 * (weight.name == "moving_mean")
        weight.assign(np.abs(values) if "variance" in weight.name else values)
    weights = model.get_weights()
    if name == "reflection":
        weights[0] = model.layers[-1].effective_kernel()
    if name in ("last_state", "sequence"):
        weights[0] = model.layers[-1].layers[-1].cell.dense.effective_kernel()
    if name == "simple_rnn":  # so that it contracts
        weights[1] /= 1.1 * np.linalg.norm(weights[1], 2)
        model.set_weights(weights)
    with np.errstate(all="ignore"):
        return model, Proof(model), oracle(np.float64(hurtful_inputs()), *map(np.float64, weights))


def outputs_in(runtime, folder):
    """Those of every example, from one graph, since each conversion takes a second."""
    x, examples = hurtful_inputs(), {name: example(name) for name in EXAMPLES}

    def every_example(inputs):
        if "Keras" in runtime:
            return {name: model(inputs) for name, (model, _, _) in examples.items()}
        names = [name for name in examples if (name, runtime) != ("cast", "LiteRT")]  # no float64
        # Each gets a copy of its own, so that a converter fuses its ops as if it stood alone.
        copies = {name: tf.minimum(inputs, 1e30 * (1 + i)) for i, name in enumerate(names)}
        return {name: examples[name][1].program.run(copies[name])[0] for name in names}

    signature = [tf.TensorSpec((None, *SHAPE), name="inputs")]
    function = tf.function(every_example, signature, autograph=False, jit_compile="XLA" in runtime)
    if runtime == "onnxruntime":
        tf2onnx.convert.from_function(function, signature, opset=18, output_path=folder / "onnx")
        return runtimes.onnx(folder / "onnx")(x)
    if runtime == "LiteRT":
        tf.saved_model.save(tf.Module(), folder / "saved", function)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved"))
        (folder / "litert").write_bytes(converter.convert())
        return runtimes.litert(folder / "litert")(x)
    return function(x)


@pytest.mark.parametrize(
    "runtime", ["TensorFlow", "XLA", "LiteRT", "onnxruntime", "Keras", "Keras under XLA"]
)
def test_the_error_is_within_the_allowance(runtime, tmp_path):
    x, shares = tf.constant(hurtful_inputs()), {}
    for name, found in outputs_in(runtime, tmp_path).items():
        _, proof, exact = example(name)
        program, allowance = proof.program, proof.allowance
        (source,), (output,) = program.inputs, program.outputs
        # These inputs are exact, so the allowance for their own rounding is left out.
        own = allowance.errors[output] - proof.constants.bounds[output] * allowance.errors[source]
        tensors = program.interpret([x], Step.apply)
        offsets, _ = allowance.evaluate(
            [np.maximum(own, 0), allowance.overflow], tensors, "float64"
        )
        allowed, overflow = np.transpose(offsets)
        errors = np.linalg.norm(
            np.float64(found).reshape(len(x), -1) - exact.reshape(len(x), -1), axis=1
        )
        assert (overflow < 1).mean() > 0.9, name
        flushed = 2.0**-126 * np.sqrt(np.prod(SHAPE))  # which the allowance for the input covers
        shares[name] = np.max(errors / (allowed + flushed), where=overflow < 1, initial=0)
    assert {name: share for name, share in shares.items() if not share <= 1} == {}
    assert sum(share > 0.02 for share in shares.values()) > len(shares) / 2  # nor is it vast


def test_every_primitive_has_an_example():
    def kinds(cls):
        return {kind for sub in cls.__subclasses__() for kind in {sub, *kinds(sub)}}

    used = {type(step.primitive) for name in EXAMPLES for step in example(name)[1].program.steps}
    # The error of a declared function is the user's word, a mask is exact, and `Scan` is abstract.
    exempt = {groups.Declared, Presence, Masked, Scan}
    assert kinds(base.Primitive) - used - kinds(groups.Declared) == exempt
