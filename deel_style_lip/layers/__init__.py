"""Layers whose Lipschitz constant is known."""

from deel_style_lip.core.layer import LipschitzLayer as LipschitzLayer
from deel_style_lip.layers import unconstrained as unconstrained
from deel_style_lip.layers.activations import Abs, ConstPReLU, CReLU, Householder, PReLUlip
from deel_style_lip.layers.centering import BatchCentering, LayerCentering
from deel_style_lip.layers.convolutional import (
    FrobeniusConv2D,
    SpectralConv1D,
    SpectralConv1DTranspose,
    SpectralConv2D,
    SpectralConv2DTranspose,
    SpectralConv3D,
    SpectralConv3DTranspose,
    SpectralDepthwiseConv1D,
    SpectralDepthwiseConv2D,
)
from deel_style_lip.layers.dense import FrobeniusDense, SpectralDense
from deel_style_lip.layers.global_pooling import (
    ScaledGlobalAveragePooling1D,
    ScaledGlobalAveragePooling2D,
    ScaledGlobalAveragePooling3D,
    ScaledGlobalL2NormPooling1D,
    ScaledGlobalL2NormPooling2D,
    ScaledGlobalL2NormPooling3D,
)
from deel_style_lip.layers.merging import ResidualMerge
from deel_style_lip.layers.orthogonal import (
    OrthoConv1D,
    OrthoConv2D,
    OrthoConv2DTranspose,
    OrthoConv3D,
)
from deel_style_lip.layers.pooling import (
    ScaledAveragePooling1D,
    ScaledAveragePooling2D,
    ScaledAveragePooling3D,
    ScaledL2NormPooling1D,
    ScaledL2NormPooling2D,
    ScaledL2NormPooling3D,
    ScaledPNormPooling1D,
    ScaledPNormPooling2D,
    ScaledPNormPooling3D,
)
from deel_style_lip.layers.recurrent import LipschitzRNN, LipschitzRNNCell
from deel_style_lip.layers.sampling import InvertibleDownSampling, InvertibleUpSampling
from deel_style_lip.layers.sll import SLLConv1D, SLLConv2D, SLLDense
from deel_style_lip.layers.sorting import FullSort, GroupSort, GroupSort2, MaxMin

__all__ = [
    "Abs",
    "BatchCentering",
    "CReLU",
    "ConstPReLU",
    "FrobeniusConv2D",
    "FrobeniusDense",
    "FullSort",
    "GroupSort",
    "GroupSort2",
    "Householder",
    "InvertibleDownSampling",
    "InvertibleUpSampling",
    "LayerCentering",
    "LipschitzRNN",
    "LipschitzRNNCell",
    "MaxMin",
    "OrthoConv1D",
    "OrthoConv2D",
    "OrthoConv2DTranspose",
    "OrthoConv3D",
    "PReLUlip",
    "ResidualMerge",
    "SLLConv1D",
    "SLLConv2D",
    "SLLDense",
    "ScaledAveragePooling1D",
    "ScaledAveragePooling2D",
    "ScaledAveragePooling3D",
    "ScaledGlobalAveragePooling1D",
    "ScaledGlobalAveragePooling2D",
    "ScaledGlobalAveragePooling3D",
    "ScaledGlobalL2NormPooling1D",
    "ScaledGlobalL2NormPooling2D",
    "ScaledGlobalL2NormPooling3D",
    "ScaledL2NormPooling1D",
    "ScaledL2NormPooling2D",
    "ScaledL2NormPooling3D",
    "ScaledPNormPooling1D",
    "ScaledPNormPooling2D",
    "ScaledPNormPooling3D",
    "SpectralConv1D",
    "SpectralConv1DTranspose",
    "SpectralConv2D",
    "SpectralConv2DTranspose",
    "SpectralConv3D",
    "SpectralConv3DTranspose",
    "SpectralDense",
    "SpectralDepthwiseConv1D",
    "SpectralDepthwiseConv2D",
]
