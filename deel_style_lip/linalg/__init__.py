"""Power iteration, Björck orthonormalisation and norms, as pure functions of tensors."""

from deel_style_lip.linalg.orthonormal import bjorck
from deel_style_lip.linalg.power import power_iteration

__all__ = ["bjorck", "power_iteration"]
