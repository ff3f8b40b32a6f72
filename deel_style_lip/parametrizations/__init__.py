"""Constraints: each turns free weights into a kernel of bounded norm."""

from deel_style_lip.parametrizations.base import Parametrization
from deel_style_lip.parametrizations.matrix import Clipped, Frobenius, OnMatrices, SpectralOptions
from deel_style_lip.parametrizations.orthogonal import OrthogonalConvolution
from deel_style_lip.parametrizations.rescaled import Rescaled

__all__ = [
    "Clipped",
    "Frobenius",
    "OnMatrices",
    "OrthogonalConvolution",
    "Parametrization",
    "Rescaled",
    "SpectralOptions",
]
