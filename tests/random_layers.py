"""Draws stock layers and ops with random options, dtypes and call arguments."""

import keras
import numpy as np
from keras import layers, ops

from deel_style_lip.program import rules

ACTIVATIONS = """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu linear log_sigmoid
log_softmax mish relu relu6 selu sigmoid silu soft_shrink softmax softplus softsign sparse_plus
sparse_sigmoid sparsemax squareplus tanh tanh_shrink exponential"""
ODD_DTYPES = ("float64", "float64", "float32", "mixed_float16", "bfloat16", "int32")


class Draws:
    def __init__(self, rng):
        self.rng = rng

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def count(self, most, least=1):
        return int(self.rng.integers(least, most + 1))

    def number(self):
        """Usually about 1, but sometimes tiny or huge."""
        return float(self.rng.normal() * 10.0 ** self.one(0, 0, 0, 0, 0, -2, 2, 4, -7, 7, -15, 15))

    def numbers(self, x):
        """One number, or one for each channel; sometimes more, which widens the tensor."""
        size = self.one(None, None, x.shape[-1], 3 if x.shape[-1] == 1 else None)
        return (
            self.number()
            if size is None
            else np.float32(self.number() * self.rng.normal(size=size))
        )

    def activation(self):
        return self.one(None, self.one(*ACTIVATIONS.split()))

    def data_format(self):
        return self.one("channels_last", "channels_last", "channels_first")


def layer(draw, x):
    """A class and its options, for this input."""
    rank, axis = x.ndim - 2, draw.one(-1, draw.count(x.ndim - 1))
    flag = lambda: draw.chance(0.5)  # noqa: E731
    anywhere = [
        lambda: (
            "Dense",
            {
                "units": draw.count(4),
                "activation": draw.activation(),
                "use_bias": flag(),
                "lora_rank": draw.one(None, 2),
            },
        ),
        lambda: (
            "EinsumDense",
            {
                "equation": "...a,abc->...cb",
                "output_shape": (2, 2),
                "bias_axes": draw.one(None, "b"),
                "activation": draw.activation(),
            },
        ),
        lambda: (
            "SpectralNormalization",
            {"layer": layers.Dense(3, draw.activation()), "power_iterations": 2},
        ),
        lambda: ("Activation", {"activation": draw.one(*ACTIVATIONS.split())}),
        lambda: (
            "ReLU",
            {
                "max_value": draw.one(None, 0.5, 6),
                "negative_slope": draw.one(0, abs(draw.number())),
                "threshold": draw.one(0, 0, 0, 0.5),
            },
        ),
        lambda: ("LeakyReLU", {"negative_slope": abs(draw.number())}),
        lambda: ("PReLU", {"shared_axes": draw.one(None, [1])}),
        lambda: ("ELU", {"alpha": draw.number()}),
        lambda: ("Softmax", {"axis": draw.one(axis, list(range(1, x.ndim)))}),
        lambda: ("Rescaling", {"scale": draw.numbers(x), "offset": draw.one(0.0, draw.numbers(x))}),
        lambda: (
            "Normalization",
            {
                "axis": draw.one(None, axis),
                "mean": draw.number(),
                "variance": abs(draw.number()),
                "invert": flag(),
            },
        ),
        lambda: (
            "BatchNormalization",
            {
                "axis": axis,
                "center": flag(),
                "scale": flag(),
                "epsilon": draw.one(1e-3, 1e-9, 2.0),
                "renorm": flag(),
                "trainable": flag(),
            },
        ),
        lambda: (draw.one("Dropout", "AlphaDropout", "GaussianDropout"), {"rate": 0.5}),
        lambda: ("GaussianNoise", {"stddev": 0.5}),
        lambda: ("Flatten", {"data_format": draw.data_format()}),
        lambda: ("Reshape", {"target_shape": (-1, 1)}),
        lambda: ("Permute", {"dims": (1 + draw.rng.permutation(x.ndim - 1)).tolist()}),
        lambda: (draw.one("Identity", "ActivityRegularization"), {}),
        lambda: ("Pipeline", {"layers": [layers.Rescaling(draw.number()), layers.Dropout(0.5)]}),
    ]
    if not 1 <= rank <= 3:
        return draw.one(*anywhere, lambda: ("RepeatVector", {"n": 3}))()

    def sizes(most):
        return tuple(draw.count(most) for _ in range(rank))

    def window(**more):
        spacing = draw.one({"strides": sizes(2)}, {"dilation_rate": sizes(2)}, {})
        padding = draw.one("same", "valid", "causal" if rank == 1 else "same")
        common = {"padding": padding, "data_format": draw.data_format(), "use_bias": flag()}
        return dict(kernel_size=sizes(3), activation=draw.activation(), **common, **spacing, **more)

    spatial = [
        lambda: ("Conv{}D", window(filters=2, groups=draw.count(2), lora_rank=draw.one(None, 1))),
        lambda: ("Conv{}DTranspose", window(filters=2, output_padding=draw.one(None, 0, 1))),
        lambda: ("DepthwiseConv{}D", window(depth_multiplier=draw.count(2))),
        lambda: ("SeparableConv{}D", window(filters=2, depth_multiplier=draw.count(2))),
        lambda: (
            draw.one("MaxPooling{}D", "AveragePooling{}D"),
            {
                "pool_size": sizes(3),
                "strides": draw.one(None, sizes(2)),
                "padding": draw.one("same", "valid"),
                "data_format": draw.data_format(),
            },
        ),
        lambda: (
            draw.one("GlobalMaxPooling{}D", "GlobalAveragePooling{}D"),
            {"keepdims": flag(), "data_format": draw.data_format()},
        ),
        lambda: ("ZeroPadding{}D", {"padding": draw.count(2), "data_format": draw.data_format()}),
        lambda: ("Cropping{}D", {"cropping": ((0, 1),) * rank if rank > 1 else (1, 0)}),
        lambda: ("UpSampling{}D", {"size": draw.count(3)}),
        lambda: ("SpatialDropout{}D", {"rate": 0.5}),
        lambda: (
            "TimeDistributed",
            {
                "layer": draw.one(
                    layers.Dense(2, draw.activation()),
                    layers.BatchNormalization(),
                    layers.Softmax(),
                )
            },
        ),
    ]
    methods = ("nearest", "bilinear", "bicubic", "lanczos3")
    of_images = [
        lambda: (
            "UpSampling2D",
            {
                "size": sizes(3),
                "interpolation": draw.one(*methods),
                "data_format": draw.data_format(),
            },
        ),
        lambda: (
            "Resizing",
            {
                "height": draw.count(7),
                "width": draw.count(7),
                "interpolation": draw.one(*methods),
                "antialias": flag(),
                "crop_to_aspect_ratio": draw.chance(0.1),
                "pad_to_aspect_ratio": draw.chance(0.1),
            },
        ),
        lambda: (
            "CenterCrop",
            {"height": draw.count(4), "width": draw.count(4), "data_format": draw.data_format()},
        ),
        lambda: (
            draw.one(*rules.AUGMENTATIONS).removeprefix("layers."),
            draw.one({}, {"factor": 0.5}),
        ),
    ]
    name, options = draw.one(*anywhere, *spatial, *spatial, *of_images * (rank == 2))()
    return name.format(rank), options


