"""The private API of Keras and TensorFlow, apart from the trainer's (see `trainer_hooks`).

Each name is looked up where it is used, so that importing this package and loading a model survive
a release that moves one.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import FrameType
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
    for frame in _callers():
        model = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(model, keras.Model) and model.compiled:
            return model
    return None


def is_being_written_as_h5(model: keras.Model) -> bool:
    """Whether Keras is saving this model, as the outermost one, in its legacy format."""
    return _model_in("model_metadata") is model


def is_being_cloned(model: keras.Sequential) -> bool:
    """Whether `keras.models.clone_model` is making a plain Sequential of this one's layers."""
    return _model_in("_clone_sequential_model") is model


def cloned_original(outputs: Any) -> keras.Model | None:
    """The functional model of which `clone_model` is building a copy that has these outputs."""
    names = _keras_locals("_clone_functional_model")
    return (
        names["model"] if "output_tensors" in names and names["output_tensors"] is outputs else None
    )


def is_called_by_keras() -> bool:
    """Whether the function or property that asks was itself called by Keras's own code."""
    return _is_keras(next(itertools.islice(_callers(), 2, None)))


def is_in_xla() -> bool:
    """Whether the function that is being traced will be compiled by XLA."""
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def is_being_vectorized() -> bool:
    """Whether `tf.vectorized_map`, or a tape's `jacobian`, is tracing this code."""
    modules = (frame.f_globals.get("__name__") for frame in _callers())
    return "tensorflow.python.ops.parallel_for.control_flow_ops" in modules


def logits_behind(probabilities: Any) -> Any:
    """What Keras notes on the result of a softmax or a sigmoid, where it can, or `None`."""
    return getattr(probabilities, "_keras_logits", None)


@contextlib.contextmanager
def name_scopes_closed() -> Iterator[None]:
    """A trace that fails on a layer's name leaves scopes open, which would rename later layers."""
    from keras.src.backend.common import global_state

    scopes = global_state.get_global_attribute("name_scope_stack", [], set_to_default=True)
    depth = len(scopes)
    try:
        yield
    finally:
        del scopes[depth:]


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

    return convert_variables_to_constants_v2(concrete_function, lower_control_flow=False)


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


def _callers() -> Iterator[FrameType]:
    """The call stack, from the function that iterates over it outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _is_keras(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("keras.")


def _keras_locals(function: str) -> dict[str, Any]:
    """The variables of the nearest running function of Keras that has this name, if one does."""
    frames = (f for f in _callers() if f.f_code.co_name == function and _is_keras(f))
    return next((frame.f_locals for frame in frames), {})


def _model_in(function: str) -> keras.Model | None:
    return _keras_locals(function).get("model")
