"""Times inference through each interface, and the native op, as ratios from one run.

python benchmarks/interfaces.py
"""

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from networks import layers_of

import deel_style_lip as lip

RANDOM = np.random.default_rng(0)


def milliseconds(
    function: Callable[..., Any], *args: Any, repeats: int = 5, **kwargs: Any
) -> float:
    """The fastest of several calls after a first one."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        function(*args, **kwargs)
        times.append(1000 * (time.perf_counter() - start))
    return min(times[1:])


def compare(task: str, ours: float, reference: str, theirs: float) -> None:
    print(f"  {task}: {ours:.2f} ms, {ours / theirs:.2f}x the time of {reference}", flush=True)


def inference(network: str) -> None:
    model = lip.Sequential(layers_of(network, keras, lip.layers))
    plain, relu = lip.vanilla_export(model), keras.Sequential(layers_of(network, keras))
    x = RANDOM.random((10_000, 28, 28, 1), dtype="float32")
    print(network)
    eager, plain_eager = (milliseconds(m, x[:256], repeats=30) for m in (model, plain))
    compare("eager call, batch 256", eager, "the export", plain_eager)
    for size in (32, 256):
        ours, theirs = (milliseconds(m.predict, x, size, verbose=0) for m in (model, plain))
        compare(f"predict, 10,000 images at batch {size}", ours, "the export", theirs)
    compare("certify, 10,000 images", milliseconds(lip.certify, model, x), "that predict", ours)
    one = milliseconds(model.predict_on_batch, x[:1], repeats=30)
    compare("certify, one image", milliseconds(lip.certify, model, x[:1]), "predict_on_batch", one)
    compare(
        "Certifier, one image", milliseconds(lip.Certifier(model), x[:1]), "predict_on_batch", one
    )
    print(f"  lipschitz_bound: {milliseconds(lip.lipschitz_bound, model):.0f} ms")
    with tempfile.TemporaryDirectory() as folder:
        export = milliseconds(
            lip.export_saved_model, model, f"{folder}/a", overwrite=True, repeats=1
        )
        print(f"  export_saved_model: {export:.0f} ms")
        runtimes = other_runtimes(model, folder)
        relu.export(f"{folder}/b", verbose=False)
        served = [tf.saved_model.load(f"{folder}/{name}") for name in "ab"]
    for size in (1, 256):
        batch = tf.constant(x[:size])
        ours, theirs = (milliseconds(m.serve, batch, repeats=200) for m in served)
        compare(f"SavedModel with radii, batch {size}", ours, "a ReLU network", theirs)
        for name, run in runtimes.items():
            other = milliseconds(run, x[:size], repeats=200)
            compare(f"{name} with radii, batch {size}", other, "that SavedModel", ours)


def other_runtimes(model: keras.Model, folder: str) -> dict[str, Callable[[np.ndarray], Any]]:
    for export in (lip.export_litert, lip.export_onnx):
        path = f"{folder}/{export.__name__}"
        taken = milliseconds(export, model, path, overwrite=True, repeats=1)
        print(f"  {export.__name__}: {taken:.0f} ms")
    signature = Interpreter(f"{folder}/export_litert", num_threads=2).get_signature_runner()
    session = onnxruntime.InferenceSession(f"{folder}/export_onnx")
    return {
        "LiteRT": lambda x: signature(inputs=x),
        "ONNX": lambda x: session.run(None, {"inputs": x}),
    }


def stock_loop(matrices: list[tf.Tensor]) -> list[tf.Tensor]:
    """Ten steps of power iteration as one would write them, with no guard against overflow."""
    sigmas = []
    for matrix in matrices:
        vector = tf.ones((matrix.shape[1], 1))
        for _ in range(10):
            left = tf.math.l2_normalize(matrix @ vector)
            vector = tf.matmul(matrix, left, transpose_a=True)
        sigmas.append(tf.norm(vector))
    return sigmas


def power_iteration() -> None:
    print("power iteration, 10 steps, under tf.function")
    for name, shapes in {
        "24 small matrices": [(144, 32), (288, 64), (576, 128), (100, 10)] * 6,
        "Table 5's kernels": [(27, 128), (1152, 128), (1152, 256), (2304, 256), (2304, 512)]
        + [(4608, 512), (8192, 512), (512, 512), (512, 10)],
        "one 3001x3001 matrix": [(3001, 3001)],
    }.items():
        matrices = [tf.constant(RANDOM.standard_normal(shape, "float32")) for shape in shapes]
        ours, theirs = (
            milliseconds(tf.function(function), matrices, repeats=20)
            for function in (lip.linalg.power_iteration, stock_loop)
        )
        compare(name, ours, "a loop of stock ops", theirs)


if __name__ == "__main__":
    os.environ["DEEL_STYLE_LIP_NATIVE"] = "require"
    for network in ("table3", "table4", "odd", "mlp1024"):
        inference(network)
    power_iteration()
