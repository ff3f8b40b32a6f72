"""LiteRT and ONNX files that return a certified radius with each prediction.

A converter rewrites the graph, and a radius holds only for the function that was bounded. So each
file is run and compared with the model before it is kept.
"""

import contextlib
import importlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import keras
import numpy as np

from deel_style_lip import backend
from deel_style_lip.backend import internals
from deel_style_lip.data.task import Settings
from deel_style_lip.export import saved_model
from deel_style_lip.export.served import METADATA_KEY, ServedFunction
from deel_style_lip.linalg import scores
from deel_style_lip.program.steps import Program
from deel_style_lip.user_io import files

if backend.TENSORFLOW:
    import tensorflow as tf

BY_SUFFIX = {".tflite": "LiteRT", ".onnx": "ONNX"}
_OPSET = 18
_ENDS = ("lower", "upper")
_TOLERANCE = 1e-4  # of the largest value: far above rounding, and below 16-bit arithmetic

Runner = Callable[[list[np.ndarray]], dict[str, np.ndarray]]


def export_litert(
    model: keras.Layer,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    samples: Any = None,
    classes: Sequence[Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Writes a `.tflite` file of built-in ops only. It needs the `litert` extra.

    Its signature, its guard against coarse arithmetic and its arguments are those of
    `export_saved_model`. The class names are in the file's metadata, under `deel_style_lip`.

    Raises:
        ValueError: if the model needs an op that LiteRT lacks, or the file does not agree.
    """
    return _export("LiteRT", model, path, overwrite, samples, Settings(names=classes, **options))


def export_onnx(
    model: keras.Layer,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    samples: Any = None,
    classes: Sequence[Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Writes an ONNX file, at opset 18. It needs the `onnx` extra.

    The signature, arguments, errors and limits are those of `export_litert`.
    """
    return _export("ONNX", model, path, overwrite, samples, Settings(names=classes, **options))


def _export(
    name: str,
    model: keras.Layer,
    path: str | os.PathLike[str],
    overwrite: bool,
    samples: Any,
    settings: Settings,
) -> dict[str, Any]:
    files.check_free(path, overwrite)
    function = ServedFunction(model, samples, settings)
    inputs = [np.concatenate([part, part[:1]]) for part in function.samples]
    # This input must get no radius. In a table, NaN is only a missing value.
    inputs[0][-1].flat[0] = np.inf if function.radii.inputs.table else np.nan
    with backend.full_precision():
        results = function.unguarded(*map(keras.ops.convert_to_tensor, inputs))
        expected = {key: np.asarray(value) for key, value in results.items()}
    with converted(name, function, model.name, function.radii.program) as (content, run):
        found = run(inputs)
    if fault := _disagreement(found, expected, function):
        raise ValueError(f"The {name} file of {model.name!r} was not kept, since {fault}.")
    with files.staged(path) as draft:
        draft.write_bytes(content)
    return json.loads(function.metadata)


@contextlib.contextmanager
def converted(
    name: str, function: saved_model.Exportable, model_name: str, program: Program
) -> Iterator[tuple[bytes, Runner]]:
    """Yields the file in this format, and a way to run it. A failure of either is explained."""
    if not backend.TENSORFLOW:
        raise ValueError(
            f"An export to {name} needs the TensorFlow backend. Save the model as a .keras file, "
            "and export that with KERAS_BACKEND=tensorflow."
        )
    wide = any(value.dtype == "float64" for value in (*program.inputs, *program.producers))
    if wide and name == "LiteRT":
        raise ValueError(
            f"Model {model_name!r} cannot be converted to LiteRT, which has no float64."
        )
    subject = f"Model {model_name!r}{', which computes in float64,' * wide}"
    with _explained(f"{subject} cannot be converted to {name}"):
        yield (_to_litert if name == "LiteRT" else _to_onnx)(function)


def _named(function: saved_model.Exportable, inputs: list[np.ndarray]) -> dict[str, np.ndarray]:
    return {name: x for (name, _), x in zip(function.inputs, inputs, strict=True)}


def _to_litert(function: saved_model.Exportable) -> tuple[bytes, Runner]:
    runtime = _from_extra("litert", "ai_edge_litert.interpreter")
    with tempfile.TemporaryDirectory() as folder:
        saved_model.write(function, folder)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        content = converter.convert()
    content = internals.with_litert_metadata(content, METADATA_KEY, function.metadata.encode())
    signature = runtime.Interpreter(model_content=content).get_signature_runner()
    return content, lambda inputs: signature(**_named(function, inputs))


def _to_onnx(function: saved_model.Exportable) -> tuple[bytes, Runner]:
    tf2onnx, runtime = (_from_extra("onnx", module) for module in ("tf2onnx", "onnxruntime"))
    dtype = function.dtype
    signature = [tf.TensorSpec(shape, dtype, name) for name, shape in function.inputs]
    # tf2onnx would take a constant tensor that the model holds for a further input.
    graph: Any = backend.graph_function(lambda *inputs: function(*inputs))
    concrete = graph.get_concrete_function(*signature)
    frozen, outputs = internals.with_constants(concrete), concrete.structured_outputs
    traced = backend.graph_function(
        lambda *inputs: tf.nest.pack_sequence_as(outputs, frozen(*inputs))
    )
    converted, _ = tf2onnx.convert.from_function(traced, signature, opset=_OPSET)
    converted.metadata_props.add(key=METADATA_KEY, value=function.metadata)
    content = converted.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return content, lambda x: dict(zip(names, session.run(names, _named(function, x)), strict=True))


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


def _disagreement(
    found: dict[str, np.ndarray], expected: dict[str, np.ndarray], function: ServedFunction
) -> str | None:
    """The last input is the one that is not finite."""
    if "radius" in found and found["radius"][-1].any():
        return f"it gives an input with NaN the radius {found['radius'][-1].max()}"
    if "lower" in found and not all(np.array_equal(found[k][-1], expected[k][-1]) for k in _ENDS):
        return "it gives an input with NaN an interval"
    sizes = {key: np.abs(values[:-1]).max() for key, values in expected.items()}
    # Without a table, each runtime bounds the distance of two nearly equal classes a little apart.
    slack = 0.2 if function.radii.decision.classes > scores.MOST_IN_A_TABLE else 0
    if "radius" in sizes:
        sizes["radius"] += sizes["logits"] / (function.radii.bound.value or 1)
    for key in sorted(expected.keys() & {"logits", "radius", *_ENDS}):
        if not np.allclose(
            found[key][:-1], expected[key][:-1], slack * (key == "radius"), _TOLERANCE * sizes[key]
        ):
            return f"its `{key}` is off by {np.abs(found[key] - expected[key])[:-1].max():.2g}"
    if (
        "radius" in found
        and (found["prediction"] != expected["prediction"])[found["radius"] > 0].any()
    ):
        return "it predicts other classes"
    return None
