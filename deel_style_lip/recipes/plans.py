"""What each recipe chooses from the data's shape and the radius. docs/recipes.md says why."""

import dataclasses
import math
from typing import Any

import numpy as np

from deel_style_lip import models
from deel_style_lip.data import statistics, tolerances
from deel_style_lip.data.rows import Rows
from deel_style_lip.models import families, scaling
from deel_style_lip.user_io import arguments

RECIPES = ("quick", "best", "verified", "paper")

_BATCH_SIZE, _SMALLEST_BATCH = 256, 4
_VALUES_PER_BATCH = 2**23  # large samples come in smaller batches, to bound the memory
_SMALL_RADIUS = 0.1  # as a share of the data's spread
_SMALLEST_SHIFTED = 16  # pixels on each side of an image
_SHORTEST_SIGNAL = 64
_SHORTEST_CONVOLVED, _LONGEST_RECURRENT = 8, 512  # steps of a sequence
_PIXELS_PER_BATCH = 2**15
_SMALLEST_TABLE_BATCH = 64
_LEAST_TABLE_AIM = 0.1  # as a share of the data's spread. On few rows, a wide margin generalises


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that decides a training run. Change it with `dataclasses.replace`.

    Attributes:
        network: `"mlp"`, `"convnet"`, `"rnn"`, `"relu_network"`, `"unet"`, or one of the paper's
            architectures.
        width, depth: of the dense layers. The width is also that of a recurrent state.
        learning_rate: Adam's. For those it is the peak of a warm-up and a cosine decay.
        aim, temperature: the `epsilon` and `temperature` of `RadiusLoss`, over the radius. For a
            ReLU network, `aim` is the `epsilon` of `VerifiableModel`, over the radius.
        shifted: the share of the images that each epoch moves by one pixel.
        filters: the channels of the first stage of a convnet or a U-Net.
        stages: a ReLU network's convolutions, or how often a U-Net halves its sizes.
        strength: that of `VerifiableModel`.
        constant: a regression's, between inputs and targets as the network scales them. By default
            it is chosen on held-out data.
        rivals: further networks to try briefly. The best on the validation data is then trained.
    """

    network: str
    epochs: int
    learning_rate: float
    batch_size: int = _BATCH_SIZE
    width: int = 256
    depth: int = 3
    aim: float = 1.0
    temperature: float = 0.25
    shifted: float = 0.0
    filters: int = 16
    stages: int = 0
    strength: float = 0.1
    constant: float | None = None
    rivals: tuple[str, ...] = ()


def default_epsilon(x: np.ndarray | Rows) -> float:
    """A tenth of the data's spread, to one digit."""
    return float(f"{statistics.spread(x) / 10:.1g}")


def plan(
    x: np.ndarray | Rows,
    epsilon: float,
    recipe: str = "quick",
    *,
    task: str = "classes",
    tolerance: Any = None,
) -> Plan:
    """The plan of a recipe for these training inputs. The keywords are those of `train`.

    >>> plan(np.eye(50), 0.1).network
    'mlp'
    """
    recipe = arguments.one_of("recipe", recipe, RECIPES)
    epsilon = arguments.positive_number("epsilon", epsilon)
    if recipe in ("paper", "verified") and task != "classes":
        raise ValueError(
            f"The recipe {recipe!r} is for classes. For {task}, use 'quick' or 'best'."
        )
    if recipe == "paper":
        return _of_the_paper(x.shape[1:])
    tolerance = None if tolerance is None else tolerances.checked(tolerance, x.shape[1:])
    relative = epsilon / scaling.units_and_spread(x, tolerance)[1]
    # At a small radius most training points are soon certified, and it pays to ask for more.
    aim, temperature = (
        float(np.interp(relative, [0.04, 0.2], ends)) for ends in ([1.6, 1.0], [0.5, 0.15])
    )
    *sizes, channels = families.as_map(x.shape[1:])[0]
    image = len(sizes) == 2 and min(sizes) >= _SMALLEST_SHIFTED
    shifts = image and task != "regression"  # whose target may well be a position
    signal = len(x.shape) > 2 and len(sizes) in (1, 3) and math.prod(sizes) >= _SHORTEST_SIGNAL

    batch_size = min(max(_VALUES_PER_BATCH // math.prod(x.shape[1:]), _SMALLEST_BATCH), _BATCH_SIZE)

    def epochs(steps: int, most: int) -> int:
        return min(most, max(3, round(steps / math.ceil(len(x) / batch_size))))

    quick = Plan("mlp", epochs(4500, 200), 0.01, batch_size, aim=aim, temperature=temperature)
    longer = 1 if recipe == "quick" else 8
    if task == "pixels":
        batch_size = min(max(_PIXELS_PER_BATCH // math.prod(sizes), 2), _BATCH_SIZE)
        stages = min(families.halvings(sizes), 3)
        return Plan("unet", epochs(1500 * longer, 50 * longer), 0.01, batch_size, stages=stages)
    if (
        recipe != "verified"
        and len(x.shape) == 2
        and (tolerance is not None or task == "regression")
    ):
        batch_size = min(batch_size, max(_SMALLEST_TABLE_BATCH, len(x) // 16))
        return Plan(
            "mlp",
            epochs((4500 if len(x) > 5000 else 600) * longer, 200 * longer),
            0.01,
            batch_size,
            width=min(max(64, 2 * x.shape[1]), 256),
            depth=2 if len(x) < 5000 else 3,
            aim=max(aim, _LEAST_TABLE_AIM / relative),
            temperature=max(temperature, _LEAST_TABLE_AIM / relative / 2),
        )
    if recipe != "verified" and len(x.shape) == 3 and len(sizes) == 1:
        rivals = ("convnet",) * (sizes[0] >= _SHORTEST_CONVOLVED) + ("rnn",) * (
            sizes[0] <= _LONGEST_RECURRENT
        )
        batch_size = min(batch_size, max(_SMALLEST_TABLE_BATCH, len(x) // 16))
        length = epochs((4500 if len(x) > 5000 else 1000) * longer, 200 * longer)
        return dataclasses.replace(
            quick,
            epochs=length,
            learning_rate=0.005,
            batch_size=batch_size,
            width=128,
            depth=2,
            rivals=rivals,
        )
    if recipe == "quick":
        return quick
    if recipe == "verified":
        return Plan(
            "relu_network",
            epochs(42_000, 400),
            0.004,
            batch_size,
            depth=1 if image or signal else 2,
            aim=float(np.interp(relative, [0.04, 0.2], [1.3, 1.1])),
            shifted=0.3 if image else 0.0,
            stages=families.halvings(sizes) if image or signal else 0,
        )
    if (image or signal) and relative < _SMALL_RADIUS:
        return dataclasses.replace(
            quick,
            network="convnet",
            filters=8 if image and channels == 1 else 16,
            epochs=epochs(72_000, 400),
            learning_rate=0.004,
            aim=1.1 * aim,
            shifted=0.5 if shifts else 0.0,
        )
    return dataclasses.replace(
        quick, depth=4, epochs=epochs(130_000, 600), shifted=0.3 if shifts else 0.0
    )


def _of_the_paper(shape: tuple[int, ...]) -> Plan:
    """The architecture for the nearest size of image, and the dense one for other data."""
    side = min(shape[:2]) if len(shape) == 3 and shape[-1] <= 4 else 0
    name = (
        "table6" if side >= 64 else "table5" if side >= 32 else "table4" if side >= 4 else "table3"
    )
    chosen = models.ARCHITECTURES[name]
    return Plan(name, chosen.epochs, chosen.learning_rate, chosen.batch_size)
