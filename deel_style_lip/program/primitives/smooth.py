"""Smooth functions of each entry, in forms that no converter makes overflow."""

import dataclasses
import functools
import math
from collections.abc import Callable

from keras import ops

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.layer import Gain, rounded_up
from deel_style_lip.program.primitives.base import CUBED, SQUARED, Primitive, Rounding

_ROUNDINGS = 16  # the runtimes' approximations of exp, tanh and erf are good to a few units
_LARGEST_ANGLE = 2.0**26  # LiteRT's sine of a huge angle is not finite


@dataclasses.dataclass(frozen=True, eq=False)
class Smooth(Primitive):
    """A function of each entry.

    Attributes:
        slope: its steepest.
        offset: the size of the constants inside it, such as the 1 in exp(x) − 1. Their rounding
            stays when they cancel.
        largest: as for `Rounding`.
        least: its least slope, if that is known to be above −`slope`.
    """

    function: Callable[[Tensor], Tensor]
    slope: float = 1.0
    offset: float = 1.0
    largest: float = math.inf
    least: float | None = None

    def apply(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    def gain(self, shape: Shape) -> Gain:
        return Gain(self.slope)

    def rounding(self, shape: Shape) -> Rounding:
        return Rounding(_ROUNDINGS, self.slope, 0.0, self.offset, largest=self.largest, single=True)


def elu(alpha: float) -> Smooth:
    size = max(1.0, rounded_up(abs(alpha))) if alpha != 1 else 1.0
    return Smooth(
        lambda x: ops.relu(x) + alpha * _exponential_tail(x), size, size, least=min(alpha, 0.0)
    )


def celu(alpha: float) -> Smooth:
    return Smooth(
        lambda x: ops.relu(x) + alpha * _exponential_tail(x / alpha), offset=alpha, least=0.0
    )


def gelu(approximate: bool) -> Smooth:
    """TensorFlow's own exact form is by `erfc`, which ONNX lacks."""
    if approximate:
        return Smooth(
            functools.partial(ops.gelu, approximate=True), 1.129, largest=CUBED, least=-0.129
        )
    return Smooth(lambda x: x * 0.5 * (ops.erf(x * math.sqrt(0.5)) + 1), 1.12891, least=-0.12891)


def soft_shrink(threshold: float) -> Smooth:
    return Smooth(lambda x: x - ops.clip(x, -threshold, threshold), offset=threshold, least=0.0)


def _exponential_tail(x: Tensor) -> Tensor:
    return ops.exp(ops.minimum(x, 0.0)) - 1


def _selu(x: Tensor) -> Tensor:
    return 1.0507009873554805 * ops.relu(x) + 1.7580993408473766 * _exponential_tail(x)


def _softplus(x: Tensor) -> Tensor:
    """LiteRT writes the op itself as log(1 + exp(x)), which overflows from 89 on."""
    return ops.relu(x) + ops.log(1 + ops.exp(-ops.abs(x)))


# The functions that have no parameter, by their names in `keras.activations` or `keras.ops`.
FUNCTIONS = {
    "cos": Smooth(ops.cos, largest=_LARGEST_ANGLE),
    "hard_sigmoid": Smooth(ops.hard_sigmoid, 0.16667, least=0.0),
    "hard_silu": Smooth(ops.hard_silu, 1.5, least=-0.5),
    "log_sigmoid": Smooth(lambda x: -_softplus(-x), least=0.0),
    "mish": Smooth(lambda x: x * ops.tanh(_softplus(x)), 1.0885, least=-0.1126),
    "selu": Smooth(_selu, 1.7581, 2.0, least=0.0),
    "sigmoid": Smooth(ops.sigmoid, 0.25, least=0.0),
    "silu": Smooth(lambda x: x * ops.sigmoid(x), 1.09984, least=-0.09984),
    "sin": Smooth(ops.sin, largest=_LARGEST_ANGLE),
    "softplus": Smooth(_softplus, least=0.0),
    "softsign": Smooth(lambda x: x / (1 + ops.abs(x)), least=0.0),
    "sparse_plus": Smooth(
        lambda x: ops.square(ops.clip(x, -1, 1) + 1) / 4 + ops.relu(x - 1), least=0.0
    ),
    "sparse_sigmoid": Smooth(lambda x: (ops.clip(x, -1, 1) + 1) / 2, 0.5, least=0.0),
    "squareplus": Smooth(ops.squareplus, largest=SQUARED, least=0.0),
    "tanh": Smooth(ops.tanh, least=0.0),
    "tanh_shrink": Smooth(lambda x: x - ops.tanh(x), least=0.0),
}
