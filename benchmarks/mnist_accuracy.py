"""Trains the paper's Table 3 network for 8 epochs, certifies it, and attacks the certificates.

python benchmarks/mnist_accuracy.py --data mnist.npz
"""

import argparse
import dataclasses
import time

import keras
import mnist
import numpy as np
import tensorflow as tf
from networks import layers_of

import deel_style_lip as lip

EPOCHS = 8
RADIUS = 0.3


@dataclasses.dataclass(frozen=True)
class Result:
    clean: float
    certified: float
    flipped_inside: int  # predictions that the attack changed within their radius
    flipped_at_double: int  # and within twice that, to show that the attack works
    allowance: float  # the median of what rounding takes off a radius
    seconds: float


def attack(model: keras.Model, x: np.ndarray, classes: np.ndarray, radii: np.ndarray) -> int:
    """How many of `classes` 40 steps of projected gradient descent change within `radii`."""
    own = tf.one_hot(classes, model.output_shape[-1])
    limit = tf.constant(radii.reshape(-1, 1, 1, 1))

    def norm(v: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(tf.reduce_sum(v * v, axis=(1, 2, 3), keepdims=True)) + 1e-12

    @tf.function
    def step(delta: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(delta)
            logits = model(x + delta)
            margin = tf.reduce_sum(logits * own, 1) - tf.reduce_max(logits - 1e9 * own, 1)
        gradient = tape.gradient(margin, delta)
        delta -= limit / 8 * gradient / norm(gradient)
        return delta * tf.minimum(1.0, limit / norm(delta)), margin < 0

    delta, flipped = tf.zeros_like(x), np.zeros(len(x), bool)
    for _ in range(41):
        delta, wrong = step(delta)
        flipped |= wrong.numpy()
    return int(flipped.sum())


def radii_without_allowance(model: keras.Model, x: np.ndarray) -> np.ndarray:
    """For a model whose body has the constant 1."""
    logits, head = np.asarray(model(x)), np.asarray(model.layers[-1].effective_kernel()).T
    distances = np.linalg.norm(head[:, None] - head, axis=-1) + np.diag([np.nan] * len(head))
    margins = logits.max(axis=1, keepdims=True) - logits
    return np.nanmin(margins / distances[logits.argmax(axis=1)], axis=1)


def run(
    data: str,
    seed: int = 0,
    validate: bool = False,
    alpha: float = 200.0,
    min_margin: float = 1.0,
    learning_rate: float = 3e-3,
) -> Result:
    train, (x_test, y_test) = mnist.load(data, validate)
    keras.utils.set_random_seed(seed)
    model = lip.Sequential()
    for layer in layers_of("table3", keras, lip.layers):
        model.add(layer)
    start = time.perf_counter()
    mnist.train(model, lip.losses.MulticlassHKR(alpha, min_margin), train, EPOCHS, learning_rate)
    seconds = time.perf_counter() - start

    found = lip.certify(model, x_test, y_test)
    inside, double = (attack(model, x_test, found.predictions, k * found.radii) for k in (1, 2))
    allowance = float(np.median(radii_without_allowance(model, x_test) - found.radii))
    certified = found.certified_accuracy(RADIUS)
    return Result(found.accuracy, certified, inside, double, allowance, seconds)


if __name__ == "__main__":
    parser = mnist.parser(__doc__)
    for option in ("--alpha", "--min-margin", "--learning-rate"):
        parser.add_argument(option, type=float, default=argparse.SUPPRESS)
    print(run(**vars(parser.parse_args())))
