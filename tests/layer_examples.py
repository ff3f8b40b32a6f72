"""Small instances of every public layer, on which the contract is checked."""

import keras
import numpy as np

import deel_style_lip as lip

K = 0.5
FIRST = {"data_format": "channels_first"}


def conv(filters, kernel_size, **others):
    return {"filters": filters, "kernel_size": kernel_size, **others}


# For each layer: (arguments, shape of one sample). A public layer without a row fails the tests.
EXAMPLES = {
    "SpectralDense": [
        ({"units": 5}, (9,)),
        ({"units": 12, "bjorck_order": 1, "use_bias": False}, (2, 4)),
        ({"units": 6, "eps_bjorck": None}, (6,)),
        ({"units": 6, "eps_bjorck": 0.3, "maxiter_bjorck": 1, "activation": "relu"}, (7,)),
    ],
    "FrobeniusDense": [({"units": 4}, (7,)), ({"units": 4, "disjoint_neurons": False}, (7,))],
    "SpectralConv1D": [
        (conv(4, 3, strides=2, dilation_rate=3, padding="causal", groups=2), (9, 4)),
    ],
    "SpectralConv2D": [
        (conv(4, 3), (6, 6, 2)),
        (conv(9, (2, 3), strides=(2, 1), padding="valid"), (6, 5, 1)),
        (conv(2, 3, dilation_rate=2, eps_bjorck=None, **FIRST), (3, 6, 7)),
        (conv(4, 3, strides=2, padding="circular", groups=2, eps_bjorck=None), (5, 4, 4)),
    ],
    "SpectralConv3D": [(conv(2, (2, 3, 1), padding="reflect"), (3, 3, 2, 2))],
    "SpectralConv1DTranspose": [(conv(4, 4, strides=2, padding="symmetric", groups=2), (5, 4))],
    "SpectralConv2DTranspose": [(conv(2, 3, strides=2, output_padding=0, **FIRST), (3, 3, 4))],
    "SpectralConv3DTranspose": [(conv(2, 2, dilation_rate=2, padding="valid"), (2, 2, 1, 2))],
    "SpectralDepthwiseConv1D": [({"kernel_size": 3, "padding": "symmetric", **FIRST}, (3, 6))],
    "SpectralDepthwiseConv2D": [
        ({"kernel_size": 3, "depth_multiplier": 2, "strides": 2}, (5, 5, 3)),
    ],
    "FrobeniusConv2D": [(conv(2, 3, groups=2, padding="circular"), (4, 4, 4))],
    "OrthoConv1D": [(conv(6, 4, dilation_rate=2, groups=2, padding="causal"), (7, 4))],
    "OrthoConv2D": [
        (conv(4, 3), (4, 4, 4)),
        (conv(9, 3, strides=2, padding="same", **FIRST), (2, 5, 5)),
    ],
    "OrthoConv3D": [(conv(2, (2, 2, 1), use_bias=False), (3, 2, 2, 3))],
    "OrthoConv2DTranspose": [(conv(2, 4, strides=2), (3, 2, 6))],
    "SLLDense": [({"units": 7}, (5,))],
    "SLLConv1D": [(conv(2, 2, dilation_rate=2, padding="circular", use_bias=False), (6, 3))],
    "SLLConv2D": [(conv(4, (3, 2), **FIRST), (2, 4, 4))],
    "GroupSort": [({"n": 3}, (4, 4, 6)), ({"n": 4, **FIRST}, (8, 3, 3))],
    "GroupSort2": [({}, (8,)), (FIRST, (4, 3, 3))],
    "MaxMin": [({}, (2, 4))],
    "FullSort": [({}, (2, 5))],
    "Abs": [({}, (2, 3))],
    "CReLU": [(FIRST, (2, 3))],
    "ConstPReLU": [({"alpha_initializer": "ones", **FIRST}, (3, 2))],
    "PReLUlip": [({}, (5,))],
    "Householder": [({}, (6,)), ({"theta_initializer": "random_normal", **FIRST}, (4, 2, 2))],
    "ScaledAveragePooling1D": [({"pool_size": 3, "strides": 1}, (7, 2))],
    "ScaledAveragePooling2D": [({}, (4, 5, 2)), ({"pool_size": 3, "strides": 2}, (7, 7, 1))],
    "ScaledAveragePooling3D": [({}, (2, 4, 3, 2))],
    "ScaledL2NormPooling1D": [({}, (6, 2))],
    "ScaledL2NormPooling2D": [
        ({"pool_size": (2, 3)}, (4, 6, 2)),
        ({"pool_size": 3, "strides": 1, **FIRST}, (2, 6, 6)),
    ],
    "ScaledL2NormPooling3D": [({"pool_size": (1, 2, 2), **FIRST}, (2, 2, 4, 2))],
    "ScaledPNormPooling1D": [({"p": 1, "pool_size": 3, "strides": 2}, (8, 2))],
    "ScaledPNormPooling2D": [
        ({"p": 1.5}, (4, 4, 2)),
        ({"p": float("inf"), "strides": 1}, (4, 4, 1)),
    ],
    "ScaledPNormPooling3D": [({"p": 40, **FIRST}, (2, 2, 4, 2))],
    "ScaledGlobalAveragePooling1D": [({"keepdims": True}, (5, 2))],
    "ScaledGlobalAveragePooling2D": [(FIRST, (2, 3, 4))],
    "ScaledGlobalAveragePooling3D": [({"keepdims": True, **FIRST}, (2, 2, 3, 2))],
    "ScaledGlobalL2NormPooling1D": [(FIRST, (2, 5))],
    "ScaledGlobalL2NormPooling2D": [({}, (3, 4, 2))],
    "ScaledGlobalL2NormPooling3D": [({"keepdims": True}, (2, 2, 3, 2))],
    "InvertibleDownSampling": [({"pool_size": (2, 3)}, (4, 3, 2)), (FIRST, (2, 2, 4, 2))],
    "InvertibleUpSampling": [({"pool_size": 3, **FIRST}, (6, 2))],
    "BatchCentering": [({}, (5,)), ({"momentum": 0.5, "use_bias": False, **FIRST}, (2, 3, 3))],
    "LayerCentering": [({}, (2, 5)), ({"axis": (2, 3), "use_bias": False, **FIRST}, (2, 3, 3))],
    "LipschitzRNN": [
        ({"units": 4}, (5, 3)),
        (
            {"units": 3, "activation": "tanh", "return_sequences": True, "go_backwards": True},
            (4, 2),
        ),
    ],
    "ResidualMerge": [({"alpha": 0.9}, [(2, 3), (2, 3)])],
}
CASES = [(name, index) for name in EXAMPLES for index in range(len(EXAMPLES[name]))]


def example(name, index):
    """The layer, the shape of a sample, and the constant of the whole layer."""
    arguments, shape = EXAMPLES[name][index]
    layer = getattr(lip.layers, name)(**arguments, k_coef_lip=K)
    per_output = getattr(layer, "disjoint_neurons", False)
    return layer, shape, K * (layer.units**0.5 if per_output else 1)


def side_by_side(cases):
    """One classifier in which each of these layers reads a projection of the input."""
    inputs, branches = keras.Input((6,)), []
    for case in cases:
        layer, shape, _ = example(*case)
        shapes = shape if isinstance(shape, list) else [shape]
        parts = [
            keras.layers.Reshape(part)(keras.layers.Dense(int(np.prod(part)))(inputs))
            for part in shapes
        ]
        branches.append(keras.layers.Flatten()(layer(parts if shapes is shape else parts[0])))
    return lip.Model(inputs, lip.layers.FrobeniusDense(3)(keras.layers.Concatenate()(branches)))
