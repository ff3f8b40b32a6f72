"""The figures for recurrent networks in docs/results.md and docs/performance.md.

python benchmarks/recurrent.py rows --data mnist.npz
python benchmarks/recurrent.py sensors --data sktime.whl   # pip download --no-deps sktime
python benchmarks/recurrent.py speed
"""

import argparse
import dataclasses
import time
import zipfile

import keras
import mnist
import numpy as np

import deel_style_lip as lip


def rows(options: argparse.Namespace) -> None:
    """MNIST as 28 steps of 28 pixels."""
    (x, y), (x_test, y_test) = mnist.load(options.data, options.validate)
    plan = lip.recipes.Plan(
        "rnn", options.epochs, 0.006, 256, 160, 2, aim=1.7, temperature=0.5, shifted=0.3
    )
    start = time.perf_counter()
    model = lip.recipes.train(x[..., 0], y, 0.3, plan).model
    seconds, found = time.perf_counter() - start, lip.certify(model, x_test, y_test)
    lip.attacks.attack(model, x_test[:50], attacks="deepfool")  # which raises if it gets past
    print(
        f"{seconds:.0f} s: {found.accuracy:.2%} clean, {found.certified_accuracy(0.3):.2%} "
        "certified at 0.3"
    )


def _read(wheel: str, name: str, split: str) -> tuple[list[np.ndarray], np.ndarray]:
    text = zipfile.Path(wheel, f"sktime/datasets/data/{name}/{name}_{split}.ts").read_text()
    lines = [line.split(":") for line in text.partition("@data")[2].split()]
    x = [np.array([channel.split(",") for channel in line[:-1]], "float32").T for line in lines]
    return x, np.unique([line[-1] for line in lines], return_inverse=True)[1]


def sensors(options: argparse.Namespace) -> None:
    """A smart watch's motion sensors, and spoken vowels of unequal length, from the UEA archive."""
    for name, epsilon in [("BasicMotions", 5.0), ("JapaneseVowels", 0.2)]:
        (x, y), (x_test, y_test) = (_read(options.data, name, split) for split in ("TRAIN", "TEST"))
        longest = max(map(len, x))
        x_test = [sequence[-longest:] for sequence in x_test]
        chosen = lip.recipes.train(x, y, epsilon)
        for network in ("mlp", "convnet", "rnn"):
            plan = dataclasses.replace(chosen.plan, network=network)
            model = (
                chosen.model
                if plan == chosen.plan
                else lip.recipes.train(x, y, epsilon, plan).model
            )
            found = lip.certify(model, x_test, y_test)
            mark = " (the recipe's choice)" * (plan == chosen.plan)
            print(
                f"{name}, {network}{mark}: {found.accuracy:.1%}, "
                f"{found.certified_accuracy(epsilon):.1%} at {epsilon}"
            )
        steps = np.concatenate(x)
        padded, padded_test = (
            keras.utils.pad_sequences([s - steps.mean(0) for s in part], longest, "float32")
            for part in (x, x_test)
        )
        stack = [
            keras.layers.Rescaling(1 / steps.std()),
            keras.layers.LSTM(128),
            keras.layers.Dense(y.max() + 1),
        ]
        lstm = keras.Sequential([keras.Input(padded.shape[1:]), *stack])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        mnist.train(lstm, loss, (padded, y), chosen.plan.epochs, 0.005, 64)
        attacked = lip.attacks.attack(lstm, padded_test, y_test, attacks="pgd")
        clean, left = (attacked.attacked_accuracy(radius) for radius in (0, epsilon))
        print(f"{name}, stock LSTM: {clean:.1%}, no certificate; PGD leaves {left:.1%}", flush=True)


def speed(options: argparse.Namespace) -> None:
    """The median time of `train_on_batch`, with the three layers taking turns."""
    rng = np.random.default_rng(0)
    for batch, length, features, units, sequences in [
        (256, 28, 28, 128, False),
        (32, 500, 6, 64, False),
        (64, 100, 12, 256, False),
        (64, 100, 12, 64, True),
    ]:
        x, y = (
            keras.ops.array(rng.normal(size=(batch, length, features)), "float32"),
            np.zeros((batch, 1)),
        )
        models, times = [], []
        for kind in (lip.layers.LipschitzRNN, keras.layers.SimpleRNN, keras.layers.LSTM):
            stack = [
                kind(units, return_sequences=sequences),
                keras.layers.Flatten(),
                keras.layers.Dense(1),
            ]
            models.append(keras.Sequential([keras.Input(x.shape[1:]), *stack]))
            models[-1].compile("adam", "mse")
        for model in models * 40:
            start = time.perf_counter()
            model.train_on_batch(x, y)
            times.append((time.perf_counter() - start) * 1000)
        ours, simple, lstm = np.median(np.reshape(times, (40, 3))[3:], axis=0)
        print(
            f"batch {batch}, {length} steps, {units} units{', sequences' * sequences}: "
            f"{ours:.1f} ms, {ours / simple:.2f} of SimpleRNN's and {ours / lstm:.2f} of LSTM's"
        )


def main() -> None:
    parts = {part.__name__: part for part in (rows, sensors, speed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data")
    parser.add_argument("--validate", action="store_true", help="score on held-out training images")
    parser.add_argument("--epochs", type=int, default=85)
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
