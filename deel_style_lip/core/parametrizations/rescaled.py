"""The rescaling of an SLL block (Araujo et al., arXiv 2303.03169)."""

import dataclasses
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.core.operators import Operator
from deel_style_lip.core.parametrizations.base import Parametrization
from deel_style_lip.linalg import correlation, norms

_WIDEST = 10.0  # of the logarithm of a scale
_FLOOR = 1e-12  # covers all that underflows, once the largest entry is 1


@dataclasses.dataclass(frozen=True)
class Rescaled(Parametrization):
    """W·T^(−1/2), with the diagonal Tᵢᵢ = Σⱼ |WᵀW|ᵢⱼ·qⱼ/qᵢ.

    By Gershgorin's theorem T − WᵀW is positive semidefinite for any positive q, so the norm is at
    most 1 with no iteration. The one extra weight is log q. It serves stride 1 with no groups.
    """

    def extras(self, operator: Operator, channels: int) -> list[dict[str, Any]]:
        shape = operator.kernel_shape(channels)[-1:]
        return [{"name": "log_scales", "shape": shape, "initializer": "zeros"}]

    def kernel(self, operator: Operator, channels: int, kernel: Tensor, *extras: Tensor) -> Tensor:
        kernel = operator.map_matrices(lambda matrix: matrix / norms.peak(matrix), kernel)
        scales = ops.exp(ops.clip(ops.convert_to_tensor(*extras), -_WIDEST, _WIDEST))
        centre, shifted = correlation.shifted_grams(kernel)
        half = sum(map(ops.abs, shifted), ops.abs(centre) / 2)
        magnitudes = half + ops.transpose(half)
        totals = norms.long_sum(magnitudes * scales[:, None], -2) / scales
        rounding = operator.roundings(tuple(kernel.shape)) * np.finfo(backend.dtype_of(kernel)).eps
        return kernel * ops.rsqrt(totals * (1 + float(rounding)) + _FLOOR)
