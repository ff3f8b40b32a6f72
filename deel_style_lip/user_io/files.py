"""Writing a file or folder so that a failure, or a kill, leaves the earlier one whole."""

import contextlib
import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # see rename(2)


def check_free(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raises `FileExistsError` if writing this file would lose something unasked."""
    if Path(path).is_dir():
        raise FileExistsError(f"{path} is a folder. Choose another path.")
    if Path(path).exists() and not overwrite:
        raise FileExistsError(
            f"{path} already exists. Choose another path, or pass `overwrite=True` "
            "(--overwrite in the command)."
        )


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
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("rb+") as written:
                os.fsync(written)  # a network disk may only now say that it is full
        if not (draft.is_dir() and target.is_dir()):
            draft.replace(target)
        elif not _exchanged(draft, target):  # a rename cannot replace a full folder
            _exchange_in_steps(draft, target)


def _exchanged(first: Path, second: Path) -> bool:
    """Swaps two paths in one step, if the system and the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second))
    return swap is not None and swap(*paths, _RENAME_EXCHANGE) == 0


def _exchange_in_steps(draft: Path, target: Path) -> None:
    earlier = target.rename(f"{draft.parent}-earlier")
    try:
        draft.rename(target)
    except BaseException:
        earlier.rename(target)
        raise
    earlier.rename(draft)
