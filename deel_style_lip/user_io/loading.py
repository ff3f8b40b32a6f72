"""Opens a `.keras` file, or says in one line why it cannot."""

import os
import zipfile
from pathlib import Path
from typing import Any

import keras

_HOLDS_CODE = (
    "it holds Python code, as in a `Lambda` layer, which is not safe to run. Build the model with "
    "stock layers or `keras.ops` in its place, and save it again."
)


def load_model(
    path: str | os.PathLike[str],
    custom_objects: dict[str, Any] | None = None,
    compile: bool = True,
) -> keras.Model:
    """Keras's `load_model` for a local `.keras` file, always in safe mode.

    Raises:
        FileNotFoundError: if there is no such file.
        ValueError: if it is cut short or damaged, or holds code or an unknown class.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file.")
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise ValueError(f"{path}: not a .keras file, or a damaged one.")
    try:
        with zipfile.ZipFile(path) as archive:  # Keras seeks in the weights, and so skips their CRC
            if damaged := archive.testzip():
                raise ValueError(f"its {damaged} is damaged")
        return keras.models.load_model(path, custom_objects, compile, safe_mode=True)
    except Exception as error:  # Keras's messages can hold a whole model config
        cause: BaseException = error
        while earlier := cause.__cause__ or cause.__context__:
            cause = earlier
        reason = _HOLDS_CODE if "safe_mode" in str(cause) else str(cause)[:300]
        raise ValueError(f"{path}: Keras cannot load it: {reason}") from error
