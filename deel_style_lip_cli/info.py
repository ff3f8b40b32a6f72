"""The `info` command."""

import importlib.metadata
from pathlib import Path

import keras

import deel_style_lip as lip
from deel_style_lip.data.encoding import order_of
from deel_style_lip.data.schema import shortened
from deel_style_lip.data.task import Settings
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
        loaded, _ = loading.load(model)
        bound = lip.lipschitz_bound(loaded)
        lines += [
            f"\nModel {loaded.name!r}: input {loaded.input_shape}, output {loaded.output_shape}, "
            f"{loaded.count_params():,} parameters",
            printing.units(loaded),
        ]
        settings = Settings.of_model(loaded)
        if settings.task:
            lines.append(f"Its task is {settings.task}.")
        if settings.names:
            lines.append(order_of(settings.names, settings.task))
        if table := lip.Schema.of_model(loaded):
            lines.append(f"Its columns are {shortened([column.name for column in table.columns])}.")
        lines.append(str(bound))
    print(*lines, sep="\n")
