"""Times training and serving beside the peers and unconstrained Keras, and reads peak memory.

    python benchmarks/speed.py --data mnist.npz

The peers are installed into `.peers/` on first use. Each library runs in a process of its own, one
at a time; `speed_worker.py` says what is measured.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import peers
from networks import NETWORKS, Network

OURS = "deel_style_lip"
_WORKER = str(Path(__file__).with_name("speed_worker.py"))
_ENVIRONMENTS = {"deel-lip": "deel-lip", "torchlip": "torch", "orthogonium": "torch"}

Figures = dict[str, float]


def peers_for(network: Network) -> list[str]:
    """Those that have the network's layers."""
    if network.orthogonal:
        return ["orthogonium"]
    return {1: ["torchlip"], 2: ["deel-lip", "torchlip"], 3: []}[network.rank]


def measured(library: str, name: str, data: str) -> Figures:
    environment = "torch" if library == "torch" else _ENVIRONMENTS.get(library)
    python = peers.python_of(environment) if environment else sys.executable
    return json.loads(peers.last_line(python, _WORKER, library, name, data))


def report(name: str, found: dict[str, Figures]) -> None:
    print(name)
    for library, figures in found.items():
        print(f"  {library:15}", ", ".join(f"{key} {value:.4g}" for key, value in figures.items()))
    ours, plain = found[OURS], found["keras"]
    lines = [f"step: {ours['step_ms'] / plain['step_ms']:.2f}x the time of Keras"]
    lines.append(f"memory: {ours['memory_mb'] - plain['memory_mb']:+.0f} MB on Keras")
    if rivals := [library for library in found if library in _ENVIRONMENTS]:
        fastest = min(rivals, key=lambda library: found[library]["step_ms"])
        peer, base = found[fastest], "keras" if fastest == "deel-lip" else "torch"
        lines[0] += f", {peer['step_ms'] / ours['step_ms']:.2f}x faster than {fastest}"
        lines[1] += f"; {fastest} {peer['memory_mb'] - found[base]['memory_mb']:+.0f} MB on {base}"
    for key in (key for key in ours if key.startswith("served") and key in plain):
        line = f"{key}: {ours[key] / plain[key]:.2f}x the time of Keras"
        if "deel-lip" in found:
            line += f", {found['deel-lip'][key] / ours[key]:.2f}x faster than deel-lip"
        lines.append(line)
    print(*(f"  -> {line}" for line in lines), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="MNIST as an .npz with x_train and y_train")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--rounds", type=int, default=1, help="the median over these is printed")
    options = parser.parse_args()
    for name in options.networks:
        rivals = peers_for(NETWORKS[name])
        libraries = [OURS, "keras", *rivals, *(["torch"] if rivals else [])]
        rounds = [
            {library: measured(library, name, options.data) for library in libraries}
            for _ in range(options.rounds)
        ]
        medians = {
            library: {key: statistics.median(r[library][key] for r in rounds) for key in figures}
            for library, figures in rounds[0].items()
        }
        report(name, medians)


if __name__ == "__main__":
    main()
