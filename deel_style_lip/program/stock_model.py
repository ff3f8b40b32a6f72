"""A model's function in stock Keras layers and ops, with its constraints applied once."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from deel_style_lip.backend import internals
from deel_style_lip.core.layer import LipschitzLayer, graph_name
from deel_style_lip.program import blocks, copies, lowering, rules, walk
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.primitives.base import Primitive
from deel_style_lip.program.primitives.groups import Declared, one_slice
from deel_style_lip.program.primitives.piecewise import Reflection
from deel_style_lip.program.steps import Step
from deel_style_lip.program.walk import Call


def vanilla_export(model: keras.Layer) -> keras.Model:
    """Returns a new functional model that computes the same function without this package.

    Nested models are flattened, and weights are copied: the original is untouched. Layers under
    a 16-bit policy become float32, and image augmentations become identities. Other layers are
    copied as they are, with any layers inside. The export has the original's bound, except
    that a recurrent layer's is looser.

    >>> from deel_style_lip.layers import SpectralDense
    >>> plain = vanilla_export(keras.Sequential([keras.Input((3,)), SpectralDense(2)]))
    >>> type(plain.layers[-1]).__name__
    'Dense'
    """
    return _exported(lowering.with_masks_if_read(lowering.trace(model)))


def _exported(graph: walk.Graph) -> keras.Model:
    shared: dict[Any, Any] = {}  # so that the calls of a shared layer share one copy

    def translate(call: Call) -> list[Primitive]:
        if (
            call.kind is not walk.ContainerScale
            and (own := lowering.own_primitives(call)) is not None
        ):
            return own
        if id(call.operation) not in shared:
            shared[id(call.operation)] = _stock_copy(call)
        return [Declared(call.bound_to(shared[id(call.operation)]))]

    def emit(step: Step, inputs: list[Any]) -> list[Any]:
        primitive, name = step.primitive, graph_name(step.call.operation.name)
        function = primitive.stock(name)
        if isinstance(primitive, Linear | Reflection):
            function = shared.setdefault((id(step.call.operation), type(primitive)), function)
        results = tree.flatten(blocks.marked(primitive, function, name)(*inputs))
        return results + [None] * primitive.hidden_outputs

    program = lowering.translated(graph, translate, into_wrappers=False)
    pairs = zip(program.inputs, tree.flatten(graph.inputs), strict=True)
    inputs = [keras.Input(batch_shape=v.shape, dtype=v.dtype, name=x.name) for v, x in pairs]
    tensors = program.interpret(inputs, emit)
    outputs = [tensors[value] for value in program.outputs]
    _name_apart([*outputs, *inputs])
    ends = map(tree.pack_sequence_as, (graph.inputs, graph.outputs), (inputs, outputs))
    return keras.Model(*ends, name=graph.name)


def _stock_copy(call: Call) -> Callable[..., Any]:
    layer, dtype = call.operation, call.inputs[0].dtype
    common = {"name": graph_name(layer.name), "dtype": dtype}
    if call.kind is walk.ContainerScale:
        return keras.layers.Rescaling(layer.scale, **common)
    if call.stock_name in rules.AUGMENTATIONS and not call.kwargs.get("training"):
        identity = keras.layers.Identity(**common)  # a copy would augment in a plain call
        return lambda data, training=None: identity(data)
    if call.stock_name == "layers.TimeDistributed" and (
        any(isinstance(inner, LipschitzLayer) for inner in internals.all_layers(layer))
        or layer.compute_dtype != dtype
    ):
        inner = _exported(lowering.trace(layer.layer, one_slice(call.inputs[0])))
        return keras.layers.TimeDistributed(inner, **common)
    return copies.copy_of(call)


def _name_apart(tensors: list[Any]) -> None:
    """Renames the operations before these tensors, where two of them share a name."""
    owners: dict[str, keras.Operation] = {}
    for operation in internals.operations_before(tensors):
        numbered = (f"{number}_{operation.name}" for number in itertools.count(1))
        candidates = itertools.chain([operation.name], numbered)
        operation.name = next(c for c in candidates if owners.setdefault(c, operation) is operation)
