"""Proves that tensors of unknown size, which a model adds together, are always of one size.

Otherwise one of them may turn out to have size 1 and be broadcast, which no constant covers.
Convolutions, poolings and paddings turn a size n into ⌊(n + shift)/stride⌋, as does any chain of
them, so each unknown size is tracked in that form. An operation's two numbers are read off the
shapes that it produces for very large inputs.
"""

import dataclasses
from collections.abc import Hashable

from keras import KerasTensor

from deel_style_lip.program.steps import Program, Step, Value

_LARGE = 2**20
_OTHER = 101  # for the other unknown axes, so that one that swaps with them shows
_WIDEST_STRIDE = 128


@dataclasses.dataclass(frozen=True)
class _Size:
    """⌊(origin + shift)/stride⌋, for an origin of at least 1."""

    origin: Hashable
    shift: int = 0
    stride: int = 1


_Sizes = dict[int, _Size]  # of one tensor, by axis


def unproven(program: Program) -> list[Step]:
    """The steps that broadcast inputs which may differ in an unknown size."""
    several = (step for step in program.steps if len(step.inputs) > 1)
    merges = {step for step in several if step.primitive.broadcasts and _free_axes(step.outputs[0])}
    found = []

    def visit(step: Step, inputs: list[_Sizes]) -> list[_Sizes]:
        first, *others = inputs
        if step in merges and any(other != first for other in others):
            found.append(step)
        common = {a: size for a, size in first.items() if all(o.get(a) == size for o in others)}
        single = len(step.outputs) == 1
        if step.primitive.hidden_outputs:  # a scan keeps the length of its sequences
            common, single = first, True
        return [
            {a: _after(step, a, common.get(a) if single else None) for a in _free_axes(output)}
            for output in step.outputs
        ]

    if merges:
        sources = [{axis: _Size(object()) for axis in _free_axes(x)} for x in program.inputs]
        program.interpret(sources, visit)
    return found


def _free_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.shape) if axis and size is None]


def _after(step: Step, axis: int, before: _Size | None) -> _Size:
    """The size of the step's output; a new origin where it follows no law that is known."""
    large = _probe(step, axis, _LARGE) if before else 0
    if before is None or large * _WIDEST_STRIDE < _LARGE:
        return _Size(object())
    factor, stride = max(1, round(large / _LARGE)), max(1, round(_LARGE / large))
    sizes = [_LARGE + i for i in range(stride)] + [3 * _LARGE + 1]
    results = {n: _probe(step, axis, n) for n in sizes}
    if _probe(step, axis, _LARGE, other=_OTHER + 2 * _WIDEST_STRIDE) != large:
        return _Size(object())  # it depends on another unknown size
    shift = max(result * stride - factor * n for n, result in results.items())
    if any((factor * n + shift) // stride != result for n, result in results.items()):
        return _Size(object())
    # An axis that shrank to nothing may be padded again, and then no longer follows the law.
    if factor > 1 or (before.shift + 1 < before.stride and shift >= stride):
        return _Size((before, factor, shift, stride))
    return _Size(before.origin, before.shift + shift * before.stride, before.stride * stride)


def _probe(step: Step, axis: int, size: int, other: int = _OTHER) -> int:
    """The output's size on this axis, where the inputs have `size` there; 0 if it has none."""
    shapes = [
        [None, *(size if i == axis else n or other for i, n in enumerate(x.shape) if i)]
        for x in step.inputs
    ]
    inputs = [KerasTensor(shape, x.dtype) for shape, x in zip(shapes, step.inputs, strict=True)]
    try:
        return step.primitive.outputs(inputs)[0].shape[axis] or 0
    except ValueError:
        return 0
