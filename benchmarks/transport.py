"""Times the exact transport solver, and measures critics and counterfactuals against it.

python benchmarks/transport.py exact|limits|neural
python benchmarks/transport.py mnist --data mnist.npz
"""

import argparse
import resource
import time
from collections.abc import Callable
from typing import Any

import mnist
import numpy as np
from keras import ops
from sklearn.datasets import make_moons

import deel_style_lip as lip
from deel_style_lip import transport


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def gaussians(rows: int, columns: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Two unit normal samples whose distributions are 1 apart."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, size)) + size**-0.5, rng.normal(size=(columns, size))


def exact(*problems: tuple[int, int, int]) -> None:
    transport.wasserstein([0.0], [1.0])  # imports POT
    for rows, columns, size in problems:
        for lam in (0, 10):
            positives, negatives = gaussians(rows, columns, size)
            result, seconds = timed(transport.hinge_transport, positives, negatives, lam)
            print(
                f"{rows} x {columns} points of {size}, lam={lam}: {seconds:.2f} s, "
                f"primal - dual {result.value - result.dual_value:.0e}, the process's peak so far "
                f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB",
                flush=True,
            )


def compare(name: str, a: np.ndarray, b: np.ndarray, lam: float, min_margin: float = 2.0) -> None:
    """A default critic against the exact solution."""
    solved = transport.hinge_transport(a, b, lam, min_margin=min_margin)
    estimate, seconds = timed(transport.estimate_hinge_transport, a, b, lam, min_margin=min_margin)
    x, plan = np.concatenate([a, b]), solved.plan
    norms = lip.estimate_lipschitz(estimate.critic, x, iterations=1).norms
    print(
        f"{name}, lam={lam}: {estimate.value:.4f} of {solved.value:.4f} "
        f"({estimate.value / solved.value:.2%}) in {seconds:.0f} s; gradient norm: mean "
        f"{norms.mean():.4f}, least {norms.min():.4f}"
    )
    # A positive's counterfactual, against the way to the mean of its partners in the plan.
    found = transport.counterfactuals(estimate.critic, a)
    signs = np.sign(ops.convert_to_numpy(estimate.critic(a)))
    moves = signs * (found.points - a).reshape(len(a), -1)
    wanted = plan @ b.reshape(len(b), -1) / plan.sum(axis=1)[:, None] - a.reshape(len(a), -1)
    cosines = np.sum(moves * wanted, axis=1) / np.linalg.norm([moves, wanted], axis=2).prod(axis=0)
    print(
        f"  cosine with the plan: median {np.median(cosines):.4f}, mean {cosines.mean():.4f}; "
        f"{found.reached.mean():.1%} change class",
        flush=True,
    )


def neural() -> None:
    x, y = make_moons(1000, noise=0.08, random_state=0)
    for lam in (0, 5):
        compare("Two moons, 500 a side", x[y == 1], x[y == 0], lam, min_margin=0.5)
    estimate, seconds = timed(transport.estimate_wasserstein, *gaussians(10**6, 10**6, 2))
    print(f"A million points a side, about 1 apart: {estimate.value:.4f} in {seconds:.0f} s")


def digits(path: str) -> None:
    (x, y), _ = mnist.load(path, validate=False)
    compare("MNIST 0 and 8, 1000 a side", x[y == 0][:1000], x[y == 8][:1000], 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["exact", "limits", "neural", "mnist"])
    parser.add_argument("--data", help="MNIST as an .npz with train and test arrays")
    options = parser.parse_args()
    if options.part == "exact":
        exact((1000, 1000, 2), (1000, 1000, 784))
    elif options.part == "limits":
        exact((4000, 4000, 2), (320, transport.MOST_POINTS - 320, 2))
    elif options.part == "neural":
        neural()
    elif options.data:
        digits(options.data)
    else:
        parser.error("the mnist part needs --data")
