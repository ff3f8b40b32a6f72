"""Runs served files, and attacks radii with nothing but the answers that a runtime gives."""

import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import deel_style_lip as lip

FORMATS = ("saved_model", "litert", "onnx")


def named(x, name="inputs"):
    return x if isinstance(x, dict) else {name: x}


def saved_model(path):
    loaded = tf.saved_model.load(str(path))
    serve = loaded.signatures["serving_default"]
    return lambda x, _=loaded: {key: value.numpy() for key, value in serve(**named(x)).items()}


def litert(path):
    interpreter = Interpreter(str(path))
    names = {op["op_name"] for op in interpreter._get_ops_details()}
    assert all(name.isupper() and name != "CUSTOM" for name in names), names
    signature = interpreter.get_signature_runner()
    return lambda x: signature(**named(x))


def onnx(path):
    session = onnxruntime.InferenceSession(str(path))
    names, source = [output.name for output in session.get_outputs()], session.get_inputs()[0].name
    return lambda x: dict(zip(names, session.run(names, named(x, source)), strict=True))


def served(kind, model, path, **options):
    """Exports the model, and returns the file as a function of a batch."""
    getattr(lip, f"export_{kind}")(model, path, **options)
    return {"saved_model": saved_model, "litert": litert, "onnx": onnx}[kind](path)


def decisions(outputs):
    """The classes that a user reads from logits or a softmax, or -1 where one is not finite."""
    outputs = np.asarray(outputs, np.float64)
    chosen = outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0] > 0
    return np.where(np.isfinite(outputs).all(axis=1), chosen, -1)


def assert_unrefuted(points, predictions, radii, seen):
    """No point lies inside the radius of one whose prediction differs from what is `seen` there."""
    rows = np.reshape(points, (len(points), -1)).astype(np.float64)
    for row, prediction, radius in zip(rows, predictions, radii, strict=True):
        nearest = np.linalg.norm(rows[seen != prediction] - row, axis=1).min(initial=np.inf)
        assert nearest >= radius, f"radius {radius:.6g}, but another answer at {nearest:.6g}"
