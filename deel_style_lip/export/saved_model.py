"""A SavedModel that stock TensorFlow serves, with a certified radius for each prediction."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import keras

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.data.task import Settings
from deel_style_lip.export.served import METADATA_KEY, ServedFunction
from deel_style_lip.user_io import files


def export_saved_model(
    model: keras.Layer,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    samples: Any = None,
    task: str | None = None,
    classes: Sequence[Any] | None = None,
    threshold: Any = None,
    tolerance: Any = None,
    norm: str | None = None,
    epsilon: float | None = None,
    temperature: float | None = None,
) -> dict[str, Any]:
    """Writes a SavedModel that needs no constraint, no custom op and no import of this package.

    Its `serving_default` signature takes `inputs`, at any batch size, and returns `logits`,
    `prediction` and `radius`, as `certify` would. An input with NaN or infinity gets radius 0, and
    so does every input where the file runs in TF32 or 16 bits, or has been quantised. For a
    regression it returns `prediction`, `lower` and `upper`.

    Args:
        model: any model that `certify` accepts, also under a 16-bit policy. The file computes
            in float32.
        path: the folder to write, such as `served/1`. It appears whole or not at all.
        overwrite: whether to replace a SavedModel that is already there. Other files in its
            folder stay.
        samples: a few inputs on which the export must agree with the model; by default random ones.
        task, threshold, tolerance, norm: as for `certify`.
        classes: their names, for `assets.extra/deel_style_lip.json`. By default they are those that
            the model records.
        epsilon: for a regression, the radius of the intervals. By default it is the one that the
            model records, or one tolerance.
        temperature: that of `calibrate`, by default the model's record. With one, the file also
            returns `probabilities`.

    Returns:
        The description that the file carries: its inputs, outputs, classes, columns and units.
    """
    check_destination(path, overwrite=overwrite)
    function = ServedFunction(
        model,
        samples,
        Settings(task, threshold, tolerance, norm, None, classes, epsilon, temperature),
    )
    write_whole(function, path, overwrite)
    return json.loads(function.metadata)


class Exportable(Protocol):
    """A function to write, of tensors with these names, shapes and type, and its description."""

    inputs: list[tuple[str, Shape]]
    dtype: str
    metadata: str

    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]: ...


def write_whole(function: Exportable, path: str | os.PathLike[str], overwrite: bool) -> None:
    """Writes the SavedModel and its description, so that they appear together or not at all."""
    with files.staged(path) as draft:
        write(function, str(draft))
        (draft / "assets.extra").mkdir()
        (draft / "assets.extra" / f"{METADATA_KEY}.json").write_text(function.metadata)
        check_destination(path, overwrite=overwrite)  # another export may have come first


def write(function: Exportable, folder: str) -> None:
    archive, dtype = keras.export.ExportArchive(), function.dtype
    specs = [keras.InputSpec(dtype, shape, name=name) for name, shape in function.inputs]
    # The name of a single argument is that of its keyword in the loaded function.
    serve = (
        (lambda inputs: function(inputs)) if len(specs) == 1 else lambda *inputs: function(*inputs)
    )
    archive.add_endpoint("serve", backend.without_autograph(serve), input_signature=specs)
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
    files.check_writable(folder)
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / "saved_model.pb").is_file():
        raise FileExistsError(f"{folder} exists and is not a SavedModel. Choose another path.")
    if not overwrite:
        raise FileExistsError(
            f"{folder} already holds a SavedModel. Choose another path, or ask to overwrite it."
        )
