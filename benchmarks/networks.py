"""The paper's MNIST networks, from whichever library's layers are passed in.

This module also runs in deel-lip's environment, so it imports neither library.
"""

from typing import Any

NETWORKS = ("table3", "table3-fullsort", "table4", "odd")


def layers_of(network: str, keras: Any, lip: Any = None) -> list[Any]:
    """`lip` is a library's `layers` module, or `None` for unconstrained Keras with ReLU."""
    stock = keras.layers
    dense, head = (lip.SpectralDense, lip.FrobeniusDense) if lip else (stock.Dense, stock.Dense)
    activation = stock.ReLU
    if lip:
        activation = lip.FullSort if network.endswith("fullsort") else lip.GroupSort2
    layers = [stock.Input((28, 28, 1))]
    if network == "table4":
        convolution = lip.SpectralConv2D if lip else stock.Conv2D
        pooling = lip.ScaledL2NormPooling2D if lip else stock.MaxPooling2D
        for filters in (16, 32):
            layers += [convolution(filters, (3, 3), padding="same"), activation(), pooling((2, 2))]
    layers.append(stock.Flatten())
    for width in {"table4": [100], "odd": [602, 330, 94]}.get(network, [256, 256]):
        layers += [dense(width), activation()]
    return [*layers, head(10)]
