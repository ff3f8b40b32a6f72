"""Bounds neighbouring affine maps together, where the product of their norms would be loose."""

import dataclasses
import math
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip.core import operators
from deel_style_lip.program.primitives.affine import Linear, Scale
from deel_style_lip.program.primitives.base import Primitive, array
from deel_style_lip.program.primitives.groups import Declared
from deel_style_lip.program.primitives.piecewise import IDENTITY, Move
from deel_style_lip.program.steps import Program, Step, Value

_WIDEST_FOLD = 256  # channels up to which the spectrum of a whole separable kernel is cheap
_MOST_COUNTED = 2**24  # entries that float32 can number


@dataclasses.dataclass(frozen=True)
class Chain:
    """Steps that each feed only the next, and the linear part of them all, in float64.

    Attributes:
        tighter: whether its norm may be less than that of the chain before times the last step's.
    """

    steps: tuple[Step, ...]
    map: Linear | Scale
    tighter: bool = False


def chains(program: Program) -> dict[Step, Chain]:
    """For each affine step, the longest chain that ends in it."""
    found: dict[Step, Chain] = {}
    for step in program.steps:
        source, own = step.inputs[0], _linear_part(step)
        before = found.get(program.producers.get(source, step))
        follows = len(program.readers[source]) == 1 and source not in program.outputs
        if before and follows and (own or isinstance(step.primitive, Move)):
            whole = _composed(before.map, own or step.primitive, source)
            if whole is not None:
                tighter = own is not None and not (_is_uniform(own) or _is_uniform(before.map))
                found[step] = Chain((*before.steps, step), whole, tighter)
                continue
        if own is not None:
            found[step] = Chain((step,), own)
    return found


def _linear_part(step: Step) -> Linear | Scale | None:
    primitive = step.primitive
    if isinstance(primitive, Declared) and primitive.declared:
        matrix = primitive.declared.matrix
        return None if matrix is None else Linear(operators.Dense(units=matrix.shape[1]), matrix)
    if isinstance(primitive, Scale) and step.inputs[0].shape == step.outputs[0].shape:
        return Scale(array(primitive.factor))
    return primitive if isinstance(primitive, Linear) else None


def _is_uniform(primitive: Primitive) -> bool:
    return isinstance(primitive, Scale) and np.ptp(np.abs(primitive.factor)) == 0


def _composed(first: Linear | Scale, second: Primitive, between: Value) -> Linear | Scale | None:
    if second is IDENTITY:
        return first
    if isinstance(first, Scale) and isinstance(second, Scale):
        return Scale(first.factor * second.factor)
    if isinstance(first, Scale) and isinstance(second, Move) and second.permutes:
        if np.size(first.factor) == 1:
            return Scale(np.reshape(first.factor, ()))
        return Scale(reordered(first.factor, second, between)) if can_number(between) else None
    if isinstance(first, Scale) and isinstance(second, Linear):
        return _between_scales(second, first.factor, 1.0)
    if isinstance(first, Linear) and isinstance(second, Scale):
        return _between_scales(first, 1.0, second.factor)
    if isinstance(first, Linear) and isinstance(second, Linear):
        return separable(first, second) if min(second.kernel.shape) <= _WIDEST_FOLD else None
    return None


def _between_scales(linear: Linear, before: Any, after: Any) -> Linear | None:
    """Only a scale that is the same at every pixel can go into a kernel."""
    rows = [np.reshape(factor, (-1, *np.shape(factor)[-1:])) for factor in (before, after)]
    if any((factors != factors[0]).any() for factors in rows):
        return None
    if all((factors == 1).all() for factors in rows):
        return linear
    kernel = linear.operator.between_scales(array(linear.kernel), rows[0][0], rows[1][0])
    return Linear(linear.operator, kernel)


def separable(first: Linear, second: Linear) -> Linear | None:
    """A depthwise convolution and the dense map after it, as one convolution."""
    if not (
        isinstance(first.operator, operators.Depthwise) and type(second.operator) is operators.Dense
    ):
        return None
    geometry = first.operator.config()
    del geometry["depth_multiplier"]
    mixing = array(second.kernel).reshape(*first.kernel.shape[-2:], -1)
    kernel = np.einsum("...cm,cmf->...cf", array(first.kernel), mixing)
    return Linear(operators.Convolution(filters=kernel.shape[-1], **geometry), kernel)


def rejoined(program: Program, step: Step) -> tuple[Value, int] | None:
    """For a concatenation of pieces of one value: that value, and the most copies of an entry."""
    if not isinstance(step.primitive, Move) or len(step.inputs) == 1:
        return None
    moves, pending = {step}, set(step.inputs)
    for earlier in reversed(program.steps):
        if (
            len(pending) > 1
            and isinstance(earlier.primitive, Move)
            and pending & {*earlier.outputs}
        ):
            moves.add(earlier)
            pending = pending - {*earlier.outputs} | {*earlier.inputs}
    origin, *others = pending
    if others or not can_number(origin):
        return None
    steps = tuple(move for move in program.steps if move in moves)
    (moved,) = Program("", (origin,), steps, step.outputs).run(_numbered(origin))
    # A constant that a padding adds may pass for a place, which only raises the count.
    found = np.asarray(moved)
    return origin, int(np.unique(found[found > 0], return_counts=True)[1].max(initial=1))


def can_number(value: Value) -> bool:
    sizes: Any = value.shape[1:]
    return None not in sizes and math.prod(sizes) < _MOST_COUNTED


def reordered(numbers: Any, move: Primitive, source: Value) -> np.ndarray:
    """Where a `Move` that permutes takes these numbers, which broadcast to one sample, exactly."""
    places = _numbered(source)
    flat = np.broadcast_to(numbers, tuple(places.shape)).ravel()
    return flat[np.asarray(move.apply(places), int) - 1]


def _numbered(value: Value) -> Any:
    """A tensor of one sample whose entries are numbered from 1."""
    sizes: Any = value.shape[1:]
    return ops.convert_to_tensor(
        np.arange(1, math.prod(sizes) + 1, dtype=value.dtype).reshape(1, *sizes)
    )
