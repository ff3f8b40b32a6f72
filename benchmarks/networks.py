"""The networks that are timed, from whichever library's layers are passed in.

This module also runs in the peers' environments, so it imports no library but NumPy.
"""

import dataclasses
import math
from typing import Any

import numpy as np

CLASSES = 10


@dataclasses.dataclass(frozen=True)
class Network:
    """Stages of convolutions of size 3, each ended by a pooling of size 2, then dense layers.

    Attributes:
        image: the input's shape, with one to three spatial axes and the channels last.
        group: how many channels the activation sorts together, or `None` for all.
        orthogonal: whether the convolutions are orthogonal, and strides stand for the poolings.
    """

    image: tuple[int, ...]
    stages: tuple[tuple[int, ...], ...]
    widths: tuple[int, ...]
    batch_size: int
    group: int | None = 2
    orthogonal: bool = False

    @property
    def rank(self) -> int:
        return len(self.image) - 1

    def keras_layers(self, keras: Any, lip: Any = None) -> list[Any]:
        """`lip` is a library's `layers` module, or `None` for unconstrained Keras with ReLU."""
        stock, rank = keras.layers, self.rank

        def activation() -> Any:
            if not lip:
                return stock.ReLU()
            return lip.GroupSort2() if self.group == 2 else lip.GroupSort(self.group)

        def convolution(filters: int, stride: int) -> Any:
            if lip and self.orthogonal:
                return lip.OrthoConv2D(filters, 3, strides=stride)
            kind = getattr(lip, f"SpectralConv{rank}D") if lip else getattr(stock, f"Conv{rank}D")
            return kind(filters, (3,) * rank, strides=(stride,) * rank, padding="same")

        layers = [stock.Input(self.image)]
        for stage in self.stages:
            for filters, stride in zip(stage, self._strides(stage), strict=True):
                layers += [convolution(filters, stride), activation()]
            if not self.orthogonal:
                pooling = f"ScaledL2NormPooling{rank}D" if lip else f"MaxPooling{rank}D"
                layers.append(getattr(lip or stock, pooling)((2,) * rank))
        layers.append(stock.Flatten())
        for width in self.widths:
            layers += [lip.SpectralDense(width) if lip else stock.Dense(width), activation()]
        return [*layers, lip.FrobeniusDense(CLASSES) if lip else stock.Dense(CLASSES)]

    def in_keras(self, keras: Any, lip: Any = None) -> Any:
        """`lip` is a library, or `None` for unconstrained Keras."""
        return (lip or keras).Sequential(self.keras_layers(keras, lip and lip.layers))

    def in_torch(self, torch: Any, library: str) -> Any:
        """`library` is `"torchlip"`, `"orthogonium"`, or `"torch"` for an unconstrained network."""
        parts = _torch_parts(torch.nn, library, self)
        channels, sizes, layers = self.image[-1], self.image[:-1], []
        for stage in self.stages:
            for filters, stride in zip(stage, self._strides(stage), strict=True):
                layers += [parts["convolution"](channels, filters, 3, stride, 1), parts["sort"]()]
                channels = filters
            layers += [] if self.orthogonal else [parts["pooling"](2)]
            sizes = tuple(size // 2 for size in sizes)
        layers.append(torch.nn.Flatten())
        channels *= math.prod(sizes)
        for width in self.widths:
            layers += [parts["dense"](channels, width), parts["sort"]()]
            channels = width
        return torch.nn.Sequential(*layers, parts["head"](channels, CLASSES))

    def data(self, batches: int) -> tuple[np.ndarray, np.ndarray]:
        """Noisy copies of one pattern a class, with one-hot labels."""
        rng = np.random.default_rng(0)
        classes = rng.integers(CLASSES, size=batches * self.batch_size)
        patterns = 0.1 * rng.standard_normal((CLASSES, *self.image), "float32")
        noise = 0.3 * rng.standard_normal((len(classes), *self.image), "float32")
        return patterns[classes] + noise, np.eye(CLASSES, dtype="float32")[classes]

    def _strides(self, stage: tuple[int, ...]) -> list[int]:
        return [1] * (len(stage) - 1) + [2 if self.orthogonal else 1]


def _torch_parts(nn: Any, library: str, network: Network) -> dict[str, Any]:
    rank = network.rank
    if library == "torch":
        kinds = [getattr(nn, f"{name}{rank}d") for name in ("Conv", "MaxPool")]
        kinds += [nn.Linear, nn.Linear, nn.ReLU]
    elif library == "orthogonium":
        from orthogonium import layers

        kinds = [layers.AdaptiveOrthoConv2d, None, layers.OrthoLinear, layers.UnitNormLinear]
        kinds.append(layers.MaxMin)
    else:
        from deel import torchlip

        pooling = torchlip.ScaledL2NormPool2d if rank == 2 else lambda size: nn.LPPool1d(2, size)
        kinds = [getattr(torchlip, f"SpectralConv{rank}d"), pooling, torchlip.SpectralLinear]
        kinds += [torchlip.FrobeniusLinear, lambda: torchlip.GroupSort(network.group)]
    return dict(zip(("convolution", "pooling", "dense", "head", "sort"), kinds, strict=True))


_MNIST = (28, 28, 1)
NETWORKS = {
    "table3": Network(_MNIST, (), (256, 256), 256),
    "mlp1024": Network(_MNIST, (), (1024, 1024, 1024), 256),
    "table4": Network(_MNIST, ((16,), (32,)), (100,), 256),
    "table5": Network((32, 32, 3), ((128, 128), (256, 256), (512, 512)), (512, 512), 32),
    "ortho": Network((32, 32, 3), ((32, 64), (64, 128), (128, 128)), (256,), 64, orthogonal=True),
    # Nothing was tuned on these.
    "table6": Network((128, 128, 3), tuple((16 * 2**i,) * 3 for i in range(5)), (512, 512), 16),
    "odd": Network(_MNIST, (), (602, 330, 94), 100),
    "odd-cnn": Network((22, 30, 3), ((10, 22), (54,)), (70,), 48),
    "1d": Network((500, 6), ((24,), (48,), (48,)), (120,), 64),
    "3d": Network((16, 16, 16, 1), ((12,), (24,)), (64,), 32),
    "table3-fullsort": Network(_MNIST, (), (256, 256), 256, group=None),
    "table4-sort4": Network(_MNIST, ((16,), (32,)), (100,), 256, group=4),
}


def layers_of(network: str, keras: Any, lip: Any = None) -> list[Any]:
    return NETWORKS[network].keras_layers(keras, lip)
