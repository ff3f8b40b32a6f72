"""The `export` command. Its keywords are the options of `main`."""

from pathlib import Path
from typing import Any

import deel_style_lip as lip
from deel_style_lip_cli import loading

_BY_SUFFIX: dict[str, Any] = {".tflite": lip.export_litert, ".onnx": lip.export_onnx}


def run(model: Path, out: Path, **options: Any) -> None:
    if out.suffix.lower() in (".keras", ".h5"):
        raise ValueError(f"{out}: an export is a SavedModel's folder, or a .tflite or .onnx file.")
    loaded, _ = loading.load(model)
    write = _BY_SUFFIX.get(out.suffix.lower(), lip.export_saved_model)
    written = write(loaded, out, **options)
    takes = ", ".join(f"`{name}`" for name in written["inputs"])
    *others, last = written["outputs"]
    print(written["units"])
    print(f"Wrote {out}: it takes {takes}, and returns {', '.join(others)} and {last}.")
