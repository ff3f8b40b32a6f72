"""The hKR paper's five methods on its two MNIST networks, under its four attacks.

    python benchmarks/paper_comparison.py --data mnist.npz --plot comparison.png

Pixels are in [0, 1], and the attacks keep them there. The paper trains for 100 epochs.
"""

import math

import keras
import mnist
import numpy as np
from matplotlib import figure

import deel_style_lip as lip

RADII = np.linspace(0, 5, 101)
EPOCHS = {"table3": 30, "table4": 8}


def main() -> None:
    parser = mnist.parser(__doc__)
    parser.add_argument("--plot", required=True, help="the picture to write")
    parser.add_argument("--budget", type=int, default=1, help="a factor on the epochs")
    parser.add_argument("--attacked", type=int, default=200, help="the first test images")
    options = parser.parse_args()
    (x, y), test = mnist.load(options.data, options.validate)
    drawn = [part[: options.attacked] for part in test]
    picture = figure.Figure((12, 5.5), layout="constrained")
    grid = picture.subplots(len(EPOCHS), len(lip.attacks.ATTACKS), sharex=True, sharey=True)
    print("network | method | clean | certified at 1 | attacked at 1 | at 2")
    for axes, (network, epochs) in zip(grid, EPOCHS.items(), strict=True):
        for method in lip.models.METHODS:
            keras.utils.set_random_seed(options.seed)
            passes = epochs * options.budget
            peak = lip.models.ARCHITECTURES[network].learning_rate
            rate = keras.optimizers.schedules.CosineDecay(peak, passes * math.ceil(len(x) / 256))
            model = lip.models.from_paper(network, method, learning_rate=rate)
            model.fit(x, y, batch_size=256, epochs=passes, verbose=0)
            proven = lip.certify(model, *test)
            found = lip.attacks.attack(model, *drawn, bounds=(0, 1))
            for ax, attack in zip(axes, lip.attacks.ATTACKS, strict=True):
                ax.plot(RADII, [found.attacked_accuracy(r, attack) for r in RADII], label=method)
                ax.set(title=f"{network}, {attack}", xlim=(0, RADII[-1]), ylim=(0, 1))
            shares = [proven.accuracy, proven.certified_accuracy(1)]
            shares += [found.attacked_accuracy(radius) for radius in (1, 2)]
            print(network, method, *(f"{share:.1%}" for share in shares), sep=" | ", flush=True)
    grid[0, 0].legend()
    picture.supxlabel("L2 radius")
    picture.supylabel("Accuracy under the attack")
    picture.savefig(options.plot, dpi=80)


if __name__ == "__main__":
    main()
