"""Times a training step under `fit`, beside deel-lip 1.5.0 and unconstrained Keras.

    python benchmarks/train_step.py --data mnist.npz

deel-lip is installed into `.peers/` on first use. Each library runs in its own process, one at a
time, with default settings, Adam and multiclass hKR. Two epochs come before the timing, since
deel-lip is at its fastest before the weights have moved. The figure is the mean over the steps of
the third, without the change of epoch.
"""

import argparse
import statistics
import sys
import time
from typing import Any

import numpy as np
import peers
from networks import NETWORKS, layers_of

LIBRARIES = ("deel-lip", "deel_style_lip", "keras")


def milliseconds_per_step(library: str, network: str, data: str, batch_size: int) -> float:
    import keras

    lip: Any = None
    if library == "deel-lip":
        import deel.lip as lip  # type: ignore[no-redef]
    elif library == "deel_style_lip":
        import deel_style_lip as lip

    keras.utils.set_random_seed(0)
    with np.load(data) as mnist:
        x = mnist["x_train"].reshape(-1, 28, 28, 1).astype("float32") / 255
        y = np.eye(10, dtype="float32")[mnist["y_train"]]
    model = (lip or keras).Sequential(layers_of(network, keras, lip and lip.layers))
    crossentropy = keras.losses.CategoricalCrossentropy(from_logits=True)
    model.compile("adam", lip.losses.MulticlassHKR(50.0, 1.0) if lip else crossentropy)

    marks: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_, **__: marks.clear(),
        on_train_batch_end=lambda *_, **__: marks.append(time.perf_counter()),
    )
    model.fit(x, y, batch_size=batch_size, epochs=3, verbose=0, callbacks=[clock])
    return 1000 * (marks[-1] - marks[0]) / (len(marks) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="MNIST as an .npz with x_train and y_train")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS[:1])
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3, help="the median over these is printed")
    parser.add_argument("--worker", choices=LIBRARIES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        (network,) = options.networks
        print(milliseconds_per_step(options.worker, network, options.data, options.batch_size))
        return

    def run(library: str, network: str) -> float:
        python = peers.python_of(library) if library == "deel-lip" else sys.executable
        arguments = ["--data", options.data, "--batch-size", str(options.batch_size)]
        worker = ["--worker", library, "--networks", network]
        return float(peers.last_line(python, __file__, *worker, *arguments))

    for network in options.networks:
        rounds = [[run(library, network) for library in LIBRARIES] for _ in range(options.rounds)]
        peer, ours, plain = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{network}: deel-lip {peer:.1f} ms, deel_style_lip {ours:.1f} ms, Keras {plain:.1f} ms"
            f" -> {peer / ours:.1f}x faster than deel-lip, {ours / plain:.1f}x the time of Keras",
            flush=True,
        )


if __name__ == "__main__":
    main()
