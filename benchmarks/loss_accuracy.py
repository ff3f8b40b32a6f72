"""Trains the paper's Table 3 network for 8 epochs under each loss, and certifies it.

python benchmarks/loss_accuracy.py --data mnist.npz --radius 1.58
"""

from typing import Any

import keras
import mnist
from networks import layers_of

import deel_style_lip as lip
from deel_style_lip import losses


def candidates(radius: float) -> list[Any]:
    """Each loss at the starting point that docs/losses.md gives for this radius."""
    return [
        losses.RadiusLoss(radius),
        losses.OffsetCrossentropy(2 * radius),
        losses.MulticlassLseHKR(alpha=20, min_margin=2 * radius),
        losses.MulticlassSoftHKR(alpha=20, min_margin=2 * radius, temperature=10),
        losses.CategoricalHinge(2 * radius),
        losses.MultiMargin(2 * radius),
        losses.MulticlassHKR(alpha=100, min_margin=3 * radius),
        losses.TauCategoricalCrossentropy(1 / radius),
    ]


def certificate(loss: Any, train: mnist.Split, test: mnist.Split, seed: int) -> lip.Certificate:
    keras.utils.set_random_seed(seed)
    start, flatten, *others = layers_of("table3", keras, lip.layers)
    centre = keras.layers.Rescaling(1.0, -train[0].mean(axis=0).ravel())
    model = lip.Sequential([start, flatten, centre, *others])
    mnist.train(model, loss, train, epochs=8, rate=3e-3)
    return lip.certify(model, *test)


if __name__ == "__main__":
    parser = mnist.parser(__doc__)
    parser.add_argument("--radius", type=float, required=True)
    options = parser.parse_args()
    data = mnist.load(options.data, options.validate)
    for loss in candidates(options.radius):
        found = certificate(loss, *data, options.seed)
        certified = found.certified_accuracy(options.radius)
        print(f"{loss.name:28}{found.accuracy:.2%} clean, {certified:.2%} certified", flush=True)
