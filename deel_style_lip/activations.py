"""The activations of `layers`, under the module name that deel-lip also gives them."""

from deel_style_lip.layers import (
    Abs,
    ConstPReLU,
    CReLU,
    FullSort,
    GroupSort,
    GroupSort2,
    Householder,
    MaxMin,
    PReLUlip,
)

__all__ = [
    "Abs",
    "CReLU",
    "ConstPReLU",
    "FullSort",
    "GroupSort",
    "GroupSort2",
    "Householder",
    "MaxMin",
    "PReLUlip",
]
