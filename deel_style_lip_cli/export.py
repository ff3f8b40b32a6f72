"""The `export` command. Its keywords are the options of `main`."""

from pathlib import Path
from typing import Any

import deel_style_lip as lip
from deel_style_lip_cli import loading

_BY_SUFFIX: dict[str, Any] = {".tflite": lip.export_litert, ".onnx": lip.export_onnx}


def run(model: Path, out: Path, step: bool, **options: Any) -> None:
    if out.suffix.lower() in (".keras", ".h5"):
        raise ValueError(f"{out}: an export is a SavedModel's folder, or a .tflite or .onnx file.")
    loaded, _ = loading.load(model)
    write = _BY_SUFFIX.get(out.suffix.lower(), lip.export_saved_model)
    if step and (given := [k for k, v in options.items() if v is not None and k != "overwrite"]):
        raise ValueError(f"One step has no radius, so --step takes no --{given[0]}.")
    if step:
        written = lip.export_step(loaded, out, overwrite=options["overwrite"])
        print(f"The state has {written['state_size']} values, and starts as zeros.")
    else:
        written = write(loaded, out, **options)
        print(written["units"])
    takes = ", ".join(f"`{name}`" for name in written["inputs"])
    *others, last = written["outputs"]
    print(f"Wrote {out}: it takes {takes}, and returns {', '.join(others)} and {last}.")
