"""Turns a model into a program, call by call."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import tree

from deel_style_lip import backend
from deel_style_lip.program import blocks, classes, copies, free_sizes, masks, rules, walk
from deel_style_lip.program.primitive_layer import PrimitiveLayer
from deel_style_lip.program.primitives import affine, groups, piecewise
from deel_style_lip.program.primitives.base import NoBound, Primitive
from deel_style_lip.program.steps import Program, Step, Value
from deel_style_lip.program.walk import Call

Translator = Callable[[Call], list[Primitive]]


class UnboundedError(ValueError):
    """A model holds something for which no constant is proven."""


def refusal(call: Call, reason: Any) -> UnboundedError:
    return UnboundedError(f"Cannot bound layer {call.name!r} ({call.kind_name}): {reason}.")


def lower(model: keras.Layer) -> Program:
    """The program of a built model or layer. What is not understood is refused by name."""
    graph = trace(model)
    for x in tree.flatten(graph.inputs):
        if x.ndim < 2 or not keras.backend.is_float_dtype(x.dtype):
            raise UnboundedError(
                f"Input {x.name!r} must be a batch of floats with at least one feature axis, "
                f"but has dtype {x.dtype} and shape {x.shape}."
            )
    program = translated(with_masks(graph), understood)
    for step in free_sizes.unproven(program):
        raise refusal(
            step.call,
            "the unknown sizes of its inputs may differ, and one of size 1 would be broadcast. "
            "Give the model's input a fixed size",
        )
    for step in program.steps:
        if step.call.kind_name == "Maximum" and _is_steep_leaky_relu(program, step):
            raise refusal(
                step.call,
                "in `predict`, TensorFlow turns maximum(x, a·x) into a leaky ReLU, which is "
                "another function if a is above 1. Write a·leaky_relu(x, 1/a)",
            )
    return program


def with_masks(graph: walk.Graph) -> walk.Graph:
    """See `masks.resolved`."""
    try:
        return masks.resolved(graph)
    except masks.MaskError as reason:
        raise refusal(reason.call, reason) from None


def with_masks_if_read(graph: walk.Graph) -> walk.Graph:
    """For a program that only has to run. Stock layers find their masks for themselves."""
    ours = any(masks.is_recurrent(call) and not call.stock_name for call in graph.calls)
    masked = any(call.stock_name == "layers.Masking" for call in graph.calls)
    return with_masks(graph) if ours and masked else graph


def _is_steep_leaky_relu(program: Program, maximum: Step) -> bool:
    for value in maximum.inputs:
        factor = 1.0
        while (step := program.producers.get(value)) and len(step.inputs) == 1:
            own = getattr(step.primitive, "inner", step.primitive)
            if isinstance(own, affine.Scale) and np.size(own.factor) == 1 and not np.any(own.shift):
                factor *= float(np.sum(own.factor))
            elif own is not piecewise.IDENTITY:
                break
            (value,) = step.inputs
            if factor > 1 and value in maximum.inputs:
                return True
    return False


def lower_to_run(model: keras.Layer) -> Program:
    """A program that can be run whatever the model holds, but may have no bound."""

    def anything(call: Call) -> list[Primitive]:
        try:
            return understood(call)
        except NoBound:
            return [groups.Declared(copies.copied(call))]

    return translated(with_masks_if_read(trace(model)), anything)


def trace(model: keras.Layer, inputs: Any = None, training: bool = False) -> walk.Graph:
    return blocks.collapsed(walk.trace(model, inputs, training))


def understood(call: Call) -> list[Primitive]:
    """The primitives of a call. It raises `NoBound` unless all about the call is understood."""
    layer = call.operation
    if isinstance(layer, keras.Layer) and not all(
        np.isfinite(w.numpy()).all() for w in layer.weights
    ):
        raise NoBound("its weights are not finite")
    own = own_primitives(call)
    return rules.primitives_of(call) if own is None else own


def own_primitives(call: Call) -> list[Primitive] | None:
    """Those of a call that is this package's, or `None` for any other."""
    layer = call.operation
    if call.kind is walk.Autocast:
        return affine.cast(call.inputs[0], layer.compute_dtype)
    if call.kind is walk.KeepsMask:
        return [piecewise.IDENTITY]
    if call.kind is walk.ContainerScale:
        return affine.scaling(layer.scale)
    if call.kind is blocks.Block:
        return [layer.primitive]
    if not classes.declares_its_gain(layer):
        return None
    if call.kwargs.get("training") and layer.differs_in_training:
        raise NoBound("it is called with `training=True`")
    rules.check_dtypes(call)
    shapes = [x.shape for x in call.inputs]
    shape = shapes if len(shapes) > 1 else shapes[0]
    if isinstance(layer, PrimitiveLayer) and not {"gain", "frozen"} & classes.overridden(layer):
        return layer.primitives_of(call) or [piecewise.IDENTITY]
    rules.check_makes_no_mask(layer)
    frozen, gain = layer.frozen(), layer.gain(shape)
    function = call.bound_to(lambda inputs, training=None: frozen(inputs))
    return [groups.Declared(function, gain, gain.broadcasts)]


