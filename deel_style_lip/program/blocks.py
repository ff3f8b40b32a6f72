"""Primitives that an export writes as several stock ops, whose constants would multiply loosely.

`vanilla_export` puts each into a nested model whose name says what it is. The name is only a hint:
a nested model counts as that primitive if writing the primitive again gives the very same ops.
"""

import ast
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import tree

from deel_style_lip.program import classes, copies, rules, walk
from deel_style_lip.program.primitives import averages, groups, piecewise
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.primitives.base import NoBound, Primitive

_MARK = "--"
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


def wrapped(
    primitive: Primitive, function: Callable[..., Any], x: Any, name: str
) -> Callable[..., Any]:
    """The primitive's stock `function` of `x`, as a nested model if it needs one."""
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
    return _model(function, x, label)


def recognised(model: keras.Model) -> Primitive | None:
    """The primitive that a nested model is, if it is one."""
    *_, kind, text = f"{_MARK}{_MARK}{model.name}".split(_MARK)
    if kind not in _KINDS or len(model.inputs) != 1:
        return None
    try:
        graph = walk.trace(model)
        settings = [np.inf if v == "inf" else v for v in ast.literal_eval(text.translate(_READ))]
        primitive = _rebuilt(_KINDS[kind], settings, graph.calls)
        again = walk.trace(_model(primitive.stock("kernel"), model.inputs[0], None))
        found, wanted = _contents(graph), _contents(again)
    except (ValueError, TypeError, SyntaxError, IndexError, NoBound):
        return None  # the name fits by chance, or the model was changed
    same = len(found) == len(wanted) and all(map(np.array_equal, found, wanted))
    return primitive if same else None


def _rebuilt(kind: Any, settings: list[Any], calls: list[walk.Call]) -> Primitive:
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


def _model(function: Callable[..., Any], x: Any, name: str | None) -> keras.Model:
    inputs = keras.Input(batch_shape=x.shape, dtype=x.dtype)
    return keras.Model(inputs, function(inputs), name=name)


def _contents(graph: walk.Graph) -> list[Any]:
    """All that decides a graph's function, with each tensor replaced by its number."""
    tensors = [graph.inputs, *(call.result for call in graph.calls)]
    numbers = {id(x): f"tensor {i}" for i, x in enumerate(tree.flatten(tensors))}
    found: list[Any] = [graph.outputs]
    for call in graph.calls:
        settings = {**copies.settings(call.operation), "name": None, "trainable": None}
        weights = [np.array(weight) for weight in getattr(call.operation, "weights", [])]
        patched = classes.patched(call.operation)
        found.append([call.stock_name, patched, call.args, call.kwargs, settings, weights])
    return [numbers.get(id(leaf), leaf) for leaf in tree.flatten(found)]
