"""The four attacks on 1,000 MNIST images, and the time that worst cases and a report take."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import mnist
import networks
import numpy as np

import deel_style_lip as lip


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, str]:
    start = time.perf_counter()
    return function(*args, **kwargs), f"{time.perf_counter() - start:.1f} s"


def attacks(model: keras.Model, x: np.ndarray, y: np.ndarray) -> None:
    """`attack` raises if a certificate is refuted."""
    for bounds in (None, (0, 1)):
        result, seconds = timed(lip.attacks.attack, model, x, y, bounds=bounds)
        proven = result.radii > 0
        print(
            f"  bounds={bounds}: {seconds}, none refuted. Distance over radius, least and median:"
        )
        for name, distances in result.by_attack.items():
            ratios = distances[proven] / result.radii[proven]
            changed = np.isfinite(distances).sum()
            print(f"    {name}: {ratios.min():.3f}, {np.median(ratios):.3f} ({changed} changed)")


def worst_cases(rng: np.random.Generator) -> None:
    model = keras.Sequential([keras.Input((10,)), keras.layers.Identity()])
    y = rng.integers(10, size=10**6)
    logits = (rng.normal(size=(len(y), 10)) + 3 * np.eye(10)[y]).astype("float32")
    ordinal, radii = np.abs(np.arange(10)[:, None] - np.arange(10)), np.linspace(0, 2, 1000)
    cases: dict[str, dict] = {
        "labels fixed": {},
        "kappa=0.1": {"kappa": 0.1},
        "kappa=0.1, ordinal labels": {"kappa": 0.1, "label_metric": ordinal},
    }
    for name, options in cases.items():
        _, seconds = timed(lip.dro.robust_risk, model, logits, y, radii, **options)
        print(f"robust_risk, a million rows and 1,000 radii, {name}: {seconds}")
    print("robust_error, likewise:", timed(lip.dro.robust_error, model, logits, y, radii)[1])


def main() -> None:
    options = mnist.parser(__doc__).parse_args()
    train, (x, y) = mnist.load(options.data, options.validate)
    for network in ("table3", "table4"):
        keras.utils.set_random_seed(options.seed)
        model = lip.Sequential(networks.layers_of(network, keras, lip.layers))
        mnist.train(model, lip.losses.RadiusLoss(0.5), train, 4, 3e-3)
        print(network, lip.certify(model, x, y))
        attacks(model, x[:1000], y[:1000])
        with tempfile.TemporaryDirectory() as folder:
            report, seconds = timed(lip.audit, model, x, y)
            saving = timed(report.save, Path(folder, "report.html"))[1]
        attacked = report.data["attacks"]["samples"]
        print(f"  audit: {seconds}, attacking {attacked}; {saving} to save", flush=True)
    worst_cases(np.random.default_rng(options.seed))


if __name__ == "__main__":
    main()
