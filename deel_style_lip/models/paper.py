"""The networks and methods of Serrurier et al.'s hKR paper: its Tables 3 to 8."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from deel_style_lip import layers, losses
from deel_style_lip.models.adversarial import AdversarialSequential
from deel_style_lip.training.containers import Sequential
from deel_style_lip.user_io import arguments

METHODS = ("adv", "1lip", "gnp_log", "gnp_hinge", "hkr")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Stages of 3×3 convolutions, each ended by a 2×2 pooling, then dense layers; and Table 8.

    Attributes:
        dataset: its name in TensorFlow Datasets.
        samples: how many an epoch takes.
    """

    dataset: str
    input_shape: tuple[int, int, int]
    stages: tuple[tuple[int, ...], ...]
    widths: tuple[int, ...]
    learning_rate: float
    batch_size: int
    epochs: int
    samples: int


_CIFAR = ((128, 128), (256, 256), (512, 512))
_CELEBA = tuple((16 * 2**stage,) * 3 for stage in range(5))
ARCHITECTURES = {
    "table3": Architecture("mnist", (28, 28, 1), (), (256, 256), 1e-2, 256, 100, 60_000),
    "table4": Architecture("mnist", (28, 28, 1), ((16,), (32,)), (100,), 1e-2, 256, 100, 60_000),
    "table5": Architecture("cifar10", (32, 32, 3), _CIFAR, (512, 512), 1e-5, 256, 100, 45_000),
    "table6": Architecture("celeb_a", (128, 128, 3), _CELEBA, (512, 512), 5e-4, 64, 200, 10_000),
}


def from_paper(
    architecture: str,
    method: str = "hkr",
    *,
    epsilon: float = 1.0,
    alpha: float = 100.0,
    input_shape: Sequence[int] | None = None,
    classes: int = 10,
    learning_rate: Any = None,
    metadata: dict[str, Any] | None = None,
) -> Sequential:
    """One of the paper's networks under one of its methods, compiled with Adam and its loss.

    | `method` | Kernels | Activations, pooling | Loss |
    |---|---|---|---|
    | `"adv"` | Free | ReLU, max | Cross-entropy under an attack of radius `epsilon` |
    | `"1lip"` | Björck | ReLU, max | Cross-entropy |
    | `"gnp_log"` | Björck | `GroupSort2` and `FullSort`, L2 | Cross-entropy |
    | `"gnp_hinge"` | Björck | The same | Hinge, with a margin of 2·`epsilon` |
    | `"hkr"` | Björck | The same | hKR, with that margin |

    Args:
        architecture: `"table3"` to `"table6"`; see `ARCHITECTURES`.
        method: as above. Labels are class numbers.
        epsilon: the radius to train for. The paper's margin is that of 1.
        alpha: the weight of hKR's hinge, which the paper calls λ.
        input_shape: that of one sample with its channels last, if not the paper's.
        classes: the number of outputs. One output tells two classes apart by its sign.
        learning_rate: a number or a schedule; by default that of the paper's Table 8.
        metadata: as for `Sequential`.

    >>> from_paper("table4", "gnp_hinge").loss.name
    'MulticlassHinge'
    """
    chosen = ARCHITECTURES[arguments.one_of("architecture", architecture, list(ARCHITECTURES))]
    method = arguments.one_of("method", method, METHODS)
    epsilon = arguments.positive_number("epsilon", epsilon)
    stack = [
        keras.Input(tuple(input_shape or chosen.input_shape)),
        *_layers(chosen, method, classes),
    ]
    options: dict[str, Any] = {"name": f"{architecture}_{method}", "metadata": metadata}
    if method == "adv":
        model: Sequential = AdversarialSequential(stack, epsilon=epsilon, **options)
    else:
        model = Sequential(stack, **options)
    rate = chosen.learning_rate if learning_rate is None else learning_rate
    loss = _loss(method, classes == 1, 2 * epsilon, alpha)
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    return model


def _layers(architecture: Architecture, method: str, classes: int) -> list[keras.Layer]:
    stock = keras.layers
    last: dict[str, Any] = {"data_format": "channels_last"}
    free, sorts = method == "adv", method not in ("adv", "1lip")
    convolution = stock.Conv2D if free else layers.SpectralConv2D
    dense = stock.Dense if free else layers.SpectralDense
    stack = []
    for stage in architecture.stages:
        for filters in stage:
            stack.append(convolution(filters, 3, padding="same", **last))
            stack.append(layers.GroupSort2(**last) if sorts else stock.ReLU())
        stack.append((layers.ScaledL2NormPooling2D if sorts else stock.MaxPooling2D)(2, **last))
    stack.append(stock.Flatten(**last))
    for width in architecture.widths:
        stack += [dense(width), layers.FullSort() if sorts else stock.ReLU()]
    squash = None if method in ("gnp_hinge", "hkr") else "sigmoid" if classes == 1 else "softmax"
    return [*stack, (stock.Dense if free else layers.FrobeniusDense)(classes, squash)]


def _loss(method: str, binary: bool, margin: float, alpha: float) -> Any:
    if method == "hkr":
        return (losses.HKR if binary else losses.MulticlassHKR)(alpha, margin)
    if method == "gnp_hinge":
        return (losses.HingeMargin if binary else losses.MulticlassHinge)(margin)
    return (
        keras.losses.BinaryCrossentropy()
        if binary
        else keras.losses.SparseCategoricalCrossentropy()
    )
