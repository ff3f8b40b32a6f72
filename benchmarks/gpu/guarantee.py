"""Checks the guarantee on a GPU with TF32 on, through Keras's JAX backend.

    python benchmarks/gpu/guarantee.py

It needs JAX for CUDA. Each check prints a line, and the exit status is 1 if any failed.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["KERAS_BACKEND"] = "jax"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the GPU
os.environ.setdefault("OPENBLAS_NUM_THREADS", "2")
sys.path += [str(Path(__file__).resolve().parents[2] / part) for part in ("benchmarks", "tests")]

import jax
import jax.numpy as jnp
import keras
import numpy as np
from layer_examples import CASES, example
from networks import NETWORKS

import deel_style_lip as lip
from deel_style_lip.linalg.orthonormal import DEFAULT_ORDER, BjorckIteration

SLACK = 1 + 1e-5
TRAINED = ("table5", "ortho", "table4", "mlp1024", "table3")


def without_tf32() -> Any:
    return jax.default_matmul_precision("highest")


def tf32_is_on() -> str:
    a = np.random.default_rng(0).standard_normal((512, 512), "float32")
    exact = np.float64(a) @ a
    error = np.linalg.norm(np.asarray(jnp.matmul(a, a)) - exact) / np.linalg.norm(exact)
    found = f"a product on {jax.devices()[0].device_kind} errs by {error:.1e}"
    assert error > 1e-4, f"{found}, so TF32 is off"
    return f"{found}, with JAX {jax.__version__}"


def true_norm(layer: Any, kernel: Any) -> float:
    """In float64. A convolution's is that on a circle wide enough to hold its zero padding."""
    kernel = np.asarray(kernel, np.float64)
    if isinstance(layer, lip.layers.FrobeniusDense):
        return np.linalg.norm(kernel, axis=0).max()
    if kernel.ndim == 4:
        stride = layer.strides[0]  # each of its phases counts as further input channels
        circle = [size // stride + 1 for size in layer.input.shape[1:3]]
        phases = [kernel[i::stride, j::stride] for i, j in np.ndindex(stride, stride)]
        kernel = np.concatenate([np.fft.rfft2(p, circle, axes=(0, 1)) for p in phases], axis=2)
    return np.linalg.svd(kernel, compute_uv=False).max()


def attacked(function: Callable[[Any], Any], x: Any, classes: Any, radii: Any) -> Any:
    """Projected gradient descent on the margin, within each radius."""
    own, radii = jax.nn.one_hot(classes, function(x).shape[1]) > 0, radii[:, None, None, None]

    def margins(points: Any) -> Any:
        logits = function(points)
        return (logits.sum(1, where=own) - logits.max(1, where=~own, initial=-np.inf)).sum()

    def lengths(steps: Any) -> Any:
        return jnp.sqrt(jnp.square(steps).sum((1, 2, 3), keepdims=True)) + 1e-30

    def step(_: int, shift: Any) -> Any:
        gradient = jax.grad(margins)(x + shift)
        shift -= 0.25 * radii * gradient / lengths(gradient)
        return shift * jnp.minimum(1, radii / lengths(shift))

    return x + jax.lax.fori_loop(0, 40, step, jnp.zeros_like(x))


def trained_network(name: str, rate: float) -> str:
    """Every layer's norm after 100 steps of Adam, and an attack within the certified radii."""
    network = NETWORKS[name]
    model, (x, y) = network.in_keras(keras, lip), network.data(100)
    model.compile(keras.optimizers.Adam(rate), lip.losses.MulticlassHKR(50.0, 1.0))
    model.fit(x, y, network.batch_size, verbose=0)
    largest = 0.0
    for layer in (layer for layer in model.layers if layer.weights):
        for kernel in (layer.effective_kernel(), jax.jit(layer.effective_kernel)()):
            largest = max(largest, true_norm(layer, kernel))
    assert largest <= SLACK, f"a layer has norm {largest}"

    x, plain = x[:256], lip.vanilla_export(model)
    certificate = lip.certify(model, x, y[:256])
    attack = jax.jit(functools.partial(attacked, plain))

    def changed(points: Any) -> int:
        differs = np.argmax(model(points), axis=1) != certificate.predictions
        return int((differs & (certificate.radii > 0)).sum())

    with without_tf32():
        within, beyond = (attack(x, certificate.predictions, k * certificate.radii) for k in (1, 3))
        refuted, reached = changed(within), changed(beyond)
    assert not refuted, f"{refuted} radii are refuted"
    return (
        f"largest norm 1{largest - 1:+.1e}, accuracy {certificate.accuracy:.0%}, median radius "
        f"{np.median(certificate.radii):.3f}; of {len(x)} predictions the attack changes 0, "
        f"{changed(within)} if they are made in TF32, and {reached} at three times the radius"
    )


def bjorck_stops(rows: int, columns: int) -> str:
    """Counts the steps of a retraction, which must end well before its cap."""
    rng = np.random.default_rng(0)
    distant = rng.standard_normal((rows, columns), "float32")
    nudged = np.linalg.qr(distant)[0] + np.float32(1e-3) * np.sign(rng.permutation(distant))
    found = []
    for name, matrix, most in [("an Adam step", nudged, 2), ("a random matrix", distant, 13)]:
        step = BjorckIteration._step
        with mock.patch.object(BjorckIteration, "_step", autospec=True, side_effect=step) as spy:
            result = BjorckIteration(DEFAULT_ORDER, 1e-4).retract(jnp.asarray(matrix))
        steps = spy.call_count
        assert 0 < steps <= most, f"it takes {steps} steps from {name}"
        defect = np.abs(np.linalg.svd(np.float64(result), compute_uv=False) - 1).max()
        assert defect < 1e-4, f"from {name} it stops with singular values off by {defect}"
        found.append(f"{steps} step(s) from {name}, singular values within {defect:.0e} of 1")
    return "; ".join(found)


def public_layer(name: str, index: int) -> str:
    """The constraint with TF32 on; then `check_layer`, whose tolerance is that of float32."""
    layer, shape, constant = example(name, index)
    if not isinstance(shape, list):
        model = keras.Sequential([keras.Input(shape), layer])
        rng = np.random.default_rng(0)
        x = rng.standard_normal((64, *shape), "float32")
        for weight in model.trainable_weights:
            weight.assign(10 * rng.standard_normal(weight.shape))
        bound, plain = lip.lipschitz_bound(model).value, lip.vanilla_export(model)
        assert bound <= constant * SLACK, f"the bound is {bound}, above {constant}"
        with without_tf32():
            exported, own = np.asarray(plain(x)), np.asarray(model(x))
        error = np.abs(exported - own).max() / max(1, np.abs(own).max())
        assert error <= SLACK - 1, f"an export made with TF32 on is off by {error}"
    with without_tf32():
        lip.testing.check_layer(layer, shape, constant=constant)
    return ""


def outcome(check: tuple[Any, ...]) -> bool:
    function, *arguments = check
    title = " ".join(map(str, [function.__name__, *arguments]))
    keras.utils.set_random_seed(0)
    try:
        print(f"ok {title} {function(*arguments)}", flush=True)
    except Exception:
        print(f"FAILED {title}\n{traceback.format_exc(limit=-2)}", flush=True)
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a part of the title of the checks to run")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 14))
    options = parser.parse_args()
    checks: list[tuple[Any, ...]] = [(tf32_is_on,)]
    checks += [(trained_network, n, rate) for n in TRAINED for rate in (1e-3, 0.05)]
    checks += [(bjorck_stops, *shape) for shape in [(784, 256), (1024, 1024), (8192, 64)]]
    checks += [(public_layer, *case) for case in CASES]
    checks = [c for c in checks if options.only in " ".join(map(str, [c[0].__name__, *c[1:]]))]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(outcome, checks))
    print(f"{sum(results)} of {len(results)} checks passed")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
