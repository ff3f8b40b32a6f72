"""Times each family of layers beside its stock counterpart, and bounds on Keras's applications.

python benchmarks/layer_costs.py layers
python benchmarks/layer_costs.py bounds
"""

import argparse
import functools
import resource
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from interfaces import milliseconds

import deel_style_lip as lip
from deel_style_lip.certificates.radii import RadiusFunction

OURS, STOCK = lip.layers, keras.layers
SIZES = {"24x24x24, batch 64": (64, 24, 24), "6x6x200, batch 32": (32, 6, 200)}

Maker = Callable[[int], list[Any]]


def stock_convolution(width: int, **options: Any) -> list[Any]:
    return [STOCK.Conv2D(width, 3, padding="same", **options)]


def after_convolution(layer: Any) -> Maker:
    return lambda width: [STOCK.Conv2D(width, 1), layer()]


# For each family, one of our blocks and the stock block that it stands in for.
FAMILIES: dict[str, tuple[Maker, Maker]] = {
    "OrthoConv2D": (lambda w: [OURS.OrthoConv2D(w, 3)], stock_convolution),
    "OrthoConv2D, same": (lambda w: [OURS.OrthoConv2D(w, 3, padding="same")], stock_convolution),
    "SpectralConv2D": (lambda w: [OURS.SpectralConv2D(w, 3)], stock_convolution),
    "SpectralConv2D, 4 groups": (
        lambda w: [OURS.SpectralConv2D(w, 3, groups=4)],
        functools.partial(stock_convolution, groups=4),
    ),
    "SpectralConv2DTranspose": (
        lambda w: [OURS.SpectralConv2DTranspose(w, 3)],
        lambda w: [STOCK.Conv2DTranspose(w, 3, padding="same")],
    ),
    "SpectralDepthwiseConv2D": (
        lambda w: [OURS.SpectralDepthwiseConv2D(3)],
        lambda w: [STOCK.DepthwiseConv2D(3, padding="same")],
    ),
    "SLLConv2D": (
        lambda w: [OURS.SLLConv2D(w, 3)],
        lambda w: stock_convolution(w, activation="relu") + stock_convolution(w),
    ),
    "Householder": (after_convolution(OURS.Householder), after_convolution(STOCK.ReLU)),
    "ConstPReLU": (after_convolution(OURS.ConstPReLU), after_convolution(STOCK.ReLU)),
    "Abs": (after_convolution(OURS.Abs), after_convolution(STOCK.ReLU)),
    "BatchCentering": (
        after_convolution(OURS.BatchCentering),
        after_convolution(STOCK.BatchNormalization),
    ),
    "ScaledPNormPooling2D": (
        after_convolution(lambda: OURS.ScaledPNormPooling2D(2, 1, p=3)),
        after_convolution(lambda: STOCK.MaxPooling2D(2, 1)),
    ),
}


def costs(make: Maker, batch: int, side: int, width: int) -> list[float]:
    """Milliseconds of a training step, an eager call, a step of `predict`, and the export."""
    blocks = [layer for _ in range(3) for layer in make(width)]
    head = [STOCK.GlobalAveragePooling2D(), STOCK.Dense(10)]
    model = lip.Sequential([keras.Input((side, side, width)), *blocks, *head])
    x = np.random.default_rng(0).normal(size=(batch, side, side, width)).astype("float32")
    model.compile("adam", "mse")
    y = np.ones((batch, 10), "float32")
    times = [milliseconds(model.train_on_batch, x, y, repeats=12)]
    times += [milliseconds(call, x) for call in (model, model.predict_on_batch)]
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, verbose=False)
        served = tf.saved_model.load(folder)
    return [*times, milliseconds(served.serve, tf.constant(x), repeats=12)]


def layers(names: list[str]) -> None:
    for label, size in SIZES.items():
        print(f"{label}: times the stock block's training step, eager call, predict, SavedModel")
        for name in names:
            ours, theirs = (costs(make, *size) for make in FAMILIES[name])
            ratios = "  ".join(f"{a / b:5.2f}" for a, b in zip(ours, theirs, strict=True))
            print(f"  {name:26}{ratios}   (a step takes {ours[0]:.1f} ms)", flush=True)


def bounds() -> None:
    for name in ("MobileNetV2", "ResNet50"):
        keras.utils.set_random_seed(0)
        model = getattr(keras.applications, name)(weights=None)
        start = time.perf_counter()
        bound = lip.lipschitz_bound(model).value
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{name}: {bound:.3g} in {seconds:.1f} s; the process has peaked at {peak:.2f} GB")
    x = np.random.default_rng(0).random((8, 224, 224, 3), "float32")
    function = RadiusFunction(lip.models.convnet(x.shape[1:], 2, data=x))
    found = function.by_rival(function.run(keras.ops.array(x)))
    head = np.asarray(function.proof.model.layers[-1].effective_kernel())
    lost = 2 * np.max(found.rates.error) / np.linalg.norm(head[:, 0] - head[:, 1])
    print(f"A convnet on 224×224 images: rounding takes {lost:.3f} off a radius")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["layers", "bounds"])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    arguments = parser.parse_args()
    if arguments.what == "layers":
        layers(arguments.families)
    else:
        bounds()
