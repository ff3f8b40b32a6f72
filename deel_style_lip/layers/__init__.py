"""Layers whose Lipschitz constant is known."""

from deel_style_lip.layers.activations import FullSort, GroupSort, GroupSort2
from deel_style_lip.layers.convolutional import SpectralConv2D
from deel_style_lip.layers.dense import FrobeniusDense, SpectralDense
from deel_style_lip.layers.pooling import ScaledAveragePooling2D, ScaledL2NormPooling2D

__all__ = [
    "FrobeniusDense",
    "FullSort",
    "GroupSort",
    "GroupSort2",
    "ScaledAveragePooling2D",
    "ScaledL2NormPooling2D",
    "SpectralConv2D",
    "SpectralDense",
]
