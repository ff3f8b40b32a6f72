"""Runs `verify` on SDP-CROWN's six networks, and on ordinary ones that it trains.

python benchmarks/verify_results.py published --folder sdp-crown
python benchmarks/verify_results.py ordinary --data mnist.npz

The folder holds each network of arXiv 2506.06665 as a `.keras` file that takes pixels in [0, 1],
and their 200 test images as `x` and `y` in `mnist.npz` and `cifar10.npz`.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import keras
import mnist
import numpy as np
from keras import layers

import deel_style_lip as lip

PUBLISHED = {"mnist_mlp": 1.0, "mnist_convsmall": 0.3} | {
    f"cifar10_{name}": 24 / 255 for name in ("cnn_c", "cnn_a", "convsmall", "convdeep")
}
ORDINARY = ("mlp", "strided", "pooled")


def ordinary(name: str, data: mnist.Split) -> keras.Model:
    """Five epochs of Adam and cross-entropy, with Keras's defaults and nothing for robustness."""
    keras.utils.set_random_seed(0)
    stack: list[Any] = [keras.Input((28, 28, 1))]
    for filters in () if name == "mlp" else (16, 32):
        if name == "strided":
            stack.append(layers.Conv2D(filters, 4, 2, "same", activation="relu"))
        else:
            stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    dense = [layers.Dense(width, "relu") for width in ((256, 256) if name == "mlp" else (200,))]
    model = keras.Sequential([*stack, layers.Flatten(), *dense, layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(*data, batch_size=128, epochs=5, verbose=0)
    return model


def report(name: str, model: keras.Model, x: Any, y: Any, epsilon: float, **options: Any) -> None:
    start = time.perf_counter()
    found = lip.verify(model, x, y, epsilon, verbose=False, **options)
    print(
        f"{name} at {epsilon:.3g} {options or ''}: of {len(x)}, "
        f"{found.certificate.certified_accuracy(epsilon):.2%} certified, "
        f"{found.verified_accuracy:.2%} verified, {found.accuracy_ceiling:.2%} not refuted, "
        f"in {time.perf_counter() - start:.0f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["published", "ordinary"])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--data")
    parser.add_argument("--images", type=int, default=100, help="the first test images")
    options = parser.parse_args()
    for name, epsilon in PUBLISHED.items() if options.what == "published" else ():
        model = lip.load_model(options.folder / f"{name}.keras")
        with np.load(options.folder / f"{name.split('_')[0]}.npz") as data:
            x, y = data["x"] / np.float32(255), data["y"]
        report(name, model, x, y, epsilon)
        if name == "mnist_mlp":
            report(name, model, x, y, epsilon, input_range=(0, 1))
    for name in ORDINARY if options.what == "ordinary" else ():
        train, (x, y) = mnist.load(options.data, validate=False)
        report(name, ordinary(name, train), x[: options.images], y[: options.images], 0.5)


if __name__ == "__main__":
    main()
