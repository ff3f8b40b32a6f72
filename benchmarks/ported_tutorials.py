"""Trains the three classifiers of deel-lip's tutorials, under its names for modules and classes.

python benchmarks/ported_tutorials.py --data mnist.npz
"""

import keras
import mnist
import numpy as np
from sklearn.datasets import make_moons

from deel_style_lip import Certificate, certify
from deel_style_lip.activations import FullSort, GroupSort, GroupSort2
from deel_style_lip.layers import (
    FrobeniusDense,
    ScaledL2NormPooling2D,
    SpectralConv2D,
    SpectralDense,
)
from deel_style_lip.losses import HKR, MulticlassHKR
from deel_style_lip.metrics import CategoricalProvableAvgRobustness
from deel_style_lip.model import Model, Sequential


def two_moons(validate: bool = False) -> Certificate:
    train, test = (make_moons(5000, noise=0.05, random_state=s) for s in (0, 1 if validate else 2))
    inputs = features = keras.Input((2,))
    for width in (256, 128, 64):
        features = SpectralDense(width, activation=FullSort())(features)
    model = Model(inputs, FrobeniusDense(1)(features))
    mnist.train(model, HKR(alpha=100, min_margin=0.29), train, epochs=10, rate=0.01)
    return certify(model, *test)


def zero_against_eight(train: mnist.Split, test: mnist.Split) -> Certificate:
    train, test = ((x[y % 8 == 0], np.where(y[y % 8 == 0], -1, 1)) for x, y in (train, test))
    body = [SpectralDense(width, GroupSort2()) for width in (32, 16)]
    head = FrobeniusDense(1, use_bias=False)
    model = Sequential([keras.Input((28, 28, 1)), keras.layers.Flatten(), *body, head])
    mnist.train(model, HKR(alpha=50, min_margin=1), train, epochs=10, rate=3e-3, batch_size=128)
    return certify(model, *test)


def small_cnn(train: mnist.Split, test: mnist.Split) -> tuple[Certificate, float]:
    """Also returns deel-lip's own figure for the mean radius, which is half the margin."""
    model = Sequential([keras.Input((28, 28, 1))])
    for _ in range(2):
        model.add(SpectralConv2D(16, (3, 3), activation=GroupSort(2)))
        model.add(ScaledL2NormPooling2D((2, 2)))
    model.add(keras.layers.Flatten())
    model.add(SpectralDense(32, activation=GroupSort(2)))
    model.add(FrobeniusDense(10, use_bias=False))
    mnist.train(model, MulticlassHKR(alpha=50, min_margin=1), train, epochs=10, rate=0.01)
    half_margin = CategoricalProvableAvgRobustness()(test[1], model.predict(test[0], 500, 0))
    return certify(model, *test), float(half_margin)


def mean_radius(certificate: Certificate) -> float:
    """A wrong prediction counts as 0."""
    return float(np.mean(certificate.radii * (certificate.predictions == certificate.labels)))


if __name__ == "__main__":
    options = mnist.parser(__doc__).parse_args()
    keras.utils.set_random_seed(options.seed)
    data = mnist.load(options.data, options.validate)
    results = {"two moons": two_moons(options.validate), "0 against 8": zero_against_eight(*data)}
    results["small CNN"], half_margin = small_cnn(*data)
    for name, result in results.items():
        print(f"{name}: accuracy {result.accuracy:.2%}, mean radius {mean_radius(result):.3f}")
    print(f"small CNN: mean half margin {half_margin:.3f}")
