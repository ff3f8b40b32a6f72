"""Geometry: how a kernel acts on an input, and how large the resulting linear map can be."""

from deel_style_lip.core.operators.base import Dense, Operator
from deel_style_lip.core.operators.convolution import Convolution, Depthwise, Transposed
from deel_style_lip.core.operators.layout import channel_axis, in_layout, spatial_axes
from deel_style_lip.core.operators.sliding import Sliding

__all__ = [
    "Convolution",
    "Dense",
    "Depthwise",
    "Operator",
    "Sliding",
    "Transposed",
    "channel_axis",
    "in_layout",
    "spatial_axes",
]
