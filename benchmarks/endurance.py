"""Time and memory on long runs and large data. It prints one line of JSON for each.

    python benchmarks/endurance.py
    python benchmarks/endurance.py --command photographs classes rows large grey

The first is `certify` on a long stream, and many steps of training; memory is the rise of the
process's peak, in MB. The second runs the command on synthetic files, at a usual size and at ten
times it; memory is the whole peak.
"""

import argparse
import functools
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
from networks import NETWORKS
from PIL import Image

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


def write_images(folder: Path, count: int, shape: tuple[int, ...], suffix: str) -> None:
    """Two classes of smooth noise. Beyond 500, the files are links to the first ones."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = folder / str(index % 2) / f"{index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index >= 500:
            path.hardlink_to(path.with_stem(str(index % 500)))
            continue
        coarse = rng.integers(0, 200, (16, 16, *shape[2:]), dtype="uint8") + 50 * (index % 2)
        Image.fromarray(coarse).resize((shape[1], shape[0])).save(path, compress_level=1)


def write_classes(folder: Path, count: int) -> None:
    rng, y = np.random.default_rng(0), np.arange(count) % 10_000
    x = rng.normal(size=(10_000, 32))[y] + 0.1 * rng.normal(size=(count, 32))
    np.savez(folder / "data.npz", x=x.astype("float32"), y=y)


def write_rows(folder: Path, count: int) -> None:
    y = np.resize(np.array([0, 1], "uint8"), count)
    np.savez_compressed(folder / "data.npz", x=y, y=y)


# For each kind of data, its usual number of samples and what writes it.
DATA: dict[str, tuple[int, Callable[[Path, int], None]]] = {
    "photographs": (2000, functools.partial(write_images, shape=(224, 224, 3), suffix="jpg")),
    "grey": (700, functools.partial(write_images, shape=(224, 224), suffix="png")),
    "large": (400, functools.partial(write_images, shape=(1024, 1024), suffix="png")),
    "classes": (30_000, write_classes),
    "rows": (10**6, write_rows),
}


def command(*arguments: object) -> dict[str, float]:
    program, start = Path(sys.executable).with_name("deel-style-lip"), time.perf_counter()
    process = subprocess.Popen([program, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, memory = round(time.perf_counter() - start, 1), usage.ru_maxrss // 1000
    return {"status": os.waitstatus_to_exitcode(status), "seconds": seconds, "memory": memory}


def commands(kind: str, times: float) -> dict[str, object]:
    """One epoch of `train`, and then `certify` on all the samples."""
    usual, write = DATA[kind]
    with tempfile.TemporaryDirectory() as name:
        folder, run = Path(name, "data"), Path(name, "run")
        folder.mkdir()
        write(folder, round(times * usual))
        data = next(folder.glob("*.npz"), folder)
        return {
            kind: round(times * usual),
            "train": command("train", "--data", data, "--epochs", 1, "--out", run),
            "certify": command("certify", run / "model.keras", "--data", data),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=70_000)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--command", nargs="+", choices=DATA, default=[])
    parser.add_argument("--times", nargs="+", type=float, default=[1, 10], help="the usual size")
    options = parser.parse_args()
    for kind, times in itertools.product(options.command, options.times):
        print(json.dumps(commands(kind, times)), flush=True)
    if not options.command:
        keras.utils.set_random_seed(0)
        print(json.dumps(training(options.steps)), flush=True)  # first: it has the lower peak
        print(json.dumps(certifying(options.images)))
