"""The default critic, the units that it works in, and the training of any critic."""

import dataclasses
from collections.abc import Iterator

import keras
import numpy as np

from deel_style_lip import backend, layers, losses
from deel_style_lip.program import walk
from deel_style_lip.training.containers import Sequential
from deel_style_lip.transport import samples

_WIDTH = 128
_DEPTH = 4
_SPREAD = 4.0  # the root-mean-square distance of the points from their mean, in standard units
_SMALLEST_SCALE = 1e-30  # float32 must hold its reciprocal, with room to spare


@dataclasses.dataclass(frozen=True, eq=False)
class Units:
    """The map x ↦ (x − centre)/scale, computed in float64. It divides all distances by `scale`."""

    centre: np.ndarray | float = 0.0
    scale: float = 1.0

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return (x.astype(np.float64) - self.centre) / self.scale

    def around(self, network: keras.Layer) -> keras.Model:
        """A network that works in these units, as a model in the data's own. It shares weights."""
        offset = np.asarray(-self.centre / self.scale).tolist()
        rescaling = keras.layers.Rescaling(1 / self.scale, offset, dtype="float32")
        front = keras.Input(network.input_shape[1:], dtype="float32")
        return Sequential([front, rescaling, network], name="critic", k_coef_lip=self.scale)


def standard_units(sides: tuple[np.ndarray, np.ndarray], rng: np.random.Generator) -> Units:
    """Units in which the data is centred and has the spread that the learning rate suits."""
    count = min(max(samples.batch_size(sides[0]), 16), 4096)
    drawn = np.concatenate([_draw(side, count, rng) for side in sides], dtype=np.float64)
    scale = float(np.sqrt(drawn.var(axis=0).sum())) / _SPREAD
    if (drawn == drawn[0]).all():
        scale = 1.0
    elif scale < _SMALLEST_SCALE:
        raise ValueError(
            f"The points differ by at most {np.ptp(drawn, axis=0).max():.3g}, too little for a "
            "float32 network. Multiply both samples by a constant."
        )
    return Units(drawn.mean(axis=0), scale)


def default_network(shape: tuple[int, ...], rng: np.random.Generator) -> keras.Model:
    """A GroupSort MLP on the flattened points. It is float32 under any dtype policy."""

    def options() -> dict:
        initializer = keras.initializers.Orthogonal(seed=int(rng.integers(2**31)))
        return {"kernel_initializer": initializer, "dtype": "float32"}

    stack = [
        keras.Input(shape, dtype="float32"),
        keras.layers.Flatten(data_format="channels_last", dtype="float32"),
    ]
    for _ in range(_DEPTH):
        stack += [layers.SpectralDense(_WIDTH, **options()), layers.GroupSort2(dtype="float32")]
    return Sequential([*stack, layers.FrobeniusDense(1, **options())], name="network")


def wrapped(network: keras.Layer, *after: keras.Layer) -> keras.Model:
    """A new model around the network, so that it can be compiled or extended and stay as it is."""
    (source,) = keras.tree.flatten(walk.declared_inputs(network))
    inputs = keras.Input(batch_shape=source.shape, dtype=backend.export_dtype(source.dtype))
    return keras.Sequential([inputs, network, *after])


def train(
    network: keras.Layer,
    sides: tuple[np.ndarray, np.ndarray],
    units: Units,
    loss: losses.HKR,
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    rng: np.random.Generator,
) -> None:
    """Fits with Adam on a cosine decay, with `batch_size` points of each side in every step."""
    model = wrapped(network)
    labels = np.repeat(np.array([1, 0], "float32"), batch_size)

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _ in range(steps):
            drawn = np.concatenate([_draw(side, batch_size, rng) for side in sides])
            yield units(drawn).astype(model.inputs[0].dtype), labels

    rate = keras.optimizers.schedules.CosineDecay(learning_rate, steps)
    model.compile(keras.optimizers.Adam(rate), loss)
    model.fit(batches(), steps_per_epoch=steps, shuffle=False, verbose=0)


def _draw(side: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Random points, none of them repeated until all have been taken."""
    rounds, rest = divmod(count, len(side))
    chosen = rng.choice(len(side), rest, replace=False)
    return side[np.concatenate([np.arange(rounds * len(side)) % len(side), chosen])]
