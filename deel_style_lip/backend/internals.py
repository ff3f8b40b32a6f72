"""The private API of Keras and TensorFlow, apart from the trainer's (see `trainer_hooks`).

Each name is looked up where it is used, so that importing this package and loading a model survive
a release that moves one.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import KerasTensor


def functional_of(model: keras.Model) -> Any:
    """The `keras.Function` that a Sequential or functional model runs, or `None`."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, keras.Function) else None


def run_graph(functional: Any, inputs: list[Any], replace: Callable[[Any], Callable]) -> Any:
    """Runs a functional model in Keras's own order, with `replace(operation)` for each one."""
    return functional._run_through_graph(inputs, operation_fn=replace)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer inside it, at any depth."""
    return model._flatten_layers()


def producer(tensor: KerasTensor) -> keras.Operation:
    """The layer or op that returned a symbolic tensor."""
    return tensor._keras_history.operation


def operations_before(tensors: list[KerasTensor]) -> Iterator[keras.Operation]:
    """The operation of each call that leads to these symbolic tensors."""
    pending, seen = list(tensors), set()
    while pending:
        operation, index, _ = pending.pop()._keras_history
        if (id(operation), index) not in seen:
            seen.add((id(operation), index))
            yield operation
            pending += operation._inbound_nodes[index].input_tensors


def running_model() -> keras.Model | None:
    """The compiled model whose step is calling a loss or a metric now.

    A plain Keras model tells neither of them about itself, so this reads the call stack.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        model = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(model, keras.Model) and model.compiled:
            return model
    return None


def compiled_metrics(model: keras.Model) -> list[Any]:
    """The `metrics` and the `weighted_metrics` that a model was compiled with."""
    metrics = model._compile_metrics
    return [metrics._user_metrics, metrics._user_weighted_metrics] if metrics else []


def is_being_saved() -> bool:
    """Whether `tf.saved_model.save` is tracing this code."""
    from tensorflow.python.saved_model.save_context import in_save_context

    return in_save_context()


def by_device(branches: dict[str, Callable[[], Any]], default: Callable[[], Any]) -> Any:
    """Runs the branch for the kind of device on which TensorFlow places it."""
    import tensorflow as tf

    return tf.__internal__.execute_fn_for_device(branches, default)


def with_constants(concrete_function: Any) -> Any:
    """A TensorFlow graph whose variables and captured tensors have become constants."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(concrete_function)


def with_litert_metadata(content: bytes, name: str, data: bytes) -> bytes:
    """A `.tflite` file with one more entry in its metadata."""
    from tensorflow.lite.python import schema_py_generated as schema
    from tensorflow.lite.tools import flatbuffer_utils

    model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
    entry, buffer = schema.MetadataT(), schema.BufferT()
    entry.name, entry.buffer, buffer.data = name, len(model.buffers), list(data)
    model.buffers.append(buffer)
    model.metadata = [*(model.metadata or []), entry]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
