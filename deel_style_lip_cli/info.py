"""The `info` command."""

import importlib.metadata
from pathlib import Path

import keras

import deel_style_lip as lip
from deel_style_lip.data import Encoding
from deel_style_lip_cli import loading, printing


def run(model: Path | None) -> None:
    lines = [
        ", ".join(
            f"{name} {importlib.metadata.version(name)}"
            for name in ("deel_style_lip", "keras", "tensorflow")
        ),
        f"Keras backend: {keras.backend.backend()}",
    ]
    status = lip.native_status()
    lines.append(f"Native op: {'active' if status.active else 'not active'} ({status.reason})")
    if model:
        loaded, metadata = loading.load(model)
        bound = lip.lipschitz_bound(loaded)
        lines += [
            f"\nModel {loaded.name!r}: input {loaded.input_shape}, output {loaded.output_shape}, "
            f"{loaded.count_params():,} parameters",
            printing.units(metadata),
        ]
        if saved := Encoding.from_metadata(metadata):
            lines.append(saved.class_order)
        lines.append(str(bound))
    print(*lines, sep="\n")