def translated(graph: walk.Graph, translate: Translator, into_wrappers: bool = True) -> Program:
    """The program in which `translate` gives the primitives of each call."""
    sources = tree.flatten(graph.inputs)
    inputs = tuple(Value(x.shape, backend.export_dtype(x.dtype)) for x in sources)
    builder = _Builder(translate, into_wrappers)
    outputs = builder.add_graph(graph, list(inputs), 0, "")
    short = [x.name for x in sources if x.dtype in _SIXTEEN_BITS] + builder.low_precision
    return Program(
        graph.name, inputs, tuple(builder.steps), tuple(outputs), next(iter(short), None)
    )


_SIXTEEN_BITS = ("float16", "bfloat16")


class _Builder:
    def __init__(self, translate: Translator, into_wrappers: bool) -> None:
        self.steps: list[Step] = []
        self.low_precision: list[str] = []
        self._translate, self._into_wrappers = translate, into_wrappers
        self._shared: dict[tuple, list[Primitive]] = {}

    def add_graph(
        self, graph: walk.Graph, inputs: list[Value], depth: int, prefix: str
    ) -> list[Value]:
        """`depth` counts the `TimeDistributed` layers around the graph."""
        values = dict(zip(map(id, tree.flatten(graph.inputs)), inputs, strict=True))
        for call in graph.calls:
            named = dataclasses.replace(call, name=prefix + call.name)
            if any(y.dtype in _SIXTEEN_BITS for y in call.outputs):
                self.low_precision.append(named.name.removesuffix("/cast"))
            try:
                results = self._add_call(named, [values[id(x)] for x in call.inputs], depth)
            except NoBound as reason:
                raise refusal(named, reason) from None
            values.update(zip(map(id, call.outputs), results, strict=True))
        return [values[id(y)] for y in tree.flatten(graph.outputs)]

    def _add_call(self, call: Call, values: list[Value], depth: int) -> list[Value]:
        seen = call.with_inputs([groups.one_slice(value, depth) for value in values])
        if self._into_wrappers and call.stock_name == "layers.TimeDistributed":
            rules.check(seen, rules.RULES["layers.TimeDistributed"])
            source = groups.one_slice(call.inputs[0])
            inner = trace(call.operation.layer, source, bool(call.kwargs.get("training")))
            if any(part.stock_name == "layers.Masking" for part in inner.calls):
                raise NoBound("it holds a `Masking` layer")
            return self.add_graph(inner, values, depth + 1, f"{call.name}/")
        for primitive in self._primitives(seen):
            if depth and primitive.hidden_outputs:
                raise NoBound("it is recurrent, and inside a `TimeDistributed`")
            for _ in range(depth):
                primitive = groups.Distributed(primitive, primitive.broadcasts)
            results = primitive.outputs([value.symbolic() for value in values])
            outputs = [Value(tuple(y.shape), y.dtype) for y in results]
            if any(0 in y.shape for y in outputs):
                raise NoBound("its output is empty")
            spread = _copies(values, outputs[0]) if primitive.broadcasts else 1
            self.steps.append(Step(primitive, tuple(values), tuple(outputs), call, spread))
            values = list(self.steps[-1].results)
        return values

    def _primitives(self, call: Call) -> list[Primitive]:
        """The calls of a shared layer of ours share its primitives, and so the work on them."""
        if not isinstance(call.operation, PrimitiveLayer):
            return self._translate(call)
        given = tuple(name for name, value in call.kwargs.items() if value is not None)
        key = (call.operation, call.kwargs.get("training"), given, *(x.shape for x in call.inputs))
        if key not in self._shared:
            self._shared[key] = self._translate(call)
        return self._shared[key]


def _copies(inputs: list[Value], output: Value) -> int:
    """The most copies that broadcasting makes of one input entry.

    Sizes that are unknown in every input are taken as equal; `free_sizes` proves that they are.
    """
    most = 1
    for value in inputs:
        if len(value.shape) != len(output.shape) or output.shape[0] is not None:
            raise NoBound("it broadcasts across the batch axis")
        pairs: Any = list(zip(value.shape[1:], output.shape[1:], strict=True))
        if any(pair.count(None) == 1 for pair in pairs):
            raise NoBound("it may broadcast along an axis of unknown size")
        most = max(most, math.prod(new // old for old, new in pairs if old))
    return most