def op(draw, x):
    axis = draw.one(-1, -1, 1, draw.count(x.ndim - 1, least=0))
    merge = getattr(
        layers, draw.one("Add", "Subtract", "Average", "Maximum", "Minimum", "Concatenate")
    )
    margins = [(0, 0)] + [(draw.count(1, 0), 1)] * (x.ndim - 1)
    return draw.one(
        lambda: draw.one(ops.add, ops.subtract, ops.multiply, ops.divide, ops.maximum)(
            x, draw.numbers(x)
        ),
        lambda: draw.numbers(x) - x if draw.chance(0.5) else -ops.abs(x),
        lambda: merge()([x, called(draw, x) if draw.chance(0.5) else ops.flip(x, -1)]),
        lambda: x + draw.one(ops.mean, ops.sum, ops.max)(x, axis, keepdims=True),
        lambda: ops.min(x, axis, keepdims=True, initial=draw.one(None, 0.5)),
        lambda: draw.one(ops.sin, ops.cos, ops.softplus, ops.silu, ops.hard_tanh, ops.squareplus)(
            x
        ),
        lambda: draw.one(ops.elu, ops.celu, ops.leaky_relu, ops.soft_shrink)(x, draw.number()),
        lambda: ops.gelu(x, approximate=draw.chance(0.5)),
        lambda: ops.clip(x, -abs(draw.number()), abs(draw.number())),
        lambda: ops.diff(x, draw.count(2), axis),
        lambda: ops.sort(ops.roll(x, 1, axis), axis),
        lambda: ops.concatenate(ops.split(x, x.shape[-1], -1)[::-1] * draw.count(2), axis),
        lambda: ops.concatenate([x[..., :2], x[..., 1:]], -1),
        lambda: ops.pad(x, margins, draw.one("constant", "reflect", "symmetric")),
        lambda: ops.take(ops.repeat(x, 2, axis), draw.rng.integers(-2, 2, 3), axis=axis),
        lambda: ops.cast(x, draw.one("float32", "float64", "float64", "float16")),
        lambda: x @ draw.rng.normal(size=(x.shape[-1], 3)).astype(draw.one("float32", "float64")),
    )()


def called(draw, x):
    name, options = layer(draw, x)
    if draw.chance(0.1):
        options.update(
            dtype=draw.one(*ODD_DTYPES), **({"autocast": False} if draw.chance(0.2) else {})
        )
    made, arguments = getattr(layers, name)(**options), {}
    if draw.chance(0.1):
        made = keras.Sequential(
            [keras.Input(x.shape[1:], dtype=draw.one(x.dtype, "float32")), made]
        )
    if draw.chance(0.15):
        arguments["training"] = draw.one(True, False, None)
    if name == "Softmax" and draw.chance(0.3):
        arguments["mask"] = draw.rng.random((1, *x.shape[1:])) < 0.7
    return made(x, **arguments)


def features(draw):
    """A model of one to four drawn operations that runs, with random weights."""
    while True:
        shape = draw.one((1,), (5,), (40,), (6, 2), (7, 1), (4, 5, 2), (5, 4, 3), (3, 3, 4, 2))
        x = inputs = keras.Input(shape, dtype=keras.config.dtype_policy().variable_dtype)
        try:
            for _ in range(draw.count(4)):
                x = (op if draw.chance(0.3) else called)(draw, x)
            model = keras.Model(inputs, layers.Flatten(dtype=x.dtype)(x))
            shape = model(np.ones((3, *shape)), training=False).shape
            assert shape == (3, model.output_shape[1]) and 0 < shape[1] < 3000
            break
        except Exception:  # Keras itself refuses this draw
            continue
    for weight in model.weights:
        values = draw.rng.normal(size=weight.shape) * draw.one(1, 1, 1, abs(draw.number()))
        weight.assign(np.abs(values) if "variance" in weight.name else values)
    return model
