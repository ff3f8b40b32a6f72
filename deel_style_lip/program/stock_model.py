"""A model's function in stock Keras layers and ops, with its constraints applied once."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from deel_style_lip import backend, program
from deel_style_lip.core.layer import PACKAGE, graph_name
from deel_style_lip.program import Call, Graph


def vanilla_export(model: keras.Layer) -> keras.Model:
    """Returns a new functional model that computes the same function without this package.

    Nested models are flattened, and weights are copied: the original is untouched. Layers under
    a 16-bit policy become float32, and image augmentations become identities. Other layers are
    copied as they are, with any layers inside.

    >>> from deel_style_lip.layers import SpectralDense
    >>> plain = vanilla_export(keras.Sequential([keras.Input((3,)), SpectralDense(2)]))
    >>> type(plain.layers[-1]).__name__
    'Dense'
    """
    traced = program.trace(model)
    functions = freeze(traced)
    inputs = tree.map_structure(
        lambda x: keras.Input(batch_shape=x.shape, dtype=export_dtype(x.dtype), name=x.name),
        traced.inputs,
    )
    outputs = run(traced, functions, tree.flatten(inputs))
    return program.assemble(inputs, tree.pack_sequence_as(traced.outputs, outputs), model.name)


def freeze(traced: Graph) -> dict[Call, Callable[..., Any]]:
    """For each call, a stock function of real or symbolic tensors that owns a copy of its weights.

    The calls of a shared layer share one function.
    """
    shared: dict[int, Callable[..., Any]] = {}
    with _float32_policy():
        for call in traced.calls:
            if id(call.operation) not in shared:
                shared[id(call.operation)] = _frozen(call)
    return {call: shared[id(call.operation)] for call in traced.calls}


def run(traced: Graph, functions: dict[Call, Callable[..., Any]], inputs: list[Any]) -> list[Any]:
    """The graph's outputs, computed by the `functions` that `freeze` returned."""
    return traced.run(inputs, lambda call, values: call.apply(functions[call], values))


def export_dtype(dtype: str) -> str:
    return backend.at_least_float32(dtype) if keras.backend.is_float_dtype(dtype) else dtype


def _frozen(call: Call) -> Callable[..., Any]:
    operation = call.operation
    if program.declares_its_gain(operation):
        if call.kwargs.get("training") and operation.differs_in_training:
            raise ValueError(
                f"Layer {call.name!r} is called with `training=True`, so it cannot be frozen."
            )
        function = operation.frozen()
        return lambda inputs, training=None: function(inputs)
    if not isinstance(operation, keras.Layer):
        return type(operation).from_config(operation.get_config())
    common = {"name": graph_name(operation.name), "dtype": export_dtype(operation.variable_dtype)}
    if type(operation) is program.ContainerScale:
        return keras.layers.Rescaling(operation.scale, **common)
    if type(operation) in program.AUGMENTATIONS and not call.kwargs.get("training"):
        identity = keras.layers.Identity(**common)  # a copy would augment in a plain call
        return lambda data, training=None: identity(data)
    if type(operation) is keras.layers.Lambda:  # its config holds code, which safe mode refuses
        return keras.layers.Lambda(operation.function, arguments=operation.arguments, **common)
    if type(operation) is keras.layers.Normalization:  # it applies cached values, not its weights
        kept = [size for axis, size in enumerate(operation.mean.shape) if _keeps(operation, axis)]
        mean, variance = (
            np.asarray(x, np.float64).reshape(kept) for x in (operation.mean, operation.variance)
        )
        copy = _built(
            keras.layers.Normalization(operation.axis, mean, variance, operation.invert, **common),
            call,
        )
        # As tensors, Keras's own ONNX export would take them for further inputs.
        copy.mean, copy.variance = np.asarray(copy.mean), np.asarray(copy.variance)
        return copy
    if operation.dtype_policy.quantization_mode:
        del common["dtype"]
    config = {**operation.get_config(), **common, **({"activation": None} if call.bare else {})}
    config.update(_without_ours(config))
    copy = _built(type(operation).from_config(config), call)
    for target, source in zip(copy.weights, operation.weights, strict=not call.bare):
        target.assign(np.array(source))  # a copy: JAX would share the buffer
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


def _keeps(layer: keras.layers.Normalization, axis: int) -> bool:
    return axis in [kept % len(layer.mean.shape) for kept in layer.axis]


def _built(layer: keras.Layer, call: Call) -> keras.Layer:
    call.apply(layer, [keras.KerasTensor(x.shape, export_dtype(x.dtype)) for x in call.inputs])
    return layer


@contextlib.contextmanager
def _float32_policy() -> Iterator[None]:
    """For the sublayers that a copied layer makes for itself."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(export_dtype(policy.variable_dtype))
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
