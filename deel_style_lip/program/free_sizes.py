"""Proves that tensors of unknown size, which a model adds together, are always of one size.

Otherwise one of them may turn out to have size 1 and be broadcast, which no constant covers.
Convolutions, poolings and paddings turn a size n into ⌊(n + shift)/stride⌋, as does any chain of
them, so each unknown size is tracked in that form. An operation's two numbers are read off the
shapes that it declares for very large inputs.
"""

import dataclasses
from collections.abc import Collection, Hashable

from keras import KerasTensor, tree

from deel_style_lip.program import Call, Graph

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


def unproven(traced: Graph, merges: Collection[Call]) -> list[Call]:
    """Those of `merges` whose inputs may differ in an unknown size."""
    merges = {call for call in merges if len(call.inputs) > 1 and _free_axes(call.outputs[0])}
    found = []

    def visit(call: Call, inputs: list[_Sizes]) -> list[_Sizes]:
        first, *others = inputs
        if call in merges and any(other != first for other in others):
            found.append(call)
        common = {a: size for a, size in first.items() if all(o.get(a) == size for o in others)}
        single = len(call.outputs) == 1
        return [
            {a: _after(call, a, common.get(a) if single else None) for a in _free_axes(output)}
            for output in call.outputs
        ]

    if merges:
        sources = tree.flatten(traced.inputs)
        traced.run([{axis: _Size(object()) for axis in _free_axes(x)} for x in sources], visit)
    return found


def _free_axes(tensor: KerasTensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if axis and size is None]


def _after(call: Call, axis: int, before: _Size | None) -> _Size:
    """The size of the call's output; a new origin where it follows no law that is known."""
    large = _probe(call, axis, _LARGE) if before else 0
    if before is None or large * _WIDEST_STRIDE < _LARGE:
        return _Size(object())
    factor, stride = max(1, round(large / _LARGE)), max(1, round(_LARGE / large))
    sizes = [_LARGE + step for step in range(stride)] + [3 * _LARGE + 1]
    results = {n: _probe(call, axis, n) for n in sizes}
    shift = max(result * stride - factor * n for n, result in results.items())
    if any((factor * n + shift) // stride != result for n, result in results.items()):
        return _Size(object())
    # An axis that shrank to nothing may be padded again, and then no longer follows the law.
    if factor > 1 or (before.shift + 1 < before.stride and shift >= stride):
        return _Size((before, factor, shift, stride))
    return _Size(before.origin, before.shift + shift * before.stride, before.stride * stride)


def _probe(call: Call, axis: int, size: int) -> int:
    """The output's size on this axis, where the inputs have `size` there; 0 if it has none."""
    shapes = [
        [None, *(size if i == axis else n or _OTHER for i, n in enumerate(x.shape) if i)]
        for x in call.inputs
    ]
    inputs = [KerasTensor(shape, x.dtype) for shape, x in zip(shapes, call.inputs, strict=True)]
    try:
        return call.apply(call.operation.compute_output_spec, inputs)[0].shape[axis] or 0
    except ValueError:
        return 0
