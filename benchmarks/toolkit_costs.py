"""Times a step of `fit` under each loss, metric and callback, against Keras's cross-entropy.

python benchmarks/toolkit_costs.py
"""

import functools
import tempfile
from typing import Any

import keras
import numpy as np
from interfaces import milliseconds

import deel_style_lip as lip
from deel_style_lip import callbacks, losses, metrics

STEPS, BATCH_SIZE = 60, 200


def setups() -> dict[str, dict[str, Any]]:
    stock = {"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}
    hkr = {"loss": losses.MulticlassHKR()}
    monitors = [metrics.CategoricalProvableRobustAccuracy(), metrics.MulticlassKR()]
    others = [losses.MulticlassSoftHKR(), losses.MulticlassLseHKR(), losses.CategoricalHinge()]
    others += [losses.OffsetCrossentropy(1), losses.RadiusLoss(1)]
    return {
        "Keras's cross-entropy": stock,
        "MulticlassHKR": hkr,
        **{loss.name: {"loss": loss} for loss in others},
        "MulticlassHKR and two metrics": {**hkr, "metrics": monitors},
        "MulticlassHKR, scheduled": {
            **hkr,
            "callbacks": [callbacks.LossParamScheduler("alpha", [1, 9], [0, 99])],
        },
        "MulticlassHKR, resumable_fit": {**hkr, "resumable": True},
    }


def step(classes: int, callbacks: Any = None, resumable: bool = False, **options: Any) -> float:
    """Milliseconds, over two epochs of a small network."""
    rng, count = np.random.default_rng(0), STEPS * BATCH_SIZE
    x, y = rng.random((count, 300), "float32"), rng.integers(0, classes, count)
    body = [keras.Input((300,)), lip.layers.SpectralDense(120), lip.layers.GroupSort2()]
    model = lip.Sequential([*body, lip.layers.FrobeniusDense(classes)])
    model.compile("adam", **options)
    with tempfile.TemporaryDirectory() as folder:
        fit = functools.partial(lip.resumable_fit, model, backup_dir=folder)
        arguments = {"batch_size": BATCH_SIZE, "epochs": 2, "callbacks": callbacks, "verbose": 0}
        return milliseconds(fit if resumable else model.fit, x, y, **arguments) / (2 * STEPS)


if __name__ == "__main__":
    for classes in (10, 1000):
        times = {name: step(classes, **setup) for name, setup in setups().items()}
        print(f"{classes} classes")
        for name, time in times.items():
            print(f"  {name:32}{time:6.2f} ms {time / next(iter(times.values())):6.2f}x")
