"""An orthogonal convolution with an explicit kernel, after BCOP and AOC.

A kernel that is no larger than its stride is orthogonal if it is so as a matrix. Putting a
two-tap filter [P, I − P] in front, for a symmetric projector P, makes it one tap longer on one axis
and keeps it orthogonal (Li et al., arXiv 1911.00937; Boissin et al., arXiv 2501.07930).
"""

import dataclasses
import itertools
import math
from typing import Any

import keras
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor, precise_matmul
from deel_style_lip.core.operators import Operator, Sliding, Transposed, layout
from deel_style_lip.core.parametrizations.base import Parametrization
from deel_style_lip.core.parametrizations.matrix import Bjorck
from deel_style_lip.linalg import norms, orthonormal

_BJORCK = Bjorck(orthonormal.BjorckIteration(orthonormal.DEFAULT_ORDER, 2e-4, complete=True))


@dataclasses.dataclass(frozen=True)
class OrthogonalConvolution(Parametrization):
    """The free kernel is the stride-sized one. The extra weight holds each projector's basis."""

    def free_shape(self, operator: Operator, channels: int) -> tuple[int, ...]:
        plan = _Plan.of(operator, channels)
        return (*plan.block, plan.width, plan.groups * plan.outputs)

    def extras(self, operator: Operator, channels: int) -> list[dict[str, Any]]:
        plan = _Plan.of(operator, channels)
        if not plan.steps or plan.width == 1:
            return []
        shape = (len(plan.steps) * plan.groups, plan.width, plan.width // 2)
        return [
            {
                "name": "projectors",
                "shape": shape,
                "initializer": _initial_bases,
                "constraint": lambda bases: _BJORCK.retract(ops.convert_to_tensor(bases)),
            }
        ]

    def kernel(self, operator: Operator, channels: int, kernel: Tensor, *extras: Tensor) -> Tensor:
        plan = _Plan.of(operator, channels)
        free = [
            operator.matrices(ops.convert_to_tensor(kernel)),
            *map(ops.convert_to_tensor, extras),
        ]
        # In float32 each projector can add 6e-6 to the norm, and a kernel has several.
        taps = backend.in_float64(plan.composed, *map(_BJORCK.constrain, free))
        return ops.reshape(taps, operator.kernel_shape(channels))

    def retract(self, matrices: Tensor) -> Tensor:
        return _BJORCK.retract(matrices)

    def condensed(self, operator: Operator, kernel: Tensor, *extras: Tensor) -> list[Tensor]:
        bases = [_BJORCK.constrain(ops.convert_to_tensor(extra)) for extra in extras]
        return [operator.map_matrices(_BJORCK.constrain, kernel), *bases]

    def check_input(self, operator: Operator, input_shape: Shape) -> None:
        assert isinstance(operator, Sliding)
        sizes = operator.sizes(input_shape)
        uneven = not layout.divides(operator.strides, sizes)
        if uneven and operator.padding == "circular" and not isinstance(operator, Transposed):
            raise ValueError(
                f"It cannot be orthogonal on spatial sizes {sizes}, since windows at "
                f"`strides={operator.strides}` do not go evenly around the circle. Pad the input "
                "to a multiple of the strides, or pass `padding='same'`, which keeps the constant."
            )


@dataclasses.dataclass(frozen=True)
class _Plan:
    """The sizes of one group, for the convolution or for that of which it is the transpose.

    Attributes:
        block: the taps of the free kernel.
        width: the channels on which the projectors act. The inputs are the first of them.
        steps: for each projector, its axis and whether its filter is [I − P, P] instead.
    """

    groups: int
    inputs: int
    outputs: int
    block: tuple[int, ...]
    width: int
    steps: tuple[tuple[int, bool], ...]

    @classmethod
    def of(cls, operator: Operator, channels: int) -> "_Plan":
        assert isinstance(operator, Sliding)
        shape = operator.kernel_shape(channels)
        _, groups, outputs = operator.split_shape(shape)
        inputs, block = shape[-2], tuple(map(min, operator.kernel_size, operator.tap_strides))
        if block != operator.strides and outputs > inputs * math.prod(block):
            raise ValueError(
                f"It cannot be orthogonal: with `kernel_size={operator.kernel_size}`, "
                f"`strides={operator.strides}` and `dilation_rate={operator.dilation_rate}` the "
                f"windows miss some pixels, so the coarse side can have at most "
                f"{groups * inputs * math.prod(block)} channels, not {groups * outputs}. Use a "
                "kernel as large as the stride, and a dilation that shares no factor with it."
            )
        growth = [size - start for size, start in zip(operator.kernel_size, block, strict=True)]
        useful = inputs * math.prod(count + 1 for count in growth)
        width = max(inputs, min(outputs // math.prod(block), useful))
        turns = itertools.product(range(max(growth)), enumerate(growth))
        steps = tuple((axis, turn % 2 == 1) for turn, (axis, count) in turns if turn < count)
        return cls(groups, inputs, outputs, block, width, steps)

    def composed(self, matrices: Tensor, bases: Tensor | None = None) -> Tensor:
        """The kernel as (*taps, inputs, groups, outputs), from nearly orthonormal weights."""
        shape = (self.groups, *self.block, self.width, self.outputs)
        taps = ops.moveaxis(ops.reshape(orthonormal.polished(matrices), shape), -2, 1)
        each = [None] * len(self.steps)  # one channel has no projector but 0
        if bases is not None:
            each = ops.split(orthonormal.polished(bases), len(self.steps))
        for (axis, backward), basis in zip(self.steps, each, strict=True):
            taps = _lengthened(taps, basis, axis + 2, backward)
        rank = len(self.block)
        return ops.transpose(taps[:, : self.inputs], (*range(2, rank + 2), 1, 0, rank + 2))


def _lengthened(taps: Tensor, basis: Tensor | None, axis: int, backward: bool) -> Tensor:
    """Puts [P, I − P] in front of taps of shape (groups, channels, *sizes, outputs)."""
    inside = ops.zeros_like(taps)
    if basis is not None:
        flat = ops.reshape(taps, (*taps.shape[:2], -1))
        inside = precise_matmul(basis, precise_matmul(norms.transposed(basis), flat))
        inside = ops.reshape(inside, taps.shape)
    first, second = (taps - inside, inside) if backward else (inside, taps - inside)

    def padded(part: Tensor, margin: tuple[int, int]) -> Tensor:
        return ops.pad(part, [margin if i == axis else (0, 0) for i in range(len(taps.shape))])

    return padded(first, (0, 1)) + padded(second, (1, 0))


def _initial_bases(shape: tuple[int, ...], dtype: Any = None) -> Tensor:
    """Equal projectors cancel in pairs, so the kernel starts compact, which trains faster."""
    return ops.broadcast_to(keras.initializers.Orthogonal()(shape[1:], dtype), shape)
