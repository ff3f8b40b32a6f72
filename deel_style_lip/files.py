"""Writing a file or folder so that a failure leaves the earlier one whole."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write, and moves what was written to `destination` on success.

    The path lies in a hidden folder beside the destination: on the same file system, so that
    the move is a rename, and out of sight of a model server that watches for numbered folders.
    """
    target = Path(destination).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=target.parent) as folder:
        draft = Path(folder) / Path(destination).absolute().name
        yield draft
        if not (draft.is_dir() and target.is_dir()):
            draft.replace(target)
            return
        earlier = target.rename(f"{folder}-earlier")  # a rename cannot replace a full folder
        try:
            draft.rename(target)
        except BaseException:
            earlier.rename(target)
            raise
        earlier.rename(draft)  # deleted with the staging folder
