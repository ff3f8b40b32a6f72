"""Primitives that an export writes as several stock ops, whose constants would multiply loosely.

`vanilla_export` puts each between two `Identity` layers, whose names say what it is. The names are
only a hint: the ops between them count as that primitive if writing it again gives the same ops.
"""

import ast
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import tree
from keras.layers import Identity

from deel_style_lip.program import classes, copies, rules, walk
from deel_style_lip.program.primitives import averages, groups, piecewise
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.primitives.base import NoBound, Primitive
from deel_style_lip.program.walk import Call

_MARK, _START = "--", "--input"
_BY_SETTINGS: tuple[type, ...] = (
    *(piecewise.Sort, piecewise.Halves, averages.Centering, averages.Reduction),
    *(groups.NormPool, groups.L2Pool, groups.L2Norm, averages.AveragePool),
)
_BY_CONSTANTS: tuple[type, ...] = (piecewise.Leaky, piecewise.PairReflection)
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (*_BY_SETTINGS, *_BY_CONSTANTS, piecewise.Reflection, Linear)
}
# A name in a TensorFlow graph holds only letters, digits and a few signs.
_WRITTEN, _READ = str.maketrans("(),'", "LR_Q", " +"), str.maketrans("LR_Q", "(),'")


class Block(keras.Layer):
    """Stands in a graph for the calls that are one primitive, and holds their weights."""

    def __init__(
        self, primitive: Primitive, calls: list[Call], name: str, dtype: str | None = None
    ) -> None:
        super().__init__(name=name, dtype=dtype or calls[-1].outputs[0].dtype)
        self.primitive = primitive
        self.held = [weight for call in calls for weight in getattr(call.operation, "weights", [])]

    def call(self, inputs: Any) -> Any:
        return self.primitive.apply(inputs)


def marked(primitive: Primitive, function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The primitive's stock `function`, between its marks if it needs them."""
    linear = primitive.inward if isinstance(primitive, piecewise.Reflection) else primitive
    if isinstance(linear, Linear) and not (linear is primitive and linear.operator.is_stock):
        settings: tuple = (getattr(linear.operator, "padding", None),)
    elif isinstance(primitive, _BY_SETTINGS):
        settings = tuple("inf" if v == np.inf else v for v in vars(primitive).values())
    elif isinstance(primitive, _BY_CONSTANTS):
        settings = ()
    else:
        return function
    label = _MARK.join([name, type(primitive).__name__, repr(settings).translate(_WRITTEN)])
    return lambda x: Identity(name=label, dtype=x.dtype)(
        function(Identity(name=name + _START, dtype=x.dtype)(x))
    )


def collapsed(graph: walk.Graph) -> walk.Graph:
    """The graph with one call in place of each run of marked ops that is what its name says."""
    producers = {id(y): call for call in graph.calls for y in call.outputs}
    calls = [_recognised(call, producers) or call for call in graph.calls]
    return dataclasses.replace(graph, calls=walk.leading_to(graph.outputs, calls))


def _recognised(end: Call, producers: dict[int, Call]) -> Call | None:
    *_, name, kind, text = f"{_MARK}{_MARK}{end.operation.name}".split(_MARK)
    if kind not in _KINDS or end.kind is not Identity:
        return None
    try:
        start, *calls = _in_order(end, producers)
        (source,) = start.inputs
        settings = [np.inf if v == "inf" else v for v in ast.literal_eval(text.translate(_READ))]
        primitive = _rebuilt(_KINDS[kind], settings, calls)
        inputs = keras.Input(batch_shape=source.shape, dtype=source.dtype)
        again = walk.trace(
            keras.Model(inputs, marked(primitive, primitive.stock(name), name)(inputs))
        )
        written = _in_order(again.calls[-1], {id(y): c for c in again.calls for y in c.outputs})
        found, wanted = _contents([start, *calls]), _contents(written)
    except (ValueError, TypeError, SyntaxError, LookupError, NoBound):
        return None  # the name fits by chance, or the model was changed
    if len(found) != len(wanted) or not all(map(np.array_equal, found, wanted)):
        return None
    prefix = end.name.removesuffix(end.operation.name)
    return Call(prefix + name, Block(primitive, calls, name), (source,), {}, end.result)


def _in_order(end: Call, producers: dict[int, Call]) -> list[Call]:
    """The calls from the start mark to `end`, in an order that depends on them alone."""
    found: dict[Call, None] = {}

    def visit(call: Call) -> None:
        if call not in found and not call.operation.name.endswith(_START):
            for x in call.inputs:
                visit(producers[id(x)])
        found[call] = None

    visit(end)
    return list(found)


def _rebuilt(kind: Any, settings: list[Any], calls: list[Call]) -> Primitive:
    if kind in _BY_SETTINGS:
        return kind(*settings)
    if kind in _BY_CONSTANTS:
        arguments = tree.flatten([call.args for call in calls])
        arrays = [np.array(x) for x in arguments if isinstance(x, np.ndarray) and x.ndim]
        return kind(*arrays[: len(dataclasses.fields(kind))])
    linear: Any = rules.primitives_of(
        [call for call in calls if getattr(call.operation, "weights", 0)][0]
    )[0]
    if settings != [None]:
        operator = dataclasses.replace(linear.operator, padding=settings[0])
        linear = dataclasses.replace(linear, operator=operator)
    return linear if kind is Linear else kind(linear)


def _contents(calls: list[Call]) -> list[Any]:
    """All that decides the function of these calls, with each tensor replaced by its number."""
    tensors = [*calls[0].inputs, *(y for call in calls for y in call.outputs)]
    numbers = {id(x): f"tensor {i} of {x.dtype}" for i, x in enumerate(tensors)}
    found = []
    for call in calls:
        settings = {**copies.settings(call.operation), "name": None, "trainable": None}
        weights = [np.array(weight) for weight in getattr(call.operation, "weights", [])]
        patched = classes.patched(call.operation)
        found.append([call.stock_name, patched, call.args, call.kwargs, settings, weights])
    return [numbers.get(id(leaf), leaf) for leaf in tree.flatten(found)]
