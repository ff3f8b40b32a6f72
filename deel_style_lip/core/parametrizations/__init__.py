"""Constraints: each turns free weights into a kernel of bounded norm."""

from deel_style_lip.core.parametrizations.base import Parametrization
from deel_style_lip.core.parametrizations.matrix import (
    Clipped,
    Frobenius,
    OnMatrices,
    SpectralOptions,
)
from deel_style_lip.core.parametrizations.orthogonal import OrthogonalConvolution
from deel_style_lip.core.parametrizations.rescaled import Rescaled

__all__ = [
    "Clipped",
    "Frobenius",
    "OnMatrices",
    "OrthogonalConvolution",
    "Parametrization",
    "Rescaled",
    "SpectralOptions",
]
