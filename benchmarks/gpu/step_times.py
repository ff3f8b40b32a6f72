"""Times a training step on a GPU with TF32 on, beside torchlip and unconstrained Keras.

    python benchmarks/gpu/step_times.py

It needs JAX and PyTorch for CUDA, and deel-torchlip 1.0.5. Keras runs on JAX, under `fit`, and
takes its batches from the host. torchlip runs in a plain loop over batches that are on the device
already. All use default settings and Adam. A first epoch moves the weights, and the figure is the
median of the next three.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # leaves memory for PyTorch
sys.path.append(str(Path(__file__).resolve().parents[1]))

from networks import NETWORKS, Network

TIMED = ("table3", "mlp1024", "table4", "table5")
EPOCHS = 4


def keras_epochs(network: Network, steps: int, constrained: bool) -> list[float]:
    import keras

    import deel_style_lip as lip

    keras.utils.set_random_seed(0)
    model = network.in_keras(keras, lip if constrained else None)
    crossentropy = keras.losses.CategoricalCrossentropy(from_logits=True)
    model.compile("adam", lip.losses.MulticlassHKR(50.0, 1.0) if constrained else crossentropy)
    marks = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_, **__: marks.append(time.perf_counter())  # after its loss is read
    )
    x, y = network.data(steps)
    model.fit(x, y, network.batch_size, EPOCHS, verbose=0, shuffle=False, callbacks=[clock])
    return marks


def torchlip_epochs(network: Network, steps: int) -> list[float]:
    import torch
    from deel import torchlip

    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = network.in_torch(torch, "torchlip").to(device)
    optimizer = torch.optim.Adam(model.parameters())
    hkr = torchlip.HKRMulticlassLoss(alpha=50 / 51, min_margin=1.0)
    x, y = (torch.tensor(array, device=device) for array in network.data(steps))
    x = x.permute(0, 3, 1, 2).contiguous()
    batches = list(zip(x.split(network.batch_size), y.split(network.batch_size), strict=True))
    marks = [time.perf_counter()]
    for _ in range(EPOCHS):
        for images, labels in batches:
            optimizer.zero_grad()
            loss = hkr(model(images), labels)
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the device
        marks.append(time.perf_counter())
    return marks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--networks", nargs="+", choices=TIMED, default=TIMED)
    parser.add_argument("--steps", type=int, default=100, help="in each epoch")
    options = parser.parse_args()

    def milliseconds(epochs: Callable[..., list[float]], name: str, *more: Any) -> float:
        marks = epochs(NETWORKS[name], options.steps, *more)
        seconds = [after - before for before, after in zip(marks[1:], marks[2:], strict=False)]
        return 1000 * statistics.median(seconds) / options.steps

    import jax

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in options.networks:
        ours, plain = (milliseconds(keras_epochs, name, flag) for flag in (True, False))
        peer = milliseconds(torchlip_epochs, name)
        print(
            f"{name}: torchlip {peer:.2f} ms, deel_style_lip {ours:.2f} ms, Keras {plain:.2f} ms"
            f" -> {peer / ours:.1f}x faster than torchlip, {ours / plain:.1f}x the time of Keras",
            flush=True,
        )


if __name__ == "__main__":
    main()
