"""The `export` command. Its keywords are the options of `main`."""

from pathlib import Path
from typing import Any

import deel_style_lip as lip
from deel_style_lip_cli import loading, printing

_BY_SUFFIX: dict[str, Any] = {".tflite": lip.export_litert, ".onnx": lip.export_onnx}


def run(
    model: Path, out: Path, classes: list[str] | None, task: str | None, overwrite: bool
) -> None:
    if out.suffix.lower() in (".keras", ".h5"):
        raise ValueError(f"{out}: an export is a SavedModel's folder, or a .tflite or .onnx file.")
    loaded, metadata = loading.load(model)
    write = _BY_SUFFIX.get(out.suffix.lower(), lip.export_saved_model)
    write(loaded, out, overwrite=overwrite, task=task, classes=classes)
    print(printing.units(metadata))
    print(f"Wrote {out}: it takes `inputs`, and returns logits, prediction and radius.")
