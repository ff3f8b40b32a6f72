"""Measures one library on one network, in that library's environment, for `speed.py`.

Settings are the defaults, with Adam and multiclass hKR. The peers are at their fastest before the
weights have moved, so the steps that are timed come after 300 others, or after 20 if those take
more than 10 seconds. Keras runs under `fit`, and PyTorch in a plain loop. Memory is how far the
process's peak rises above what it was once the library and the data were loaded.
"""

import json
import math
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from networks import CLASSES, NETWORKS, Network

_BATCHES = 60  # in the data, which is repeated


class Clock:
    """Call it after each step. It says when there have been enough."""

    def __init__(self) -> None:
        self._memory = _peak_megabytes()
        self._marks, self._settled = [time.perf_counter()], 0
        self.figures: dict[str, float] = {}

    def built(self) -> None:
        self._marks.append(time.perf_counter())

    def __call__(self) -> bool:
        marks = self._marks
        marks.append(time.perf_counter())
        if not self._settled:
            if len(marks) > 302 or (len(marks) > 22 and marks[-1] - marks[2] > 10):
                self._settled = len(marks)
            return False
        steps = np.diff(marks[self._settled - 1 :])
        if len(steps) < 7 or steps.sum() < 2:
            return False
        self.figures = {
            "step_ms": 1000 * float(np.median(steps)),
            "memory_mb": _peak_megabytes() - self._memory,
            "build_s": marks[1] - marks[0],
            "first_step_s": marks[2] - marks[1],
        }
        return True


def on_keras(library: str, network: Network, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    import keras
    import tensorflow as tf

    lip: Any = None
    if library == "deel-lip":
        import deel.lip as lip  # type: ignore[no-redef]
    elif library == "deel_style_lip":
        import deel_style_lip as lip

    keras.utils.set_random_seed(0)
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(network.batch_size).cache()
    for _ in batches:
        pass
    clock = Clock()
    model = network.in_keras(keras, lip)
    crossentropy = keras.losses.CategoricalCrossentropy(from_logits=True)
    model.compile("adam", lip.losses.MulticlassHKR(50.0, 1.0) if lip else crossentropy)
    clock.built()

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            self.model.stop_training = clock()

    model.fit(batches.repeat(), steps_per_epoch=10**6, verbose=0, callbacks=[Stop()])
    with tempfile.TemporaryDirectory() as folder:
        (model.vanilla_export() if lip else model).export(folder)
        served = tf.saved_model.load(folder)
    for size in (1, min(256, 4 * network.batch_size)):
        clock.figures[f"served_{size}_ms"] = _median_ms(served.serve, tf.constant(x[:size]))
    return clock.figures


def on_torch(library: str, network: Network, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    import torch
    from deel import torchlip

    torch.set_flush_denormal(
        True
    )  # as TensorFlow does; without it a step can take 100 times longer
    torch.manual_seed(0)
    images = torch.tensor(x).movedim(-1, 1).contiguous().split(network.batch_size)
    batches = list(zip(images, torch.tensor(y).split(network.batch_size), strict=True))
    if library == "orthogonium":
        import orthogonium.layers  # noqa: F401  (before the clock starts)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()  # it imports more on first use
    clock = Clock()
    model = network.in_torch(torch, library)
    optimizer = torch.optim.Adam(model.parameters())
    hkr = torchlip.HKRMulticlassLoss(alpha=50 / 51, min_margin=1.0)
    loss = torch.nn.CrossEntropyLoss() if library == "torch" else hkr
    clock.built()
    while True:
        for inputs, labels in batches:
            optimizer.zero_grad()
            loss(model(inputs), labels).backward()
            optimizer.step()
            if clock():
                return clock.figures


def _median_ms(function: Callable[[Any], Any], argument: Any) -> float:
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < 0.5:
        start = time.perf_counter()
        function(argument)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def data_for(network: Network, path: str) -> tuple[np.ndarray, np.ndarray]:
    if network.image != (28, 28, 1):
        return network.data(min(_BATCHES, 2**23 // network.batch_size // math.prod(network.image)))
    with np.load(path) as mnist:
        x, y = (mnist[key][: _BATCHES * network.batch_size] for key in ("x_train", "y_train"))
    return x.reshape(-1, 28, 28, 1) / np.float32(255), np.eye(CLASSES, dtype="float32")[y]


if __name__ == "__main__":
    library, name, path = sys.argv[1:]
    run = on_torch if library in ("torch", "torchlip", "orthogonium") else on_keras
    print(json.dumps(run(library, NETWORKS[name], *data_for(NETWORKS[name], path))))
