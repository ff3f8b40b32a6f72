"""LiteRT and ONNX files that return a certified radius with each prediction.

A converter rewrites the graph, and a radius holds only for the function that was bounded. So each
file is run and compared with the model before it is kept.
"""

import contextlib
import importlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import keras
import numpy as np

from deel_style_lip import backend
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data import batches
from deel_style_lip.export import saved_model
from deel_style_lip.user_io import files

if backend.TENSORFLOW:
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

_OPSET = 18
_SAMPLES, _FREE_SIZE = 8, 64
_TOLERANCE = 1e-4  # of the largest value: far above rounding, and below 16-bit arithmetic

_Runner = Callable[[np.ndarray], dict[str, np.ndarray]]


def export_litert(
    model: keras.Layer,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    samples: Any = None,
) -> None:
    """Writes a `.tflite` file of built-in ops only. It needs the `litert` extra.

    Its signature is that of `export_saved_model`. Quantising the file voids its radii, and so does
    a delegate that computes in 16 bits.

    Args:
        model: any classifier that `certify` accepts. It is left untouched.
        path: the file to write. It appears whole or not at all.
        overwrite: whether to replace a file that is already there.
        samples: a few inputs on which the file must agree with the model. By default they are
            random, with 64 for any free size.

    Raises:
        ValueError: if the model needs an op that LiteRT lacks, or the file does not agree.
    """
    _export("LiteRT", _to_litert, model, path, overwrite, samples)


def export_onnx(
    model: keras.Layer,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    samples: Any = None,
) -> None:
    """Writes an ONNX file, at opset 18. It needs the `onnx` extra.

    The file takes `inputs`, and returns `logits`, `prediction` and `radius`. The arguments, errors
    and limits are those of `export_litert`.
    """
    _export("ONNX", _to_onnx, model, path, overwrite, samples)


def _export(
    name: str,
    convert: Callable[[RadiusFunction], tuple[bytes, _Runner]],
    model: keras.Layer,
    path: str | os.PathLike[str],
    overwrite: bool,
    samples: Any,
) -> None:
    files.check_free(path, overwrite)
    if not backend.TENSORFLOW:
        raise ValueError(
            f"An export to {name} needs the TensorFlow backend. Save the model as a .keras file, "
            "and export that with KERAS_BACKEND=tensorflow."
        )
    function = RadiusFunction(model)
    inputs = _trial_inputs(function, samples)
    with backend.full_precision():
        expected = {key: value.numpy() for key, value in function(tf.constant(inputs)).items()}
    with _explained(f"Model {model.name!r} cannot be converted to {name}"):
        content, run = convert(function)
        found = run(inputs)
    if fault := _disagreement(found, expected, function.bound.value):
        raise ValueError(f"The {name} file of {model.name!r} was not kept, since {fault}.")
    with files.staged(path) as draft:
        draft.write_bytes(content)


def _to_litert(function: RadiusFunction) -> tuple[bytes, _Runner]:
    runtime = _from_extra("litert", "ai_edge_litert.interpreter")
    with tempfile.TemporaryDirectory() as folder:
        saved_model.write(function, folder)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        content = converter.convert()
    signature = runtime.Interpreter(model_content=content).get_signature_runner()
    return content, lambda inputs: signature(inputs=inputs)


def _to_onnx(function: RadiusFunction) -> tuple[bytes, _Runner]:
    tf2onnx, runtime = (_from_extra("onnx", module) for module in ("tf2onnx", "onnxruntime"))
    signature = [tf.TensorSpec(function.input_shape, function.dtype, "inputs")]
    # tf2onnx would take a constant tensor that the model holds for a further input.
    concrete: Any = backend.compiled(function, function.input_shape, function.dtype)
    frozen, outputs = convert_variables_to_constants_v2(concrete), concrete.structured_outputs
    traced = backend.graph_function(
        lambda inputs: tf.nest.pack_sequence_as(outputs, frozen(inputs))
    )
    content = tf2onnx.convert.from_function(traced, signature, opset=_OPSET)[0].SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return content, lambda x: dict(zip(names, session.run(names, {"inputs": x}), strict=True))


def _from_extra(extra: str, module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This export needs {error.name}, which the `{extra}` extra of deel_style_lip brings. "
            f'In its checkout, run: pip install ".[{extra}]"'
        ) from error


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    """The converters' own messages can hold a whole graph."""
    try:
        yield
    except (ImportError, OSError):
        raise
    except Exception as error:  # they share no base class
        lacking = re.search(r"TF Select ops: (.+)|No Op registered for (\w+)", str(error))
        cause = f"it lacks the op {lacking[1] or lacking[2]}" if lacking else str(error)[:300]
        raise ValueError(f"{failure}: {cause}") from error


def _trial_inputs(function: RadiusFunction, samples: Any) -> np.ndarray:
    """The samples, and then one with a NaN, which must get no radius."""
    if samples is None:
        sizes = [size or _FREE_SIZE for size in function.input_shape[1:]]
        samples = np.random.default_rng(0).normal(size=(_SAMPLES, *sizes))
    first, _ = next(batches.stream(samples, None, function.input_shape, lambda _: 8 * _SAMPLES))
    inputs = np.concatenate([batches.finite(first, function.dtype, 0), first[:1]])
    inputs = inputs.astype(function.dtype)
    inputs[-1].flat[0] = np.nan
    return inputs


def _disagreement(
    found: dict[str, np.ndarray], expected: dict[str, np.ndarray], bound: float
) -> str | None:
    if found["radius"][-1] != 0:
        return f"it gives an input with NaN the radius {found['radius'][-1]}"
    logit, radius = (np.abs(expected[key][:-1]).max() for key in ("logits", "radius"))
    for key, size in [("logits", logit), ("radius", radius + logit / (bound or 1))]:
        if not np.allclose(found[key][:-1], expected[key][:-1], rtol=0, atol=_TOLERANCE * size):
            return f"its `{key}` is off by {np.abs(found[key] - expected[key])[:-1].max():.2g}"
    if (found["prediction"] != expected["prediction"])[found["radius"] > 0].any():
        return "it predicts other classes"
    return None
