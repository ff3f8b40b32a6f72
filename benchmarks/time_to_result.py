"""How soon the quick recipe reaches what deel-lip 1.5.0 reaches in ten minutes, on MNIST.

deel-lip first tries its tutorials' networks and losses, with margins set for the radius, for a
short time each on held-out data. The best then trains for the whole time. It is scored by its
own `CategoricalProvableRobustAccuracy`, and we are scored by `certify`.
"""

import argparse
import json
import math
import sys
import time
from typing import Any

import mnist
import numpy as np
import peers
from networks import layers_of

# The network, the loss, and its two numbers; a margin or an inverse temperature is per radius.
CANDIDATES = [
    ("table3", "hkr", 50.0, 2.0),
    ("table3", "hkr", 200.0, 3.0),
    ("table3", "tau", 0.0, 2.0),
    ("table3", "hinge", 0.0, 2.0),
    ("table4", "hkr", 50.0, 2.0),
]


def peer_run(candidate: tuple, data: tuple, epsilon: float, seconds: float) -> float:
    """Trains with Adam on a cosine decay over the time, and returns the certified accuracy."""
    import keras
    from deel import lip

    network, kind, alpha, size = candidate
    (x, y), (x_test, y_test) = data
    keras.utils.set_random_seed(0)
    # An orthogonal head lets its metric divide by √2 instead of 2.
    *body, _ = layers_of(network, keras, lip.layers)
    model = lip.Sequential([*body, lip.layers.SpectralDense(10)])
    loss = {
        "hkr": lambda: lip.losses.MulticlassHKR(alpha, size * epsilon),
        "tau": lambda: lip.losses.TauCategoricalCrossentropy(size / epsilon),
        "hinge": lambda: lip.losses.CategoricalHinge(size * epsilon),
    }[kind]()
    model.compile(keras.optimizers.Adam(3e-3), loss)
    mean, start = x.mean(axis=0), time.perf_counter()

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            spent = (time.perf_counter() - start) / seconds
            self.model.stop_training = spent >= 1
            self.model.optimizer.learning_rate = 1.5e-3 * (1 + math.cos(math.pi * min(spent, 1)))

    one_hot = np.eye(10, dtype="float32")
    model.fit(x - mean, one_hot[y], 256, epochs=10**6, verbose=0, callbacks=[Clock()])
    metric = lip.metrics.CategoricalProvableRobustAccuracy(epsilon, disjoint_neurons=False)
    return float(metric(one_hot[y_test], model.predict(x_test - mean, 1000, verbose=0)))


def peer(options: argparse.Namespace) -> dict[str, Any]:
    held_out, whole = mnist.load(options.data, True), mnist.load(options.data, options.validate)
    trials = [peer_run(c, held_out, options.epsilon, options.trial) for c in CANDIDATES]
    best = CANDIDATES[int(np.argmax(trials))]
    final = peer_run(best, whole, options.epsilon, options.seconds)
    return {"trials": trials, "best": best, "certified": final}


def main() -> None:
    parser = mnist.parser(__doc__)
    parser.add_argument("--epsilon", type=float, default=1.58)
    parser.add_argument("--seconds", type=float, default=600, help="of deel-lip's final run")
    parser.add_argument("--trial", type=float, default=15, help="seconds for each of its trials")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(peer(options)))
        return
    theirs = json.loads(peers.last_line(peers.python_of("deel-lip"), *sys.argv, "--worker"))
    print(f"deel-lip in {options.seconds:.0f} s: {theirs}", flush=True)

    import deel_style_lip as lip

    (x, y), test = mnist.load(options.data, options.validate)
    for epochs in (1, 2, 4, 8, 16, 32):
        start = time.perf_counter()
        model = lip.recipes.train(x, y, options.epsilon, epochs=epochs, seed=options.seed).model
        seconds = time.perf_counter() - start
        ours = lip.certify(model, *test).certified_accuracy(options.epsilon)
        print(f"quick, {epochs} epochs: {ours:.2%} in {seconds:.1f} s", flush=True)
        if ours >= theirs["certified"]:
            break


if __name__ == "__main__":
    main()
