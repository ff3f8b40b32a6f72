"""Copies of layers and ops, with their own weights and in at least float32."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from deel_style_lip import backend
from deel_style_lip.core.layer import PACKAGE, graph_name
from deel_style_lip.program import classes
from deel_style_lip.program.walk import Call


def settings(operation: keras.Operation) -> dict[str, Any]:
    """Its constructor's arguments as they are now. An op's own config is of its construction."""
    if isinstance(operation, keras.Layer):
        return operation.get_config()
    parameters = inspect.signature(type(operation)).parameters
    return {name: getattr(operation, name) for name in parameters if hasattr(operation, name)}


def copied(call: Call) -> Callable[..., Any]:
    """The call as a function of its inputs, which later changes to the model do not reach."""
    return call.bound_to(copy_of(call))


def copy_of(call: Call) -> keras.Operation:
    operation = call.operation
    if patched := classes.patched(operation):
        raise ValueError(f"Layer {call.name!r} cannot be copied: its `{patched[0]}` was replaced.")
    if not isinstance(operation, keras.Layer):
        stock = call.stock_name and type(operation)(**{**settings(operation), "name": None})
        return stock or type(operation).from_config(operation.get_config())
    common = {
        "name": graph_name(operation.name),
        "dtype": backend.export_dtype(operation.variable_dtype),
    }
    if type(operation) is keras.layers.Lambda:  # its config holds code, which safe mode refuses
        return keras.layers.Lambda(operation.function, arguments=operation.arguments, **common)
    if type(operation) is keras.layers.Normalization:
        return _normalization(call, common)
    if operation.quantization_mode:
        common["dtype"] = f"{operation.quantization_mode}_from_{common['dtype']}"
        if not isinstance(operation.dtype_policy, keras.dtype_policies.DTypePolicyMap):
            del common["dtype"]
    config = {**operation.get_config(), **common, **({"activation": None} if call.bare else {})}
    with _float32_policy():
        copy = _built(type(operation).from_config({**config, **_without_ours(config)}), call)
    for target, source in zip(copy.weights, operation.weights, strict=not call.bare):
        target.assign(np.array(source))  # a copy: JAX would share the buffer
    for name in inspect.signature(type(operation)).parameters.keys() - common.keys():
        own, kept = (getattr(layer, name, None) for layer in (operation, copy))
        if not call.stock_name and isinstance(own, int | float | str) and own != kept:
            raise ValueError(
                f"Layer {call.name!r} cannot be copied: its `{name}` is {own!r}, but its config "
                f"gives {kept!r}. Return the present value from `get_config`."
            )
    return copy


def _normalization(call: Call, common: dict[str, Any]) -> keras.Layer:
    """It applies cached values, not its weights."""
    layer, rank = call.operation, call.inputs[0].ndim
    kept = [layer.mean.shape[axis] for axis in sorted(axis % rank for axis in layer.axis)]
    mean, variance = (np.asarray(x, np.float64).reshape(kept) for x in (layer.mean, layer.variance))
    copy = keras.layers.Normalization(layer.axis, mean, variance, layer.invert, **common)
    _built(copy, call)
    # As tensors, Keras's own ONNX export would take them for further inputs.
    copy.mean, copy.variance = np.asarray(copy.mean), np.asarray(copy.variance)
    return copy


def _without_ours(config: dict[str, Any]) -> dict[str, Any]:
    """What replaces this package's constraints, regularizers and initializers in a config."""
    return {
        key: "zeros" if key.endswith("_initializer") else None
        for key, value in config.items()
        if key.endswith(("_constraint", "_regularizer", "_initializer"))
        and isinstance(value, dict)
        and (value.get("registered_name") or "").startswith(f"{PACKAGE}>")
    }


def _built(layer: keras.Layer, call: Call) -> keras.Layer:
    inputs = [keras.KerasTensor(x.shape, backend.export_dtype(x.dtype)) for x in call.inputs]
    call.bound_to(layer)(*inputs)
    return layer


@contextlib.contextmanager
def _float32_policy() -> Iterator[None]:
    """For the sublayers that a copied layer makes for itself."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(backend.export_dtype(policy.variable_dtype))
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
