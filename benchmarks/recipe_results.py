"""Trains a recipe, certifies the test set, and attacks the certificates.

python benchmarks/recipe_results.py --data mnist.npz --epsilon 1.58 --recipe quick
"""

import time

import mnist
import numpy as np
from verify_results import report

import deel_style_lip as lip


def main() -> None:
    parser = mnist.parser(__doc__)
    parser.add_argument("--epsilon", type=float, required=True)
    parser.add_argument("--recipe", choices=lip.recipes.RECIPES, default="quick")
    parser.add_argument("--attacked", type=int, default=200, help="the first test images")
    parser.add_argument("--verify", action="store_true", help="also without and with [0, 1]")
    options = parser.parse_args()
    (x, y), (x_test, y_test) = mnist.load(options.data, options.validate)
    epsilon, count = options.epsilon, options.attacked

    start = time.perf_counter()
    trained = lip.recipes.train(x, y, epsilon, options.recipe, seed=options.seed)
    seconds = time.perf_counter() - start
    found = lip.certify(trained.model, x_test, y_test)
    attacks = lip.attacks.attack(trained.model, x_test[:count], y_test[:count])  # or it raises
    proven = attacks.radii > 0
    ratio = np.median(attacks.distances[proven] / attacks.radii[proven])
    print(
        f"{trained.plan}\n{seconds:.0f} s; validation "
        f"{trained.validation.certified_accuracy(epsilon):.2%} certified; test "
        f"{found.accuracy:.2%} clean, {found.certified_accuracy(epsilon):.2%} certified; none of "
        f"{count} refuted, at a median of {ratio:.3f} radii",
        flush=True,
    )
    for limits in (None, (0, 1)) if options.verify else ():
        report(options.recipe, trained.model, x_test, y_test, epsilon, input_range=limits)


if __name__ == "__main__":
    main()
