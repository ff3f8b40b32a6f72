"""A SavedModel that stock TensorFlow serves, with a certified radius for each prediction."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import keras

from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.user_io import files


def export_saved_model(
    model: keras.Layer, path: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Writes a SavedModel that needs no constraint, no custom op and no import of this package.

    Its `serving_default` signature takes `inputs`, at any batch size, and returns `logits`,
    `prediction` and `radius`, as `certify` would. An input with NaN or infinity gets radius 0.
    The folder appears whole or not at all.

    Args:
        model: any classifier that `certify` accepts. It is left untouched.
        path: the folder to write, such as `served/1` for TensorFlow Serving.
        overwrite: whether to replace a SavedModel that is already there.
    """
    check_destination(path, overwrite=overwrite)
    function = RadiusFunction(model)
    with files.staged(path) as draft:
        write(function, str(draft))


def write(function: RadiusFunction, folder: str) -> None:
    archive = keras.export.ExportArchive()
    signature = keras.InputSpec(shape=function.input_shape, dtype=function.dtype, name="inputs")
    archive.add_endpoint("serve", lambda inputs: function(inputs), input_signature=[signature])
    with os_errors():
        archive.write_out(folder, verbose=False)


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    """TensorFlow has classes of its own for a full or read-only disk."""
    from tensorflow import errors  # only now, since the backend may be JAX

    try:
        yield
    except errors.OpError as error:
        cause = re.sub(r"{{.*?}} | \[Op:.*", "", error.message)
        raise OSError(f"TensorFlow could not write the model: {cause}") from error


def check_destination(path: str | os.PathLike[str], *, overwrite: bool) -> None:
    """Raises `FileExistsError` if exporting to `path` would lose something unasked."""
    folder = Path(path)
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / "saved_model.pb").is_file():
        raise FileExistsError(f"{folder} exists and is not a SavedModel. Choose another path.")
    if not overwrite:
        raise FileExistsError(
            f"{folder} already holds a SavedModel. Choose another path, or ask to overwrite it."
        )
