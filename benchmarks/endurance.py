"""Time and memory over a long run: `certify` on much data, and many steps of training.

    python benchmarks/endurance.py

It prints one line of JSON for each. Memory is the rise of the process's peak, in MB.
"""

import argparse
import json
import resource
import time
from collections.abc import Iterator

import keras
import numpy as np
from networks import NETWORKS

import deel_style_lip as lip


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def certifying(images: int) -> dict[str, float]:
    """A stream of this many MNIST-sized images, and then one ten times as long."""
    model = NETWORKS["table3"].in_keras(keras, lip)
    x, y = (part[:1000] for part in NETWORKS["table3"].data(4))

    def seconds(count: int) -> float:
        def stream() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            return ((x.copy(), y) for _ in range(count // len(x)))

        start = time.perf_counter()
        assert len(lip.certify(model, stream()).radii) == count
        return time.perf_counter() - start

    seconds(images)
    short, before = seconds(images), peak()
    long = seconds(10 * images)
    return {"seconds": short, "seconds_for_ten_times": long, "memory": peak() - before}


def training(steps: int) -> dict[str, float]:
    """Random labels and a large rate, so that the weights never settle."""
    layers = lip.layers
    model = lip.Sequential([keras.Input((8, 8, 2))])
    for layer in (layers.OrthoConv2D(4, 3), layers.SpectralConv2D(8, 3), layers.SpectralDense(16)):
        model.add(layer)
        model.add(layers.GroupSort2())
        model.add(layers.ScaledL2NormPooling2D())
    model.add(keras.layers.Flatten())
    model.add(layers.FrobeniusDense(3))
    model.compile(keras.optimizers.Adam(0.01), lip.losses.MulticlassHKR())
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(4000, 8, 8, 2)).astype("float32"), rng.integers(3, size=4000)
    peaks, drifts, norms = [], [], []

    def inspect(*_: object) -> None:
        for layer in model.layers[:9:3]:
            free = np.float64(layer.kernel.numpy()).reshape(-1, layer.kernel.shape[-1])
            drifts.append(np.abs(np.linalg.svd(free, compute_uv=False) - 1).max())
            norms.append(lip.singular_values(layer)[layer.name].largest)
        peaks.append(peak())

    watch = keras.callbacks.LambdaCallback(on_epoch_end=inspect)
    model.fit(x, y, batch_size=8, epochs=steps // 500, callbacks=[watch], verbose=0)
    return {
        "steps": int(model.optimizer.iterations),
        "memory_after_a_fifth": peaks[-1] - peaks[len(peaks) // 5],
        "drift_of_free_weights": float(max(drifts)),
        "largest_norm": float(max(norms)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=70_000)
    parser.add_argument("--steps", type=int, default=10_000)
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    print(json.dumps(training(options.steps)), flush=True)  # first: it has the lower peak
    print(json.dumps(certifying(options.images)))
